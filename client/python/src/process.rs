//! Keeps a forked child away from its parent's connections.

use std::{mem, process};

/// A value that only the process which made it can reach.
///
/// A child shares its parent's sockets and epoll, and has copies of locks that no thread will ever
/// release. It does not even drop the value, since it may have closed those descriptors and used
/// their numbers again, as daemons do. They close when it execs or ends.
pub(crate) struct ProcessLocal<T> {
    pid: u32,
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { pid: process::id(), value: Some(value) }
    }

    pub(crate) fn get(&mut self) -> Option<&mut T> {
        self.value.as_mut().filter(|_| self.pid == process::id())
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.get().is_none() {
            mem::forget(self.value.take());
        }
    }
}
