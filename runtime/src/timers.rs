//! The monotonic clock, and timers that the driver fires.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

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
}

impl Timers {
    /// How long until the next timer is due.
    pub(crate) fn patience(&self) -> Option<Duration> {
        let (&(deadline, _), _) = self.pending.borrow().first_key_value()?;
        Some(Duration::from_nanos(deadline).saturating_sub(now()))
    }

    /// Wakes the timers that are due, and says whether there were any.
    pub(crate) fn fire(&self) -> bool {
        let now = nanos(now());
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
    /// Set while registered, with the waker that was registered.
    registered: Option<(u64, Waker)>,
}

impl Sleep {
    pub(crate) fn new(timers: Rc<Timers>, deadline: Duration) -> Self {
        Self { timers, deadline: nanos(deadline), registered: None }
    }

    fn unregister(&mut self) {
        if let Some((serial, _)) = self.registered.take() {
            self.timers.pending.borrow_mut().remove(&(self.deadline, serial));
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.deadline <= self.timers.fired_up_to.get() {
            return Poll::Ready(());
        }
        if !self.registered.as_ref().is_some_and(|(_, waker)| waker.will_wake(cx.waker())) {
            self.unregister();
            let serial = self.timers.next_serial.replace(self.timers.next_serial.get() + 1);
            self.timers.pending.borrow_mut().insert((self.deadline, serial), cx.waker().clone());
            self.registered = Some((serial, cx.waker().clone()));
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.unregister();
    }
}
