//! When other replicas are asked in place of one that has not answered.
//!
//! One that is late, by the average, is always hedged against. But a slow average may be the work of
//! one replica, which would then never be late, or of an overload, which hedges would feed. Trials
//! tell these apart: they are early hedges, paid for from a budget.

use std::time::Duration;

use ringkv_wire::HedgeBudget;

const LATE_FACTOR: u32 = 4;
const LATE_MIN: Duration = Duration::from_millis(1);
pub(super) const TRIAL_DELAY: Duration = Duration::from_millis(100);
/// So many trials in a row are not won by chance.
const TELLING_WINS: u8 = 8;

/// How long a shard's `gather`s of one kind take, and whether hedging has helped them.
#[derive(Default)]
pub(in crate::shard) struct Pace {
    average: Duration,
    pub(super) trials: HedgeBudget,
    wins_in_a_row: u8,
}

impl Pace {
    pub(super) fn late_after(&self) -> Duration {
        (LATE_FACTOR * self.average).max(LATE_MIN)
    }

    /// Whether a trial shows that the replica it was run against is slow. Under overload many win by
    /// chance, so it must have been `won_in` a short time, or be one of a series.
    pub(super) fn judge_trial(&mut self, won_in: Option<Duration>) -> bool {
        self.wins_in_a_row = won_in.map_or(0, |_| self.wins_in_a_row.saturating_add(1));
        self.wins_in_a_row >= TELLING_WINS
            || won_in.is_some_and(|took| LATE_FACTOR * took < self.average)
    }

    /// If a hedge `has_helped`, the wait counts for little, or each would make the next one longer.
    pub(super) fn record(&mut self, took: Duration, has_helped: bool) {
        let took = if has_helped { took.min(TRIAL_DELAY) } else { took };
        self.average = (15 * self.average + took) / 16;
        self.trials.refill(has_helped);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_counts_if_it_is_won_by_far_or_many_times_running() {
        let mut pace = Pace { average: 4 * TRIAL_DELAY, ..Pace::default() };
        let (narrowly, by_far) = (Some(2 * TRIAL_DELAY), Some(TRIAL_DELAY / 2));
        for _ in 0..20 {
            assert_eq!([narrowly, narrowly, None].map(|it| pace.judge_trial(it)), [false; 3]);
        }
        assert!(pace.judge_trial(by_far));
        assert!((2..TELLING_WINS).all(|_| !pace.judge_trial(narrowly)));
        assert!((0..300).all(|_| pace.judge_trial(narrowly)));
    }
}
