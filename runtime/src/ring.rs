//! The private io_uring, and operations that complete once.

#![allow(unsafe_code, reason = "submitting to io_uring lends memory to the kernel")]

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use slab::Slab;

// Rings count against the locked-memory limit, so they are small. A full submission queue is
// submitted early, and the kernel keeps the completions that do not fit.
const SUBMISSIONS: u32 = 256;
const COMPLETIONS: u32 = 2048;

/// Why a core could not start, with the fix.
#[derive(Debug, thiserror::Error)]
#[error("{}", explain(.0))]
pub struct StartError(#[from] io::Error);

fn explain(error: &io::Error) -> String {
    let advice = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
            "the kernel denies io_uring, which ringkv needs. Set the sysctl kernel.io_uring_disabled \
             to 0; in a container, use a seccomp profile that allows io_uring_setup, io_uring_enter \
             and io_uring_register"
        }
        Some(libc::EINVAL) => "this kernel's io_uring is too old; ringkv needs Linux 6.1 or later",
        Some(libc::ENOMEM) => {
            "io_uring could not lock memory. Raise the limit to 1 MiB for each core (`ulimit -l`, or \
             LimitMEMLOCK in a systemd unit), or run fewer --shards"
        }
        _ => "a core could not start",
    };
    format!("{advice} ({error})")
}

/// Fails if this process cannot have the kind of ring that every core needs.
pub fn check_kernel() -> Result<(), StartError> {
    Ring::new()?.enter(Some(Duration::ZERO))?;
    Ok(())
}

/// Who a completion is for. It travels in the entry's user data.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Addressee {
    Nobody,
    Doorbell,
    Operation(usize),
    Receive(usize),
    Send(usize),
}

impl Addressee {
    const TAG_BITS: u32 = 3;

    fn encode(self) -> u64 {
        let (tag, index) = match self {
            Self::Nobody => (0, 0),
            Self::Doorbell => (1, 0),
            Self::Operation(index) => (2, index),
            Self::Receive(index) => (3, index),
            Self::Send(index) => (4, index),
        };
        (index as u64) << Self::TAG_BITS | tag
    }

    pub(crate) fn of(completion: &cqueue::Entry) -> Self {
        let index = (completion.user_data() >> Self::TAG_BITS) as usize;
        match completion.user_data() & ((1 << Self::TAG_BITS) - 1) {
            1 => Self::Doorbell,
            2 => Self::Operation(index),
            3 => Self::Receive(index),
            4 => Self::Send(index),
            _ => Self::Nobody,
        }
    }
}

pub(crate) struct Ring {
    uring: RefCell<IoUring>,
    operations: RefCell<Slab<Slot>>,
}

enum Slot {
    Waiting(Option<Waker>),
    Done(i32),
    /// Its future is gone, but the kernel may still use what it lent.
    Abandoned {
        _lent: Box<dyn Any>,
        kind: Kind,
    },
}

/// What must be tidied up if an operation's future is dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain,
    /// Its result is a descriptor.
    Opens,
    /// It may never complete unless it is cancelled.
    Waits,
}

pub(crate) fn result_of(code: i32) -> io::Result<usize> {
    usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code))
}

impl Ring {
    pub(crate) fn new() -> io::Result<Self> {
        // Deferred task work runs only inside `enter`, so the driver must sleep there too.
        let uring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;
        Ok(Self { uring: RefCell::new(uring), operations: RefCell::default() })
    }

    pub(crate) fn with_submitter<T>(&self, action: impl FnOnce(io_uring::Submitter<'_>) -> T) -> T {
        action(self.uring.borrow().submitter())
    }

    /// Queues an entry for the next [`Ring::enter`].
    ///
    /// # Safety
    /// The memory and descriptors that it names must stay valid until its last completion.
    pub(crate) unsafe fn push(&self, entry: squeue::Entry, addressee: Addressee) {
        let entry = entry.user_data(addressee.encode());
        // SAFETY: the caller keeps what the entry names alive.
        while unsafe { self.uring.borrow_mut().submission().push(&entry) }.is_err() {
            self.enter(Some(Duration::ZERO)).expect("io_uring_enter failed");
        }
    }

    pub(crate) fn cancel(&self, addressee: Addressee) {
        // SAFETY: a cancellation names no memory.
        unsafe {
            self.push(opcode::AsyncCancel::new(addressee.encode()).build(), Addressee::Nobody)
        }
    }

    /// Submits what is queued and waits for a completion, for ever if `patience` is `None`.
    pub(crate) fn enter(&self, patience: Option<Duration>) -> io::Result<()> {
        let mut uring = self.uring.borrow_mut();
        let queue = uring.submission();
        let (queued, kernel_has_news) = (queue.len(), queue.taskrun() || queue.cq_overflow());
        drop(queue);

        let submitter = uring.submitter();
        let entered = match patience {
            Some(Duration::ZERO) if queued == 0 && !kernel_has_news => return Ok(()),
            // SAFETY: no argument is passed, and the entries' memory was vouched for in `push`.
            Some(Duration::ZERO) => unsafe {
                submitter.enter::<()>(queued as u32, 0, EnterFlags::GETEVENTS.bits(), None)
            },
            Some(patience) => submitter
                .submit_with_args(1, &SubmitArgs::new().timespec(&Timespec::from(patience))),
            None => submitter.submit_and_wait(1),
        };
        match entered.as_ref().map_err(io::Error::raw_os_error) {
            Ok(_) | Err(Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN)) => Ok(()),
            Err(_) => entered.map(drop),
        }
    }

    pub(crate) fn take_completions(&self, into: &mut Vec<cqueue::Entry>) {
        into.extend(self.uring.borrow_mut().completion());
    }

    /// Starts an operation that holds on to `lent` until the kernel is done with it.
    ///
    /// # Safety
    /// All that the entry names must be owned by `lent`, and stay in place when `lent` moves.
    pub(crate) unsafe fn start<T: Unpin + 'static>(
        &self,
        entry: squeue::Entry,
        kind: Kind,
        lent: T,
    ) -> Operation<'_, T> {
        let index = self.operations.borrow_mut().insert(Slot::Waiting(None));
        // SAFETY: `Operation` keeps `lent` until the completion, even if it is dropped.
        unsafe { self.push(entry, Addressee::Operation(index)) };
        Operation { ring: self, index, kind, lent: Some(lent) }
    }

    /// Waits for `poll(2)` events on a descriptor.
    pub(crate) async fn ready<F: AsRawFd + 'static>(
        &self,
        fd: &Rc<F>,
        events: i16,
    ) -> io::Result<()> {
        let entry = opcode::PollAdd::new(Fd(fd.as_raw_fd()), events as u32).build();
        // SAFETY: the entry names only the descriptor, which the clone keeps open.
        unsafe { self.start(entry, Kind::Waits, fd.clone()) }.await.1.map(drop)
    }

    pub(crate) fn complete(&self, index: usize, code: i32) {
        let before = std::mem::replace(&mut self.operations.borrow_mut()[index], Slot::Done(code));
        match before {
            Slot::Waiting(waker) => waker.into_iter().for_each(Waker::wake),
            Slot::Abandoned { kind, .. } => {
                self.operations.borrow_mut().remove(index);
                if kind == Kind::Opens && code >= 0 {
                    // SAFETY: the kernel just opened it, and nobody else has seen the result.
                    drop(unsafe { OwnedFd::from_raw_fd(code) });
                }
            }
            Slot::Done(_) => unreachable!("an operation completed twice"),
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // The kernel winds a ring down in its own time, so what is still lent is never freed.
        self.operations.take().drain().for_each(std::mem::forget);
    }
}

pub(crate) struct Operation<'a, T: 'static> {
    ring: &'a Ring,
    index: usize,
    kind: Kind,
    /// `None` once it has been handed back.
    lent: Option<T>,
}

impl<T: Unpin> Future for Operation<'_, T> {
    type Output = (T, io::Result<usize>);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut operations = self.ring.operations.borrow_mut();
        assert!(self.lent.is_some(), "polled after completion");
        let Slot::Done(code) = operations[self.index] else {
            operations[self.index] = Slot::Waiting(Some(cx.waker().clone()));
            return Poll::Pending;
        };
        operations.remove(self.index);
        Poll::Ready((self.lent.take().expect("checked above"), result_of(code)))
    }
}

impl<T> Drop for Operation<'_, T> {
    fn drop(&mut self) {
        let Some(lent) = self.lent.take() else { return };
        let abandoned = Slot::Abandoned { _lent: Box::new(lent), kind: self.kind };
        let before =
            std::mem::replace(&mut self.ring.operations.borrow_mut()[self.index], abandoned);
        match before {
            Slot::Done(code) => self.ring.complete(self.index, code),
            _ if self.kind == Kind::Waits => self.ring.cancel(Addressee::Operation(self.index)),
            _ => {}
        }
    }
}
