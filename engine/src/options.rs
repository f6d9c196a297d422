//! Settings, and how one memory budget is shared out.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// When a write counts as committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SyncMode {
    /// Once it is synced. Writes that arrive together share one sync.
    #[default]
    Group,
    /// Once the device has it. A sync follows within 10 ms, and a power cut before that loses it.
    Periodic,
}

/// How eagerly sorted runs are merged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compaction {
    /// Merges six runs of a similar size, which writes least.
    #[default]
    Tiered,
    /// Keeps one run of each size, which reads least and takes the least space.
    Leveled,
}

/// The settings of one shard. Any of them may change from one start to the next.
#[derive(Clone, Debug)]
pub struct Options {
    pub sync: SyncMode,
    pub compaction: Compaction,
    /// For each of the two memtables: the one being filled and the one being flushed.
    pub memtable_bytes: usize,
    /// For rows, filters and indexes together.
    pub cache_bytes: usize,
    /// For whoever watches the process to set while it is near its limit.
    pub is_memory_short: Arc<AtomicBool>,
    /// Accepted writes that are not committed yet. A larger record is admitted alone.
    pub write_queue_bytes: usize,
    /// The disk reads that gets may have in flight.
    pub read_bytes: usize,
    /// The size at which a batch of writes is sent to the log without waiting for more.
    pub batch_bytes: usize,
    /// One read or write of a background task.
    pub chunk_bytes: usize,
    pub segment_bytes: usize,
    pub table_bytes: usize,
    pub block_bytes: usize,
    /// A row with this many bytes after its key is kept out of the tables.
    pub large_row_bytes: usize,
    pub open_files_max: usize,
    /// From the end of one scrub to the start of the next.
    pub scrub_interval: Duration,
    pub scrub_bytes_per_second: u64,
}

impl Options {
    /// `bytes` is all that the shard's engine may use. It works from about 16 MiB up.
    pub fn with_memory(bytes: usize) -> Self {
        // The cap bounds the log that a restart replays.
        let memtable_bytes = (bytes / 8).clamp(64 * KIB, 256 * MIB);
        let write_queue_bytes = (bytes / 32).min(128 * MIB);
        let read_bytes = (bytes / 64).min(32 * MIB);
        let chunk_bytes = (bytes / 2048).clamp(16 * KIB, 512 * KIB);
        // Three background tasks may each read a chunk of every run.
        let background_bytes = 128 * chunk_bytes;
        let allocator_slack_bytes = bytes / 10;
        let others = 2 * memtable_bytes + write_queue_bytes + read_bytes + background_bytes;
        Self {
            sync: SyncMode::default(),
            compaction: Compaction::default(),
            memtable_bytes,
            cache_bytes: bytes.saturating_sub(others + allocator_slack_bytes),
            is_memory_short: Arc::default(),
            write_queue_bytes,
            read_bytes,
            batch_bytes: (bytes / 256).clamp(16 * KIB, 256 * KIB),
            chunk_bytes,
            segment_bytes: (memtable_bytes / 5).min((bytes / 128).clamp(32 * MIB, 48 * MIB)),
            table_bytes: (memtable_bytes / 2).clamp(4 * MIB, 64 * MIB),
            block_bytes: 4 * KIB,
            large_row_bytes: 2 * KIB,
            open_files_max: 4096,
            scrub_interval: Duration::from_secs(7 * 24 * 3600),
            scrub_bytes_per_second: 8 << 20,
        }
    }

    /// Sizes so small that a few dozen rows exercise every path. For simulation.
    pub fn tiny() -> Self {
        Self {
            memtable_bytes: 16 * KIB,
            cache_bytes: 16 * KIB,
            write_queue_bytes: MIB,
            read_bytes: 64 * KIB,
            batch_bytes: 8 * KIB,
            chunk_bytes: 8 * KIB,
            segment_bytes: 16 * KIB,
            table_bytes: 4 * KIB,
            block_bytes: 256,
            large_row_bytes: 512,
            open_files_max: 8,
            ..Self::with_memory(16 * MIB)
        }
    }

    /// Overwrites and padding fill the log faster than the memtable, so it has its own limit.
    pub(crate) fn log_bytes_max(&self) -> u64 {
        (2 * self.memtable_bytes).max(4 * self.segment_bytes) as u64
    }
}
