//! Point reads, which merge the memtables with the row cache or the tables.
//!
//! A cached row stands in for the tables: it has merged in all that they hold of its key. Writes
//! leave the cache alone, since the memtables are always consulted. Two rules keep it right:
//! - A flush merges each of its rows into the cache before its memtable goes away.
//! - A get caches its answer only if no memtable was frozen meanwhile. So that answer includes the
//!   frozen memtable, and any row that it lacks has yet to be flushed.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use ringkv_env::Signal;
use ringkv_wire::{KeyRef, Row, Timestamp};
use smallvec::SmallVec;

use crate::cache::HashedKey;
use crate::codec::Malformed;
use crate::damage::Damage;
use crate::shard::Shard;
use crate::table::Found;
use crate::values::{Pointer, value_damage};
use crate::version::Version;
use crate::{Error, Host};

/// With more, proving a key absent ahead of its read would cost the keys that are there too much:
/// the read goes through the same filters.
const RUNS_PROBED_MAX: usize = 2;

#[derive(Default)]
pub(crate) struct Gets {
    pub hits: Cell<u64>,
    pub misses: Cell<u64>,
    /// Their sum when it was last asked for.
    counted: Cell<u64>,
    /// The hashes of the keys that are being read from the files, each with the number of its miss.
    loading: RefCell<BTreeMap<u64, u64>>,
    loaded: Signal,
}

/// Makes other gets of the key wait until it is dropped.
struct Loading<'a>(&'a Gets, u64);

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.0.loading.borrow_mut().remove(&self.1);
        self.0.loaded.notify();
    }
}

impl Gets {
    pub(crate) fn have_come_since_last_asked(&self) -> bool {
        let count = self.hits.get() + self.misses.get();
        self.counted.replace(count) != count
    }

    /// A get that finds another at work on its key waits for that one, and then finds the row cached.
    async fn lead_or_follow(&self, hash: u64) -> Option<Loading<'_>> {
        self.misses.update(|count| count + 1);
        let leader = *self.loading.borrow_mut().entry(hash).or_insert(self.misses.get());
        if leader == self.misses.get() {
            return Some(Loading(self, hash));
        }
        self.loaded.wait_until(|| self.loading.borrow().get(&hash) != Some(&leader)).await;
        None
    }
}

#[inline]
pub(crate) fn merge(a: Option<Row>, b: Option<Row>) -> Option<Row> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.merge(b)),
        (a, b) => a.or(b),
    }
}

#[inline]
fn merge_lent<'a>(a: Option<Cow<'a, Row>>, b: Option<&'a Row>) -> Option<Cow<'a, Row>> {
    match (a, b.map(Cow::Borrowed)) {
        (Some(a), Some(b)) => Some(Row::merge_lent(a, b)),
        (a, b) => a.or(b),
    }
}

#[inline]
fn hidden_below(row: &Option<Row>) -> Option<Timestamp> {
    row.as_ref().map(|row| row.view().hides_below())
}

impl<E: Host> Shard<E> {
    #[inline]
    pub(crate) fn in_memtables(&self, key: HashedKey<'_>) -> Option<Row> {
        self.lend_recent(key, |row| row.map(Cow::into_owned))
    }

    #[inline]
    fn lend_recent<T>(&self, key: HashedKey<'_>, see: impl FnOnce(Option<Cow<'_, Row>>) -> T) -> T {
        let (active, frozen) = (self.active.borrow(), self.frozen.borrow());
        let older = frozen.as_ref().and_then(|frozen| frozen.rows.get(key));
        see(merge_lent(active.get(key).map(Cow::Borrowed), older))
    }

    /// Whether it is certain, without I/O, that all stored versions of `key` are below `timestamp`.
    #[inline]
    pub(crate) fn tables_are_below(&self, key: KeyRef<'_>, timestamp: Timestamp) -> bool {
        let version = self.version.borrow();
        let newer = version.tables_for(key).filter(|table| table.highest >= timestamp);
        version.highest < Some(timestamp)
            || version.damage_hiding(key, timestamp).is_none()
                && self.unless_ruled_out(newer, key).next().is_none()
    }

    #[inline]
    pub(crate) fn is_below(&self, key: KeyRef<'_>, limit: Timestamp) -> bool {
        if self.highest_readable.get() < Some(limit) {
            return true;
        }
        let key = self.cache.hashed(key);
        let is_below = |row: &Row| row.view().timestamp() < limit;
        self.active.borrow().get(key).is_none_or(is_below)
            && self
                .frozen
                .borrow()
                .as_ref()
                .and_then(|frozen| frozen.rows.get(key))
                .is_none_or(is_below)
            && (self.version.borrow().highest < Some(limit)
                || match self.cache.row(key) {
                    Some(row) => is_below(&row),
                    None => self.tables_are_below(key.key, limit),
                })
    }

    /// Shows `see` the answer, or else gives what the memtables have toward it.
    #[inline]
    pub(crate) fn in_memory<T>(
        &self,
        key: HashedKey<'_>,
        see: impl FnOnce(Option<&Row>) -> T,
    ) -> Result<T, Option<Row>> {
        self.lend_recent(key, |recent| {
            let floor = recent.as_ref().map(|row| row.view().hides_below()).unwrap_or_default();
            if self.version.borrow().highest < Some(floor) {
                return Ok(see(recent.as_deref()));
            }
            let runs = self.version.borrow().runs.len();
            match self.cache.row(key) {
                Some(cached) => Ok(see(merge_lent(recent, Some(&cached)).as_deref())),
                None if (recent.is_some() || runs <= RUNS_PROBED_MAX)
                    && self.tables_are_below(key.key, floor) =>
                {
                    Ok(see(recent.as_deref()))
                }
                None => Err(recent.map(Cow::into_owned)),
            }
        })
    }

    pub(crate) async fn get(&self, key: KeyRef<'_>) -> Result<Option<Row>, Error> {
        let hashed = self.cache.hashed(key);
        let in_memory = || self.in_memory(hashed, |row| row.cloned());
        let (mut held, mut loading) = (in_memory(), None);
        if held.is_err() {
            loading = self.gets.lead_or_follow(hashed.hash).await;
            if loading.is_none() {
                held = in_memory();
            }
        }
        let recent = match held {
            Ok(answer) => return Ok(answer),
            Err(recent) => recent,
        };
        // Rows that are lost when the read begins may be healed behind its back.
        let (freezes, before) = (self.freezes.get(), self.version());
        let best = self.merge_tables(key, recent).await?;
        let newest = hidden_below(&best).unwrap_or_default();
        if let Some(damage) =
            [before, self.version()].iter().find_map(|it| it.damage_hiding(key, newest))
        {
            return Err(self.loss(damage));
        }
        if let Some(row) = best.as_ref().filter(|_| freezes == self.freezes.get()) {
            self.cache.merge_row(hashed, row, || true);
            self.consider_repacking();
        }
        drop(loading);
        Ok(best)
    }

    pub(crate) fn loss(&self, damage: &Damage) -> Error {
        let cause = Malformed("rows are lost there, and this key may be among them");
        self.files.damaged(damage.file, damage.offset, cause)
    }

    /// The merge of the versions that are left, past the row cache and whatever may be lost.
    pub(crate) async fn get_surviving(&self, key: KeyRef<'_>) -> Result<Option<Row>, Error> {
        self.merge_tables(key, self.in_memtables(self.cache.hashed(key))).await
    }

    async fn merge_tables(
        &self,
        key: KeyRef<'_>,
        mut best: Option<Row>,
    ) -> Result<Option<Row>, Error> {
        if self.tasks.is_stopping() {
            return Err(Error::Closed);
        }
        let version = self.version();

        let mut newest = hidden_below(&best);
        let mut pointers = SmallVec::<Pointer, 2>::new();
        let newer = version.tables_for(key).filter(|table| Some(table.highest) >= newest);
        for table in SmallVec::<_, 2>::from_iter(self.unless_ruled_out(newer, key)) {
            if Some(table.highest) < newest {
                continue;
            }
            match self.find_in(table, key).await? {
                Some(Found::Row(row)) => best = merge(best, Some(row)),
                Some(Found::Pointer(pointer)) if version.values.contains_key(&pointer.file) => {
                    newest = newest.max(Some(pointer.timestamp));
                    pointers.push(pointer);
                }
                _ => {}
            }
            newest = newest.max(hidden_below(&best));
        }

        self.merge_large_rows(&version, key, best, &pointers).await
    }

    /// Reads those of `pointers` that can win.
    pub(crate) async fn merge_large_rows(
        &self,
        version: &Version,
        key: KeyRef<'_>,
        mut best: Option<Row>,
        pointers: &[Pointer],
    ) -> Result<Option<Row>, Error> {
        let newest =
            pointers.iter().map(|pointer| pointer.timestamp).max().max(hidden_below(&best));
        for pointer in pointers.iter().filter(|pointer| Some(pointer.timestamp) == newest) {
            let file = &version.values[&pointer.file];
            let _permit = self.reading.take(pointer.span.length as usize).await;
            let loaded = self.load_value(file, pointer).await;
            if let Err(error @ Error::Damaged { .. }) = &loaded {
                self.record_damage(value_damage(file, key, pointer), error);
            }
            best = merge(best, Some(loaded?));
        }
        Ok(best)
    }
}
