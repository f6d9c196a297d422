//! The monotonic clock, and timers that the driver fires.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// How often one reading of the clock may serve as the recent time.
const REUSES_MAX: u8 = 15;

#[inline]
pub(crate) fn now() -> Duration {
    ORIGIN.elapsed()
}

/// A deadline in nanoseconds, and a serial number to tell equal ones apart.
type Key = (u64, u64);

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[derive(Default)]
pub(crate) struct Timers {
    pending: RefCell<BTreeMap<Key, Waker>>,
    next_serial: Cell<u64>,
    /// The time of the last [`Timers::fire`], which spares each poll a clock read.
    fired_up_to: Cell<u64>,
    recent: Cell<Duration>,
    reuses_left: Cell<u8>,
}

impl Timers {
    #[inline]
    pub(crate) fn now(&self) -> Duration {
        self.recent.set(now());
        self.reuses_left.set(REUSES_MAX);
        self.recent.get()
    }

    #[inline]
    pub(crate) fn recent(&self) -> Duration {
        let Some(left) = self.reuses_left.get().checked_sub(1) else { return self.now() };
        self.reuses_left.set(left);
        self.recent.get()
    }

    /// How long until the next timer is due.
    pub(crate) fn patience(&self) -> Option<Duration> {
        let (&(deadline, _), _) = self.pending.borrow().first_key_value()?;
        Some(Duration::from_nanos(deadline).saturating_sub(now()))
    }

    /// Wakes the timers that are due, and says whether there were any.
    pub(crate) fn fire(&self) -> bool {
        let now = nanos(self.now());
        self.fired_up_to.set(now);
        let mut pending = self.pending.borrow_mut();
        let before = pending.len();
        while let Some(due) = pending.first_entry().filter(|first| first.key().0 <= now) {
            due.remove().wake();
        }
        pending.len() < before
    }
}

pub(crate) struct Sleep {
    timers: Rc<Timers>,
    deadline: u64,
    /// Set while registered.
    serial: Option<u64>,
}

impl Sleep {
    pub(crate) fn new(timers: Rc<Timers>, deadline: Duration) -> Self {
        Self { timers, deadline: nanos(deadline), serial: None }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.deadline <= self.timers.fired_up_to.get() {
            return Poll::Ready(());
        }
        let Self { timers, deadline, serial } = &mut *self;
        let next = || timers.next_serial.replace(timers.next_serial.get() + 1);
        (timers.pending.borrow_mut().entry((*deadline, *serial.get_or_insert_with(next))))
            .and_modify(|waker| waker.clone_from(cx.waker()))
            .or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(serial) = self.serial {
            self.timers.pending.borrow_mut().remove(&(self.deadline, serial));
        }
    }
}
