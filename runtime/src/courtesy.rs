//! Where a CPU is shared, another thread's requests come before this one's chores. But a thread that
//! never sleeps takes a whole time slice at each offer, and would leave the chores next to nothing.

use std::time::Duration;

/// Requests take less than this, and the kernel's time slices more.
const LONG_ABSENCE: Duration = Duration::from_millis(1);
/// After a long absence, no offer is made for this many times as long.
const PAUSE_FACTOR: u32 = 8;
const PAUSE_MAX: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Courtesy {
    next_offer: Duration,
}

impl Courtesy {
    pub(crate) fn offer_cpu(&mut self, now: impl Fn() -> Duration, give_way: impl FnOnce()) {
        let start = now();
        if start < self.next_offer {
            return;
        }
        give_way();
        let absence = now() - start;
        if absence > LONG_ABSENCE {
            self.next_offer = start + absence + PAUSE_MAX.min(PAUSE_FACTOR * absence);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const CHORE: Duration = Duration::from_micros(50);
    const CHORES: u32 = 100_000;

    fn time_given_to_a_thread_that_takes(each: Duration) -> Duration {
        let (mut courtesy, clock) = (Courtesy::default(), Cell::new(Duration::ZERO));
        for _ in 0..CHORES {
            courtesy.offer_cpu(|| clock.get(), || clock.update(|now| now + each));
            clock.update(|now| now + CHORE);
        }
        clock.get() - CHORES * CHORE
    }

    #[test]
    fn requests_always_go_first_and_a_busy_thread_gets_little_beyond_its_share() {
        let (request, slice) = (Duration::from_micros(200), Duration::from_millis(3));
        assert_eq!(time_given_to_a_thread_that_takes(request), CHORES * request);
        assert!(time_given_to_a_thread_that_takes(slice) < CHORES * CHORE / 4);
    }
}
