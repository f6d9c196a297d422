//! Reads several runs as one, giving each key once with the version that wins, or its merged state.
//!
//! The collector relies on one total order of entries: an entry that loses anywhere loses for good.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringkv_wire::{Row, RowRef};
use smallvec::SmallVec;

use crate::damage::Damage;
use crate::files::StoredFile;
use crate::shard::{KeyFilter, Shard};
use crate::table::{Cursor, Entry, Start};
use crate::values::{Pointer, value_damage};
use crate::version::Run;
use crate::{Error, Host};

/// A sweep moves on to the current version after so many keys or so long, since the files of the
/// version that it reads cannot be deleted.
const SWEEP_STEP_KEYS_MAX: usize = 1 << 20;
const SWEEP_STEP_TIME_MAX: Duration = Duration::from_secs(3);
const KEYS_PER_CLOCK_READ: usize = 16;

pub(crate) struct Merge<'a, E: Host> {
    pub shard: &'a Shard<E>,
    values: Rc<BTreeMap<u64, Rc<StoredFile>>>,
    is_retired: KeyFilter,
    cursors: Vec<Cursor<'a, E>>,
    /// The cursors that are on the current key.
    current: SmallVec<usize, 8>,
    winner: usize,
    /// Set where several runs hold a state of the current key.
    merged: Option<Row>,
}

impl<'a, E: Host> Merge<'a, E> {
    pub(crate) async fn open(
        shard: &'a Shard<E>,
        includes: impl Fn(&Run) -> bool,
        start: Start,
    ) -> Result<Self, Error> {
        let version = shard.version();
        Self::over(shard, version.runs.iter().filter(|run| includes(run)), start).await
    }

    /// The runs' tables must be in the current version.
    pub(crate) async fn over(
        shard: &'a Shard<E>,
        runs: impl Iterator<Item = &Run>,
        start: Start,
    ) -> Result<Self, Error> {
        // A filter that is lifted meanwhile still holds for these runs, and for no later ones.
        let (values, is_retired) =
            (shard.version().values.clone(), shard.is_retired.borrow().clone());
        let start = Rc::new(start);
        let mut cursors = Vec::new();
        for run in runs {
            cursors.push(Cursor::open(shard, run, start.clone()).await?);
        }
        Ok(Self {
            shard,
            values,
            is_retired,
            cursors,
            current: SmallVec::new(),
            winner: 0,
            merged: None,
        })
    }

    #[inline]
    pub(crate) fn entry(&self) -> Entry<'_> {
        self.merged
            .as_ref()
            .map_or_else(|| self.cursors[self.winner].entry(), |row| Entry::Row(row.view()))
    }

    /// Whether its runs hold other versions of the current key.
    pub(crate) fn hides_others(&self) -> bool {
        self.current.len() > 1
    }

    /// The file of a pointer that [`Merge::entry`] gave.
    pub(crate) fn file_of(&self, pointer: &Pointer) -> &Rc<StoredFile> {
        &self.values[&pointer.file]
    }

    /// Moves to the next key, and says whether there is one.
    pub(crate) async fn advance(&mut self) -> Result<bool, Error> {
        loop {
            while let Some(at) = self.current.pop() {
                self.cursors[at].step();
                if self.cursors[at].token().is_none() {
                    self.cursors[at].refill().await?;
                }
            }
            self.find_least();
            if self.current.is_empty() {
                return Ok(false);
            }
            let mut best: Option<(usize, Entry<'_>)> = None;
            for &at in &self.current {
                let entry = self.cursors[at].entry();
                if (self.is_retired)(entry.key()) {
                    self.shard.cache.remove_row(self.shard.cache.hashed(entry.key()));
                    break;
                }
                if matches!(entry, Entry::Pointer(_, to) if !self.values.contains_key(&to.file)) {
                    continue;
                }
                let wins = match best
                    .map(|(_, best)| (entry.timestamp().cmp(&best.timestamp()), best))
                {
                    None => true,
                    Some((Ordering::Equal, best)) => Box::pin(self.wins_tie(entry, best)).await?,
                    Some((order, _)) => order.is_gt(),
                };
                if wins {
                    best = Some((at, entry));
                }
            }
            if let Some((at, winner)) = best {
                let states = self.current.iter().filter_map(|&at| self.cursors[at].entry().state());
                let must_merge = self.current.len() > 1 && winner.state().is_some();
                self.merged =
                    must_merge.then(|| states.map(RowRef::to_row).reduce(Row::merge)).flatten();
                self.winner = at;
                return Ok(true);
            }
        }
    }

    #[inline]
    fn find_least(&mut self) {
        let Some(least) = self.cursors.iter().filter_map(Cursor::token).min() else { return };
        for (at, cursor) in self.cursors.iter().enumerate() {
            if cursor.token() != Some(least) {
                continue;
            }
            let order = (self.current.first())
                .map(|&first| cursor.entry().key().cmp(&self.cursors[first].entry().key()));
            match order {
                Some(Ordering::Greater) => continue,
                Some(Ordering::Less) => self.current.clear(),
                _ => {}
            }
            self.current.push(at);
        }
    }

    /// Of two copies of one row, one in a table wins, and then the one in the newer place.
    async fn wins_tie(&self, entry: Entry<'_>, other: Entry<'_>) -> Result<bool, Error> {
        let identity = |entry| match entry {
            Entry::Row(row) => (row.digest().hash, (u64::MAX, 0)),
            Entry::Pointer(_, to) => (to.hash, (to.file, to.span.offset)),
        };
        let ((hash, place), (other_hash, other_place)) = (identity(entry), identity(other));
        if hash == other_hash {
            return Ok(place > other_place);
        }
        Ok(match (self.row_of(entry).await?, self.row_of(other).await?) {
            (Some(row), Some(other)) => row.view().wins_over(other.view()),
            (row, _) => row.is_some(),
        })
    }

    async fn row_of(&self, entry: Entry<'_>) -> Result<Option<Row>, Error> {
        let (key, pointer) = match entry {
            Entry::Row(row) => return Ok(Some(row.to_row())),
            Entry::Pointer(key, pointer) => (key, pointer),
        };
        let (shard, file) = (self.shard, self.file_of(&pointer));
        let loaded = shard.patiently(async || shard.load_value(file, &pointer).await).await;
        // The pointer is about to be dropped, though its row may have been the winner.
        let lost_up_to = Some(pointer.timestamp);
        shard.unless_damaged(loaded, || Damage { lost_up_to, ..value_damage(file, key, &pointer) })
    }
}

/// A merge of the whole shard that may take long.
pub(crate) struct Sweep<'a, E: Host> {
    pub merge: Merge<'a, E>,
    start: Start,
    keys: usize,
    deadline: Duration,
}

impl<'a, E: Host> Sweep<'a, E> {
    pub(crate) async fn open(shard: &'a Shard<E>, start: Start) -> Result<Self, Error> {
        let merge = Merge::open(shard, |_| true, start.clone()).await?;
        Ok(Self { merge, start, keys: 0, deadline: shard.env.now() + SWEEP_STEP_TIME_MAX })
    }

    pub(crate) async fn advance(&mut self) -> Result<bool, Error> {
        let shard = self.merge.shard;
        let is_late = self.keys % KEYS_PER_CLOCK_READ == 1 && shard.env.now() >= self.deadline;
        if is_late || self.keys > SWEEP_STEP_KEYS_MAX.min(shard.options.table_bytes / 64) {
            let after = self.merge.entry().key().bytes().to_vec();
            self.merge.cursors.clear();
            *self = Box::pin(Self::open(shard, Start { after, ..self.start.clone() })).await?;
        }
        self.keys += 1;
        self.merge.advance().await
    }
}
