//! Watches free space, and gives back what is no longer needed.

use std::time::Duration;

use futures_lite::future::or;
use ringkv_env::{BLOCK_BYTES, Space};

use crate::error::{During, unless_missing};
use crate::files::FileKind;
use crate::shard::Shard;
use crate::{Error, Host};

/// How long writes must pause before the shard tidies up.
const QUIET_TIME: Duration = Duration::from_secs(3);
/// Left alone even by background work, so that the manifest can always be stored.
const MANIFEST_RESERVE_BYTES: u64 = 8 * BLOCK_BYTES as u64;
/// The tables' worth of space that a merge needs before it has freed its first inputs.
const COMPACTION_RESERVE_TABLES: u64 = 8;
const LOW_PERCENT: u64 = 15;

impl<E: Host> Shard<E> {
    pub(crate) fn disk_full(&self) -> Error {
        Error::DiskFull(self.home.dir.as_path().into())
    }

    async fn measure_space(&self) -> Result<Space, Error> {
        let space = self.env.space(&self.home.dir).await.during("measure", &self.home.dir)?;
        self.space.set(Some(space));
        Ok(space)
    }

    /// What writes must leave free so that every shard can still flush and compact.
    fn reserve_bytes(&self, space: Space) -> u64 {
        let shards = u64::from(self.home.shards);
        let merge = COMPACTION_RESERVE_TABLES * self.options.table_bytes as u64;
        let merges = (shards * merge).min(space.total_bytes / 16);
        merges + shards * (self.memtable_bytes() as u64 + MANIFEST_RESERVE_BYTES)
    }

    /// Decides whether writes are admitted, and gives the space that they may use.
    pub(crate) async fn check_space(&self) -> Result<u64, Error> {
        let space = self.measure_space().await?;
        let room = space.free_bytes.saturating_sub(self.reserve_bytes(space));
        let is_full = room < 2 * BLOCK_BYTES as u64;
        if self.is_space_low() {
            self.drain_pool();
        }
        if !self.log.is_disk_full.replace(is_full) && is_full {
            self.ask(&self.chores.flush);
            self.ask(&self.chores.collection);
        }
        Ok(room)
    }

    /// Fails unless background work may write `bytes`, and gives how much it may write.
    pub(super) async fn require_space(&self, bytes: u64) -> Result<u64, Error> {
        // Until a manifest can be stored, more output would only pile up beside its inputs.
        self.chores.manifest.failure().map_or(Ok(()), Err)?;
        let free = self.measure_space().await?.free_bytes.saturating_sub(MANIFEST_RESERVE_BYTES);
        if free >= bytes { Ok(free) } else { Err(self.disk_full()) }
    }

    pub(crate) fn is_space_low(&self) -> bool {
        self.space.get().is_some_and(|space| {
            let room = space.free_bytes.saturating_sub(self.reserve_bytes(space));
            room < (space.total_bytes / 100 * LOW_PERCENT).min(self.low_bytes_max())
        })
    }

    /// A large disk that others have mostly filled is no worry to a node with little data.
    fn low_bytes_max(&self) -> u64 {
        let version = self.version.borrow();
        let stored = (version.table_bytes + version.value_bytes) * u64::from(self.home.shards);
        stored.max(4 << 30)
    }

    pub(crate) fn space_warning(&self) -> Option<String> {
        if self.log.is_disk_full.get() {
            return Some(self.disk_full().to_string());
        }
        let space = self.space.get().filter(|_| self.is_space_low())?;
        Some(format!(
            "the disk that holds {:?} is nearly full: {} MiB are free and writes stop at {} MiB; free some space or add nodes",
            self.home.dir,
            space.free_bytes >> 20,
            self.reserve_bytes(space) >> 20,
        ))
    }

    pub(super) async fn keep_emptying_trash(&self) {
        let trash = &self.files.trash;
        loop {
            let filled = async {
                trash.filled.wait_until(|| !trash.files.borrow().is_empty()).await;
                Ok(())
            };
            if or(self.wait_until(|| false), filled).await.is_err() {
                return;
            }
            self.empty_trash().await;
        }
    }

    /// A file that cannot be removed is found again at the next start.
    pub(crate) async fn empty_trash(&self) {
        let mut tables = Vec::new();
        for file in self.files.trash.files.take() {
            self.files.close(file.name);
            if file.name.kind == FileKind::Table {
                tables.push(file.name.id);
            }
            if !self.recycle(file) {
                let removed = unless_missing(self.env.remove(&self.files.path(file.name)).await);
                if let Err(error) = self.files.check("remove", file.name, removed) {
                    tracing::warn!("{error}");
                }
            }
        }
        if !tables.is_empty() {
            tables.sort_unstable();
            for () in self.cache.forget(&tables) {
                self.env.pace().await;
            }
        }
    }

    /// When a spell of writing ends, gives back the space that only served its speed.
    pub(super) async fn keep_settling(&self) -> Result<(), Error> {
        loop {
            self.wait_until(|| !self.is_settling.get()).await?;
            let mut seen = None;
            while seen.replace(self.log.written_bytes.get()) != seen {
                self.rest(QUIET_TIME, || false).await?;
            }
            if self.hides_garbage() {
                self.ask(&self.chores.flush);
            }
            self.is_settling.set(true);
            self.drain_pool();
            self.notify();
        }
    }

    /// Whether an early flush may free enough, in the log and in value files, to be worth it.
    fn hides_garbage(&self) -> bool {
        let (active, version) = (self.active.borrow(), self.version.borrow());
        let logged: u64 =
            active.segments.iter().filter_map(|source| source.segment.end.get()).sum();
        let in_log = logged.saturating_sub(active.small_bytes).max(active.large_bytes());
        let hidden = in_log + version.displaced_bytes(active.rows());
        hidden >= (version.kept_bytes() / 20).max(self.options.segment_bytes as u64)
    }
}
