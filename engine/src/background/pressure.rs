//! Slows commits smoothly as background work falls behind.

use std::time::Duration;

use crate::Host;
use crate::shard::Shard;

/// Writes slow from the first count of runs, and memtables are not flushed past the second.
pub(super) const RUNS_SOFT_MAX: usize = 26;
const RUNS_HARD_MAX: usize = 40;

/// Each byte waits this long at half pressure, and about a hundred times as long at full pressure.
const NANOS_PER_BYTE: f64 = 4.0;
const PRESSURE_MAX: f64 = 0.99;

/// How far `value` has come from `low` to `high`.
fn ramp(value: f64, low: f64, high: f64) -> f64 {
    ((value - low) / (high - low)).clamp(0.0, PRESSURE_MAX)
}

impl<E: Host> Shard<E> {
    pub(crate) fn has_room_for_a_run(&self) -> bool {
        self.version.borrow().runs.len() < RUNS_HARD_MAX
    }

    /// How long the log should wait for having taken `bytes`.
    pub(crate) fn delay_for(&self, bytes: usize) -> Duration {
        let (version, options) = (self.version.borrow(), &self.options);
        let mut pressure =
            ramp(version.runs.len() as f64, RUNS_SOFT_MAX as f64, RUNS_HARD_MAX as f64);

        let kept = version.usage.live_bytes.saturating_add(version.table_bytes);
        let kept = kept.max(4 * options.log_bytes_max());
        pressure = pressure.max(ramp(version.usage.suspect_bytes as f64 / kept as f64, 1.25, 2.5));

        if self.frozen.borrow().is_some() {
            let active = self.active.borrow();
            let memory = active.memory_bytes as f64 / options.memtable_bytes as f64;
            let log = active.log_bytes() as f64 / options.log_bytes_max() as f64;
            pressure = pressure.max(ramp(memory.max(log), 0.6, 1.0));
        }
        Duration::from_nanos((bytes as f64 * NANOS_PER_BYTE * pressure / (1.0 - pressure)) as u64)
    }
}
