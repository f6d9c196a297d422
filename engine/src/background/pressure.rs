//! Slows commits smoothly as background work falls behind.
//!
//! The delay for each byte starts at a nanosecond and doubles with each step of debt. So on a disk
//! of any speed, writes settle at the rate that it can keep up.

use std::time::Duration;

use crate::Host;
use crate::shard::Shard;

/// Writes slow from the first count of runs, and memtables are not flushed past the second.
pub(super) const RUNS_SOFT_MAX: usize = 26;
const RUNS_HARD_MAX: usize = 64;

/// As a debt goes from `low` to `high`, the delay doubles so many times.
struct Ramp {
    low: f64,
    high: f64,
    doublings: f64,
}

const RUNS: Ramp = Ramp { low: RUNS_SOFT_MAX as f64, high: RUNS_HARD_MAX as f64, doublings: 20.0 };
/// Possible garbage in value files, as a share of what is kept.
const GARBAGE: Ramp = Ramp { low: 1.15, high: 2.15, doublings: 11.0 };
/// How full the memtable is while the last one is still being flushed.
const FILL: Ramp = Ramp { low: 0.6, high: 1.0, doublings: 6.0 };

/// After a split most of a shard's files are other shards' rows, which must not stop its writes.
const COUNTED_GARBAGE_MAX: f64 = 0.7;

impl Ramp {
    fn at(&self, debt: f64) -> f64 {
        ((debt - self.low) / (self.high - self.low)).clamp(0.0, 1.0) * self.doublings
    }
}

impl<E: Host> Shard<E> {
    pub(crate) fn has_room_for_a_run(&self) -> bool {
        self.version.borrow().runs.len() < RUNS_HARD_MAX
    }

    /// How long the log should wait for having taken `bytes`.
    pub(crate) fn delay_for(&self, bytes: usize) -> Duration {
        let (version, options) = (self.version.borrow(), &self.options);
        let kept = version.kept_bytes().max(4 * options.log_bytes_max()) as f64;
        let counted = (version.usage.garbage_bytes as f64 / kept).min(COUNTED_GARBAGE_MAX);
        let garbage = counted + version.usage.suspect_bytes as f64 / kept;
        let mut doublings = RUNS.at(version.runs.len() as f64).max(GARBAGE.at(garbage));

        if self.frozen.borrow().is_some() {
            let active = self.active.borrow();
            let memory = active.memory_bytes as f64 / options.memtable_bytes as f64;
            let log = active.log_bytes() as f64 / options.log_bytes_max() as f64;
            doublings = doublings.max(FILL.at(memory.max(log)));
        }
        Duration::from_nanos((bytes as f64 * (doublings.exp2() - 1.0)) as u64)
    }
}
