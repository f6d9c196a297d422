//! The durable record of what the disk has lost.

use ringkv_wire::{KeyRef, TableId, Timestamp, Tokens};

use crate::files::FileName;

/// Past this many, a new loss widens its nearest neighbour.
const LOSSES_MAX: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Damage {
    pub file: FileName,
    pub offset: u64,
    pub tokens: Tokens,
    /// Set if rows of unknown keys are lost, to a timestamp that none of them exceeds. Such a loss
    /// outlives its file. It is unset for a filter, and for a large row, whose key is still in a
    /// table and whose reads fail on their own.
    pub lost_up_to: Option<Timestamp>,
    /// Set once every other table has been healed.
    pub table: Option<TableId>,
}

impl Damage {
    /// Whether a lost version of this row may have a timestamp of `timestamp` or more.
    pub(crate) fn may_hide(&self, key: KeyRef<'_>, timestamp: Timestamp) -> bool {
        self.tokens.contains(key.token())
            && self.lost_up_to >= Some(timestamp)
            && self.table.is_none_or(|table| table == key.table())
    }

    pub(crate) fn may_hide_any(&self, table: TableId, tokens: Tokens) -> bool {
        self.lost_up_to.is_some()
            && self.tokens.overlap(tokens).is_some()
            && self.table.is_none_or(|own| own == table)
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        (self.file == other.file || other.lost_up_to.is_some())
            && self.lost_up_to >= other.lost_up_to
            && self.table.is_none()
            && self.tokens.hull(other.tokens) == self.tokens
    }

    pub(crate) fn add_to(self, known: &mut Vec<Self>) {
        let is_crowded = known.len() >= LOSSES_MAX;
        let joins = |other: &&mut Self| match (self.lost_up_to, other.lost_up_to) {
            (None, None) => self.file == other.file && self.table == other.table,
            (Some(_), Some(_)) => is_crowded && self.table == other.table,
            _ => false,
        };
        let distance = |other: &&mut Self| other.tokens.first.0.abs_diff(self.tokens.first.0);
        match known.iter_mut().filter(joins).min_by_key(distance) {
            Some(other) => {
                other.tokens = other.tokens.hull(self.tokens);
                other.lost_up_to = other.lost_up_to.max(self.lost_up_to);
            }
            None => known.push(self),
        }
    }
}
