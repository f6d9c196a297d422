//! Notices when the machine itself stands still, as a virtual one does while its host is busy.
//!
//! A thread sleeps for a millisecond at a time, and calls it a freeze when it wakes much later. It
//! has real-time priority where that is allowed, or waiting for a busy CPU would look the same.
#![expect(clippy::disallowed_methods, reason = "it measures the real scheduler")]

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use ringkv_client::system::Clocks;
use serde::Serialize;

const NAP: Duration = Duration::from_millis(1);
/// The longest time between two wakings that is not a freeze.
const GAP_MAX: Duration = Duration::from_millis(4);

/// The thread ends once this is dropped.
pub(crate) struct Watch {
    pulse: Arc<Pulse>,
    is_real_time: bool,
}

/// Times are nanoseconds on the runner's clock.
#[derive(Default)]
struct Pulse {
    woke: AtomicU64,
    thawed: AtomicU64,
    freezes: AtomicU64,
    frozen: AtomicU64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Freezes {
    pub(crate) count: u64,
    pub(crate) seconds: f64,
    pub(crate) real_time: bool,
}

impl Watch {
    pub(crate) fn start(clock: Clocks) -> Self {
        let (pulse, (sender, receiver)) = (Arc::new(Pulse::default()), mpsc::channel());
        pulse.woke.store(clock.now().monotonic.as_nanos() as u64, Ordering::Relaxed);
        let watched = Arc::downgrade(&pulse);
        thread::spawn(move || {
            sender.send(become_real_time()).ok();
            while let Some(pulse) = Weak::upgrade(&watched) {
                pulse.beat(clock.now().monotonic);
                thread::sleep(NAP);
            }
        });
        Self { pulse, is_real_time: receiver.recv().unwrap_or(false) }
    }

    /// Whether a freeze overlaps a request that has just ended.
    #[inline]
    pub(crate) fn touched(&self, due: Duration, now: Duration) -> bool {
        self.pulse.touched(due, now)
    }

    /// The freezes since the last call.
    pub(crate) fn take(&self) -> Freezes {
        let frozen = Duration::from_nanos(self.pulse.frozen.swap(0, Ordering::Relaxed));
        let count = self.pulse.freezes.swap(0, Ordering::Relaxed);
        Freezes { count, seconds: frozen.as_secs_f64(), real_time: self.is_real_time }
    }
}

impl Pulse {
    fn beat(&self, now: Duration) {
        let gap = now.saturating_sub(Duration::from_nanos(self.woke.load(Ordering::Relaxed)));
        if gap > GAP_MAX {
            self.thawed.store(now.as_nanos() as u64, Ordering::Relaxed);
            self.freezes.fetch_add(1, Ordering::Relaxed);
            self.frozen.fetch_add((gap - NAP).as_nanos() as u64, Ordering::Relaxed);
        }
        self.woke.store(now.as_nanos() as u64, Ordering::Release);
    }

    /// After a freeze the runner may come to before the watcher does, and then finds it overdue.
    #[inline]
    fn touched(&self, due: Duration, now: Duration) -> bool {
        let is_overdue =
            now.as_nanos() as u64 > self.woke.load(Ordering::Acquire) + GAP_MAX.as_nanos() as u64;
        is_overdue || (due.as_nanos() as u64) < self.thawed.load(Ordering::Relaxed)
    }
}

#[expect(unsafe_code, reason = "the standard library cannot set a scheduling policy")]
fn become_real_time() -> bool {
    // SAFETY: the parameters are plain numbers, for which zero is valid, and outlive the call.
    unsafe {
        let mut parameters: libc::sched_param = std::mem::zeroed();
        parameters.sched_priority = 1;
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &parameters) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freeze_touches_the_requests_that_overlap_it_whoever_wakes_first() {
        let (pulse, at) = (Pulse::default(), Duration::from_millis);
        (1..=10).for_each(|millis| pulse.beat(at(millis)));
        assert!(!pulse.touched(at(2), at(11)), "a slow request is no freeze");
        assert!(pulse.touched(at(9), at(30)), "the watcher has not woken yet");
        pulse.beat(at(30));
        assert!(pulse.touched(at(9), at(31)) && pulse.touched(at(29), at(31)));
        assert!(!pulse.touched(at(30), at(31)));
        assert_eq!(pulse.freezes.into_inner(), 1);
        assert_eq!(Duration::from_nanos(pulse.frozen.into_inner()), at(19));
    }
}
