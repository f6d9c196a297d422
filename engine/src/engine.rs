//! The engine's public face.

use std::ops::ControlFlow;
use std::rc::Rc;

use ringkv_env::{Budget, Core, Disk};
use ringkv_wire::limits::PAGE_BYTES;
use ringkv_wire::peer::{Page, Scan};
use ringkv_wire::vitals::EngineVitals;
use ringkv_wire::{KeyRef, Row, RowRef, Span, TableId, Timestamp, Token, Tokens};

use crate::damage::Damage;
use crate::shard::Shard;
use crate::table::Start;
use crate::{Commit, Error, Losses, Options, Scanned, ShardHome, background};

/// More damage than this is summed up in one line.
const DAMAGE_WARNINGS_MAX: usize = 16;
const STREAM_ROWS_MAX: u32 = 1024;

/// One shard's storage. It belongs to the core that opened it, and clones share it.
#[derive(Clone)]
pub struct Engine<E: Core + Disk> {
    shard: Rc<Shard<E>>,
    /// Admits one call of `close` at a time.
    closing: Budget,
}

/// Sizes as they are now, and counts since the shard was opened.
#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub disk_bytes: u64,
    pub memtable_bytes: u64,
    pub sstables: u64,
    /// How many tables a read may have to consult.
    pub runs: u64,
    pub log_syncs: u64,
    pub disk_reads: u64,
    pub disk_written_bytes: u64,
    pub purged_rows: u64,
    /// What an operator should see to.
    pub warnings: Vec<String>,
}

impl<E: Core + Disk> Engine<E> {
    /// Replays the log and starts the shard's tasks, which run until [`Engine::close`].
    pub async fn open(env: E, home: ShardHome, options: Options) -> Result<Self, Error> {
        let shard = Rc::new(Shard::open(env, home, options).await?);
        shard.empty_trash().await;
        shard.check_space().await?;
        background::start(&shard);
        Ok(Self { shard, closing: Budget::new(1) })
    }

    /// Queues the rows as one atomic log record. After an error they will never be written.
    #[inline]
    pub fn write(&self, rows: &[RowRef<'_>]) -> Result<Commit, Error> {
        self.shard.write(rows)
    }

    /// Shows `see` what [`Engine::get`] would give, unless that takes a disk read. It must not call
    /// the engine.
    #[inline]
    pub fn get_cached<T>(&self, key: KeyRef<'_>, see: impl FnOnce(Option<&Row>) -> T) -> Option<T> {
        let Shard { cache, gets, .. } = &*self.shard;
        let hit = |_: &_| gets.hits.update(|count| count + 1);
        self.shard.in_memory(cache.hashed(key), see).ok().inspect(hit)
    }

    /// Makes the writes, or the reads too, of these keys faster if they come soon.
    #[inline]
    pub fn warm<'a>(&self, keys: impl Iterator<Item = KeyRef<'a>>, will_read: bool) {
        self.shard.warm(keys, will_read);
    }

    /// The merge of the row's committed versions, which may be a tombstone or have expired. It
    /// fails if damage may hide a version that would win.
    pub async fn get(&self, key: KeyRef<'_>) -> Result<Option<Row>, Error> {
        self.shard.get(key).await
    }

    /// As [`Engine::get`], but it gives what is left where rows are lost, and caches no row.
    pub async fn get_surviving(&self, key: KeyRef<'_>) -> Result<Option<Row>, Error> {
        self.shard.get_surviving(key).await
    }

    /// The first rows of a span, which must not be empty. It fails if damage may hide any.
    pub async fn read_page(&self, scan: &Scan) -> Result<Page, Error> {
        self.shard.note_scan();
        self.shard.read_page(scan, &[scan.table], PAGE_BYTES).await
    }

    /// As [`Engine::read_page`], forwards, in all of the sorted `tables` and up to about `bytes`.
    pub async fn read_rows(
        &self,
        span: Span,
        tables: &[TableId],
        bytes: usize,
    ) -> Result<Page, Error> {
        let scan =
            Scan { table: TableId::default(), span, reverse: false, rows_max: STREAM_ROWS_MAX };
        self.shard.read_page(&scan, tables, bytes).await
    }

    /// Visits rows in key order, from the token `first` and past the key `after`. It sees all that
    /// was committed before it began, except where [`Engine::lost_tokens`] says otherwise afterwards.
    pub async fn scan(
        &self,
        first: Token,
        after: Option<KeyRef<'_>>,
        visit: impl AsyncFnMut(Scanned<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let after = after.map(|key| key.bytes().to_vec()).unwrap_or_default();
        self.shard.scan(Start { token: first, after, ..Start::default() }, visit).await
    }

    /// Waits until each write accepted so far is either durable or gone for good.
    pub async fn settle(&self) -> Result<(), Error> {
        self.shard.settle_log().await
    }

    /// Lets compaction drop a row that has been dead since before its `floor`. No older version of
    /// such a row may be written from now on, or be unsettled.
    pub fn purge_below(&self, floor: impl Fn(KeyRef<'_>) -> Timestamp + 'static) {
        self.shard.purging.floor.replace(Some(Box::new(floor)));
    }

    /// Whether the last run ended without [`Engine::close`].
    pub fn follows_crash(&self) -> bool {
        self.shard.home.follows_crash
    }

    /// How many batches of writes have failed.
    pub fn failed_commits(&self) -> u64 {
        self.shard.log.failures.get()
    }

    pub fn is_short_of_space(&self) -> bool {
        self.shard.is_space_low()
    }

    /// Whether there is damage that other replicas might heal.
    pub fn is_damaged(&self) -> bool {
        self.shard.version.borrow().damage.iter().any(|damage| damage.table.is_none())
    }

    /// The tokens of which rows may be lost, in the tables that `concerns` picks.
    pub fn lost_tokens(&self, concerns: impl Fn(TableId) -> bool) -> Vec<Tokens> {
        self.shard.lost_tokens(concerns)
    }

    /// Rewrites damaged files without their bad parts, and says what must be written again.
    pub async fn isolate_damage(&self) -> Result<Losses, Error> {
        self.shard.isolate_damage().await
    }

    /// Takes note that `losses` have been written again, with some exceptions. It does nothing if
    /// more damage has been met since.
    pub async fn mark_healed(
        &self,
        losses: &Losses,
        except_tokens: &[Tokens],
        except_tables: &[(TableId, Tokens)],
    ) -> Result<(), Error> {
        self.shard.mark_healed(losses, except_tokens, except_tables).await
    }

    /// From now on lost rows count as absent, and so do lost deletes.
    pub async fn forget_losses(&self) -> Result<(), Error> {
        self.shard.edit(|version| version.damage.retain(|damage| damage.lost_up_to.is_none()));
        self.shard.demand(&self.shard.chores.manifest).await
    }

    /// True only if certainly no readable version of the row has a timestamp of `timestamp` or
    /// more. It does no I/O, so false means "ask [`Engine::get`]".
    #[inline]
    pub fn is_below(&self, key: KeyRef<'_>, timestamp: Timestamp) -> bool {
        self.shard.is_below(key, timestamp)
    }

    /// Whether there are no rows: none stored, none accepted and none lost.
    pub fn is_empty(&self) -> bool {
        self.shard.is_empty()
    }

    /// From now on flush and compaction discard the rows of the tables that `is_dropped` names, and
    /// those that `is_released` does. The caller neither reads nor writes such rows.
    pub fn retire(
        &self,
        is_dropped: impl Fn(TableId) -> bool + 'static,
        is_released: impl Fn(KeyRef<'_>) -> bool + 'static,
    ) {
        let is_moot = |damage: &Damage| damage.table.is_some_and(&is_dropped);
        if self.shard.version().damage.iter().any(is_moot) {
            self.shard.edit(|version| version.damage.retain(|damage| !is_moot(damage)));
        }
        self.shard
            .is_retired
            .replace(Rc::new(move |key| is_dropped(key.table()) || is_released(key)));
    }

    /// Deletes, durably, every retired row that has one of the sorted `tokens`.
    pub async fn release(
        &self,
        tokens: &[Tokens],
        bytes_per_second: Option<u64>,
    ) -> Result<(), Error> {
        self.shard.release(tokens, bytes_per_second).await
    }

    /// Moves every committed row from the log's care into tables.
    pub async fn flush(&self) -> Result<(), Error> {
        self.shard.demand(&self.shard.chores.flush).await
    }

    /// Flushes, frees the space of replaced large rows, and merges all tables into one run.
    pub async fn compact(&self) -> Result<(), Error> {
        self.flush().await?;
        self.shard.demand(&self.shard.chores.collection).await?;
        self.shard.demand(&self.shard.chores.compaction).await
    }

    /// Checks every stored row now, at full speed. What it finds shows in [`Stats::warnings`].
    pub async fn scrub(&self) -> Result<(), Error> {
        self.shard.demand(&self.shard.chores.scrub).await?;
        self.shard.demand(&self.shard.chores.manifest).await
    }

    pub fn stats(&self) -> Stats {
        let (shard, version) = (&self.shard, self.shard.version());
        let mut warnings = Vec::from_iter(shard.space_warning());
        let shown = version.damage.iter().take(DAMAGE_WARNINGS_MAX);
        warnings.extend(shown.map(|damage| self.describe(damage)));
        if let Some(more @ 1..) = version.damage.len().checked_sub(DAMAGE_WARNINGS_MAX) {
            warnings.push(format!("{:?} is damaged in {more} more places", shard.home.dir));
        }
        warnings.extend(shard.chores.warnings());
        // Others may fill the disk while the shard is idle. The next call sees the result.
        shard.ask(&shard.chores.spare);

        let log_bytes: u64 = version.log.iter().map(|segment| segment.file.bytes.get()).sum();
        Stats {
            disk_bytes: version.table_bytes
                + version.value_bytes
                + log_bytes
                + shard.log.pool_bytes(),
            memtable_bytes: shard.memtable_bytes() as u64,
            sstables: version.tables().count() as u64,
            runs: version.runs.len() as u64,
            log_syncs: shard.log.syncs.get(),
            disk_reads: shard.files.reads.borrow().count(),
            disk_written_bytes: shard.files.written_bytes.get(),
            purged_rows: shard.purging.purged_rows.get(),
            warnings,
        }
    }

    pub fn vitals(&self) -> EngineVitals {
        let (shard, version) = (&self.shard, self.shard.version());
        EngineVitals {
            log_syncs: shard.files.synced_writes.borrow().clone(),
            disk_reads: shard.files.reads.borrow().clone(),
            cache_hits: shard.gets.hits.get(),
            cache_misses: shard.gets.misses.get(),
            runs: version.runs.len() as u64,
            garbage_bytes: version.usage.garbage_bytes,
            stalled: shard.stalled.get(),
            is_damaged: self.is_damaged(),
        }
    }

    /// The names of the background work that is under way.
    pub fn chores(&self) -> impl Iterator<Item = &'static str> {
        self.shard.chores.running()
    }

    fn describe(&self, damage: &Damage) -> String {
        let outlook = match damage.table {
            None => {
                "other replicas serve the reads that touch it, and heal it once enough that are sound there are up; if there never will be, see `ringkv repair --accept-loss`"
            }
            Some(_) => {
                "a table with one replica has lost rows there; restore it from a backup, or go on without them by `ringkv repair --accept-loss`"
            }
        };
        format!(
            "{:?} is damaged at offset {}, which affects slices {} to {}; {outlook}",
            self.shard.files.path(damage.file),
            damage.offset,
            damage.tokens.first.slice().0,
            damage.tokens.last.slice().0,
        )
    }

    /// Finishes the accepted writes, stops the tasks and seals the log.
    pub async fn close(&self) -> Result<(), Error> {
        let (shard, _turn) = (&self.shard, self.closing.take(1).await);
        if shard.tasks.is_stopping() {
            return Ok(());
        }
        shard.drain_log().await;
        shard.tasks.stop();
        shard.notify();
        shard.tasks.join().await;

        shard.release_spares();
        let stored = shard.store_manifest().await;
        shard.empty_trash().await;
        // Every commit is safe in the log. The next start just cannot tell that this stop was clean.
        if let Err(Error::DiskFull(_)) = stored { Ok(()) } else { stored }
    }
}
