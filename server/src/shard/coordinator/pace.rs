//! When a replica is late, so that others are asked in its place.

use std::time::Duration;

use ringkv_wire::HedgeBudget;

const LATE_FACTOR: u32 = 4;
const LATE_MIN: Duration = Duration::from_millis(1);
/// However slow the average, a hedge is tried after this long if the budget allows. The average may
/// be the work of one slow replica, which would otherwise never be late.
pub(super) const TRIAL_DELAY: Duration = Duration::from_millis(100);

/// How long a shard's `gather`s take, and whether hedging has helped them.
#[derive(Default)]
pub(in crate::shard) struct Pace {
    average: Duration,
    trials: HedgeBudget,
}

impl Pace {
    pub(super) fn late_after(&self) -> Duration {
        (LATE_FACTOR * self.average).max(LATE_MIN)
    }

    /// Pays for a hedge against a replica that is not late yet, if it can.
    pub(super) fn take_trial(&mut self) -> bool {
        let is_allowed = self.trials.allows_one();
        if is_allowed {
            self.trials.spend();
        }
        is_allowed
    }

    /// Under overload many trials win by chance, which says nothing of the replica that lost.
    pub(super) fn is_clear_win(&self, trial_took: Duration) -> bool {
        LATE_FACTOR * trial_took < self.average
    }

    /// If a hedge `has_helped`, the wait counts for little, or each would make the next one longer.
    pub(super) fn record(&mut self, took: Duration, has_helped: bool) {
        let took = if has_helped { took.min(TRIAL_DELAY) } else { took };
        self.average = (15 * self.average + took) / 16;
        self.trials.refill(has_helped);
    }
}
