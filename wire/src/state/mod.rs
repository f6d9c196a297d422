//! The value of a row in a `siblings`, `counter` or `set` table, and its one merge function.
//!
//! Every update is the n-th of some actor, which names it: its *dot*. A state has a clock of the
//! updates that it has seen, and the items that none of those has removed. So an item that one state
//! has seen and does not hold was removed, and one that it has not seen is new.

mod codec;
#[cfg(test)]
mod tests;
mod update;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

pub use self::codec::Context;
pub use self::update::{Change, Update};
use crate::{KeyRef, Kind, Row, RowFields, Timestamp};

/// Stands for one run of updates to one row by one shard. No two runs share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Actor {
    pub incarnation: u64,
    pub serial: u64,
}

/// An actor's first `count` updates, and for a counter what they add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Prefix {
    count: u64,
    sum: i128,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Progress {
    seen: Prefix,
    /// What deletes have taken from a counter.
    removed: Prefix,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub value: Bytes,
    pub expiry: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    kind: Kind,
    clock: BTreeMap<Actor, Progress>,
    items: BTreeMap<(Actor, u64), Item>,
}

impl State {
    pub fn new(kind: Kind) -> Self {
        Self { kind, clock: BTreeMap::new(), items: BTreeMap::new() }
    }

    /// `None` for a row of another kind.
    pub fn of(row: &Row) -> Option<Self> {
        let kind = Some(row.view().kind()).filter(|kind| kind.is_state())?;
        Self::decode(kind, row.clone().into_value())
    }

    /// The row's expiry is when nothing is left of it, so that it is purged like any other.
    pub fn to_row(&self, key: KeyRef<'_>, timestamp: Timestamp) -> Row {
        let is_counting =
            self.kind == Kind::Counter && self.clock.values().any(|it| it.seen != it.removed);
        let last =
            self.items.values().try_fold(Timestamp(1), |last, item| Some(last.max(item.expiry?)));
        let (table, sort, kind, value) = (key.table(), key.sort(), self.kind, &self.encode());
        let expiry = last.filter(|_| !is_counting);
        let fields = RowFields {
            table,
            key: key.partition(),
            sort,
            timestamp,
            expiry,
            kind,
            terms: &[],
            value,
        };
        fields.encode().expect("the key was checked, and a state has no limit")
    }

    #[cold]
    pub(crate) fn merge_rows(a: &Row, b: &Row) -> Option<Row> {
        let (mut state, other) = (Self::of(a)?, Self::of(b)?);
        (state.kind == other.kind).then(|| {
            state.merge(other);
            state.to_row(a.view().key(), a.view().timestamp().max(b.view().timestamp()))
        })
    }

    fn merge(&mut self, mut other: Self) {
        self.items.retain(|dot, _| other.items.contains_key(dot) || !other.has_seen(*dot));
        other.items.retain(|dot, _| !self.has_seen(*dot));
        self.items.append(&mut other.items);
        for (actor, Progress { seen, removed }) in other.clock {
            let own = self.clock.entry(actor).or_default();
            *own = Progress { seen: own.seen.max(seen), removed: own.removed.max(removed) };
        }
    }

    fn has_seen(&self, (actor, count): (Actor, u64)) -> bool {
        self.clock.get(&actor).is_some_and(|progress| count <= progress.seen.count)
    }

    /// The actor by which this incarnation has last updated the row.
    pub fn actor_of(&self, incarnation: u64) -> Option<Actor> {
        self.clock.keys().rev().copied().find(|actor| actor.incarnation == incarnation)
    }

    /// Says whether there were any.
    pub fn drop_expired(&mut self, now: Timestamp) -> bool {
        let before = self.items.len();
        self.items.retain(|_, item| item.expiry.is_none_or(|expiry| now < expiry));
        self.items.len() < before
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.values()
    }

    /// Of a set.
    pub fn members(&self) -> BTreeSet<Bytes> {
        self.items().map(|item| item.value.clone()).collect()
    }

    /// Of a counter.
    pub fn count(&self) -> i128 {
        self.clock
            .values()
            .fold(0, |total, it| total.wrapping_add(it.seen.sum.wrapping_sub(it.removed.sum)))
    }
}
