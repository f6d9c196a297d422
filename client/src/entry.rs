//! A row as a read gives it.

use std::collections::BTreeSet;

use bytes::Bytes;
use ringkv_wire::state::{Context, State};
use ringkv_wire::{Kind, Row, Timestamp, json};

use crate::Error;

/// What a get, a scan or a lookup found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// For a counter its decimal, and for a set a JSON array. Of several [siblings](Self::siblings)
    /// it is just one.
    pub value: Bytes,
    /// Of the write that stored it.
    pub timestamp: Timestamp,
    row: Row,
}

impl From<Row> for Entry {
    #[inline]
    fn from(row: Row) -> Self {
        let first_sibling = || Some(State::of(&row)?.items().next()?.value.clone());
        let value = json::plain_value(&row).or_else(first_sibling).unwrap_or_default();
        Self { value, timestamp: row.view().timestamp(), row }
    }
}

impl Entry {
    /// The key of its partition.
    pub fn key(&self) -> &[u8] {
        self.row.view().key().partition()
    }

    /// Its place in the partition. Empty for a plain key.
    pub fn sort(&self) -> &[u8] {
        self.row.view().key().sort()
    }

    /// When it vanishes, if it was written with a TTL.
    pub fn expires_at(&self) -> Option<Timestamp> {
        self.row.view().expiry()
    }

    /// Pairs of an index's name and a term.
    pub fn index(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.row.view().terms()
    }

    /// The values that were written concurrently. Outside `siblings` tables there is just one.
    pub fn siblings(&self) -> Vec<Bytes> {
        match self.state_of(Kind::Siblings) {
            Some(state) => state.items().map(|item| item.value.clone()).collect(),
            None => vec![self.value.clone()],
        }
    }

    /// Of a counter.
    pub fn count(&self) -> Option<i128> {
        self.state_of(Kind::Counter).map(|state| state.count())
    }

    /// Of a set.
    pub fn members(&self) -> Option<BTreeSet<Bytes>> {
        self.state_of(Kind::Set).map(|state| state.members())
    }

    /// What a write passes to replace or remove exactly what was read. An `lww` row has none.
    pub fn context(&self) -> Option<Context> {
        State::of(&self.row).map(|state| state.context(self.row.view().key()))
    }

    /// What a merge starts from, given what its get found: the siblings, and the context that
    /// replaces them.
    pub fn to_merge(found: Option<&Self>) -> Result<(Vec<Bytes>, Option<Context>), Error> {
        let Some(entry) = found else { return Ok(Default::default()) };
        let message = "merge needs a siblings table; in this one it would lose concurrent writes";
        let context = entry.context().ok_or_else(|| Error::invalid(message))?;
        Ok((entry.siblings(), Some(context)))
    }

    /// One line, as `ringkv get --json` prints it.
    pub fn to_json(&self) -> String {
        json::from_row(&self.row).to_string()
    }

    /// As it is stored, with all of its version.
    pub fn row(&self) -> &Row {
        &self.row
    }

    fn state_of(&self, kind: Kind) -> Option<State> {
        State::of(&self.row).filter(|_| self.row.view().kind() == kind)
    }
}
