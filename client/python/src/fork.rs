//! Keeps a forked child away from its parent's connections and locks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, mem, process, thread};

use pyo3::Python;

/// A fork that is made without the GIL cannot keep threads from starting more calls.
const PAUSES_MAX: u32 = 10_000;
const PAUSE: Duration = Duration::from_micros(200);

static FORK_GUARDS: AtomicUsize = AtomicUsize::new(0);

/// Makes a fork wait until it is dropped.
///
/// The TLS library's random numbers are behind locks of the whole process, which a child would find
/// held for ever. So a thread has a guard while it may run TLS without the GIL. It takes the GIL to
/// make one, and `os.fork` keeps the GIL, so their number can only fall meanwhile.
pub(crate) struct ForkGuard(());

impl ForkGuard {
    pub(crate) fn new(_: Python<'_>) -> Self {
        FORK_GUARDS.fetch_add(1, SeqCst);
        Self(())
    }

    /// Once for a process. Python's own hooks will not do, since the GIL may be released after them.
    #[expect(unsafe_code, reason = "std has no hook for forks")]
    pub(crate) fn install() -> io::Result<()> {
        // SAFETY: the handlers use only an atomic and a sleep, and Python never unloads a module.
        match unsafe { libc::pthread_atfork(Some(wait_for_guards), None, Some(forget_guards)) } {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        FORK_GUARDS.fetch_sub(1, SeqCst);
    }
}

#[expect(clippy::disallowed_methods, reason = "this never runs in the simulator")]
extern "C" fn wait_for_guards() {
    for _ in (0..PAUSES_MAX).take_while(|_| FORK_GUARDS.load(SeqCst) > 0) {
        thread::sleep(PAUSE);
    }
}

extern "C" fn forget_guards() {
    FORK_GUARDS.store(0, SeqCst);
}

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
