//! When a replica is late, so that others are asked in its place.

use std::time::Duration;

use ringkv_wire::HedgeBudget;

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
        (4 * self.average).max(LATE_MIN)
    }

    /// Pays for a hedge against a replica that is not late yet, if it can.
    pub(super) fn take_trial(&mut self) -> bool {
        let is_allowed = self.trials.allows_one();
        if is_allowed {
            self.trials.spend();
        }
        is_allowed
    }

    /// The wait for a replica that a hedge `overtook` counts for little, or each such wait would
    /// make the next one longer.
    pub(super) fn record(&mut self, took: Duration, overtook: bool) {
        let took = if overtook { took.min(TRIAL_DELAY) } else { took };
        self.average = (15 * self.average + took) / 16;
        self.trials.refill(overtook);
    }
}
