//! Wakes from other threads. They must ring an eventfd, because the core sleeps in its own ring,
//! where glommio's wakers cannot reach it.

#![allow(unsafe_code, reason = "the ring watches the eventfd")]

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use io_uring::{cqueue, opcode, types::Fd};
use rustix::event::{EventfdFlags, eventfd};
use slab::Slab;

use crate::ring::{Addressee, Ring};

pub(crate) struct Doorbell {
    bell: Arc<Bell>,
    /// The tasks' own wakers, which never leave this thread.
    waiters: RefCell<Slab<Waker>>,
}

struct Bell {
    eventfd: OwnedFd,
    rung_for: Mutex<Vec<usize>>,
}

/// If it outlives its waiter it may wake the next one to take that index, which is harmless.
struct Ringer {
    bell: Arc<Bell>,
    waiter: usize,
}

struct Waiter<'a> {
    doorbell: &'a Doorbell,
    index: usize,
}

impl Doorbell {
    pub(crate) fn new(ring: &Ring) -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let bell = Arc::new(Bell { eventfd, rung_for: Mutex::default() });
        let doorbell = Self { bell, waiters: RefCell::default() };
        doorbell.watch(ring);
        Ok(doorbell)
    }

    fn watch(&self, ring: &Ring) {
        let poll = opcode::PollAdd::new(Fd(self.bell.eventfd.as_raw_fd()), libc::POLLIN as u32);
        // SAFETY: the eventfd stays open for as long as the driver submits.
        unsafe { ring.push(poll.multi(true).build(), Addressee::Doorbell) };
    }

    pub(crate) fn answer(&self, ring: &Ring, completion: &cqueue::Entry) {
        // Resetting the count first means that a ring from here on makes a new completion.
        let _ = rustix::io::read(&self.bell.eventfd, &mut [0; 8]);
        let rung_for = std::mem::take(&mut *self.bell.rung_for.lock().expect("not poisoned"));
        let waiters = self.waiters.borrow();
        rung_for.into_iter().filter_map(|index| waiters.get(index)).for_each(Waker::wake_by_ref);
        if !cqueue::more(completion.flags()) {
            self.watch(ring);
        }
    }

    pub(crate) async fn wait_on<F: Future>(&self, future: F) -> F::Output {
        let index = self.waiters.borrow_mut().insert(Waker::noop().clone());
        let waiter = Waiter { doorbell: self, index };
        let ringer = Waker::from(Arc::new(Ringer { bell: self.bell.clone(), waiter: index }));
        let mut future = pin!(future);
        poll_fn(|cx| {
            self.waiters.borrow_mut()[waiter.index].clone_from(cx.waker());
            future.as_mut().poll(&mut Context::from_waker(&ringer))
        })
        .await
    }
}

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        self.bell.rung_for.lock().expect("not poisoned").push(self.waiter);
        // It fails only when the count is full, and then the bell is ringing already.
        let _ = rustix::io::write(&self.bell.eventfd, &1_u64.to_ne_bytes());
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.doorbell.waiters.borrow_mut().remove(self.index);
    }
}
