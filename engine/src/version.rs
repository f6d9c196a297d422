//! The files that make up a shard at one moment. A version never changes once it is current, so a
//! reader that holds one sees a consistent tree whose files stay on disk.

use std::collections::BTreeMap;
use std::rc::Rc;

use ringkv_wire::{KeyRef, Timestamp, Token};

use crate::damage::Damage;
use crate::files::StoredFile;
use crate::log::Segment;
use crate::table::Table;

/// Tables in key order that do not overlap.
#[derive(Clone)]
pub(crate) struct Run {
    /// Tells runs apart while the shard is open.
    pub id: u64,
    pub tables: Rc<Vec<Rc<Table>>>,
}

impl Run {
    /// The id of a new run's first table has never named a run.
    pub(crate) fn of_new_tables(tables: Vec<Rc<Table>>) -> Option<Self> {
        Some(Self { id: tables.first()?.file.name.id, tables: tables.into() })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.tables.iter().map(|table| table.file.bytes.get()).sum()
    }

    /// Its one table that may hold `key`.
    #[inline]
    pub(crate) fn table_for(&self, key: KeyRef<'_>) -> Option<&Table> {
        let table = self.tables.get(self.tables.partition_point(|table| table.is_before(key)))?;
        table.tokens.contains(key.token()).then_some(table)
    }

    fn highest(&self) -> Option<Timestamp> {
        self.tables.iter().map(|table| table.highest).max()
    }
}

/// What is known of the garbage in value files. It steers collection and never decides what is
/// deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// As the last collection counted and left them.
    pub live_bytes: u64,
    pub garbage_bytes: u64,
    /// How much more garbage the flushes since then may have made.
    pub suspect_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ScrubProgress {
    /// When the last whole scrub ended, by the wall clock.
    pub ended_micros: u64,
    /// Where an unfinished one goes on, or zero.
    pub next: Token,
}

#[derive(Clone, Default)]
pub(crate) struct Version {
    /// Those with the highest timestamps come first, so that reads can skip the rest.
    pub runs: Vec<Run>,
    /// A pointer to a file that is not here belongs to a row that has lost to another.
    pub values: Rc<BTreeMap<u64, Rc<StoredFile>>>,
    /// The segments to replay, oldest first.
    pub log: Vec<Rc<Segment>>,
    pub damage: Vec<Damage>,
    pub usage: Usage,
    pub scrub: ScrubProgress,
    /// The highest timestamp in any table or lost row. Derived, like all that follows.
    pub highest: Option<Timestamp>,
    pub table_bytes: u64,
    pub value_bytes: u64,
}

impl Version {
    /// Brings the derived fields up to date.
    pub(crate) fn settle(&mut self) {
        self.runs.retain(|run| !run.tables.is_empty());
        self.runs.sort_by_cached_key(|run| std::cmp::Reverse(run.highest()));
        let mut damage = std::mem::take(&mut self.damage);
        damage.retain(|damage| {
            damage.lost_up_to.is_some()
                || self.values.contains_key(&damage.file.id)
                || self.tables().any(|table| table.file.name == damage.file)
        });
        let lost = damage.iter().filter_map(|damage| damage.lost_up_to).max();
        self.damage = damage;
        self.highest = self.runs.first().and_then(Run::highest).max(lost);
        self.table_bytes = self.runs.iter().map(Run::bytes).sum();
        self.value_bytes = self.values.values().map(|file| file.bytes.get()).sum();
    }

    /// The live large rows as last counted, and the tables.
    pub(crate) fn kept_bytes(&self) -> u64 {
        self.usage.live_bytes.saturating_add(self.table_bytes)
    }

    /// A tombstone or a small row may replace a large one. This guesses high at how much so many
    /// new rows free.
    pub(crate) fn displaced_bytes(&self, rows: u64) -> u64 {
        let entries: u64 = self.tables().map(|table| u64::from(table.entries)).sum();
        let share = (2.0 * rows as f64 / entries.max(1) as f64).min(1.0);
        (self.value_bytes as f64 * share) as u64
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &Rc<Table>> {
        self.runs.iter().flat_map(|run| run.tables.iter())
    }

    /// The one table of each run that may hold `key`.
    pub(crate) fn tables_for(&self, key: KeyRef<'_>) -> impl Iterator<Item = &Table> {
        self.runs.iter().filter_map(move |run| run.table_for(key))
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Rc<StoredFile>> {
        let tables = self.tables().map(|table| &table.file);
        tables.chain(self.values.values()).chain(self.log.iter().map(|segment| &segment.file))
    }

    pub(crate) fn add_values(&mut self, files: impl IntoIterator<Item = Rc<StoredFile>>) {
        for file in files {
            Rc::make_mut(&mut self.values).insert(file.name.id, file);
        }
    }

    pub(crate) fn damage_hiding(&self, key: KeyRef<'_>, timestamp: Timestamp) -> Option<&Damage> {
        self.damage.iter().find(|damage| damage.may_hide(key, timestamp))
    }
}
