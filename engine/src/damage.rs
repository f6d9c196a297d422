//! The durable record of what the disk has lost.

use ringkv_wire::{Timestamp, Token};

use crate::files::FileName;

/// Past this many, a new loss widens its nearest neighbour.
const LOSSES_MAX: usize = 1024;

/// A range of tokens, with both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tokens {
    pub first: Token,
    pub last: Token,
}

impl Tokens {
    pub(crate) fn only(token: Token) -> Self {
        Self { first: token, last: token }
    }

    #[inline]
    pub(crate) fn contains(self, token: Token) -> bool {
        self.first <= token && token <= self.last
    }

    pub(crate) fn overlap(self, other: Self) -> Option<Self> {
        let both = Self { first: self.first.max(other.first), last: self.last.min(other.last) };
        (both.first <= both.last).then_some(both)
    }

    fn hull(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Damage {
    pub file: FileName,
    pub offset: u64,
    pub tokens: Tokens,
    /// Set if rows of unknown keys are lost, to a timestamp that none of them exceeds. Such a loss
    /// outlives its file. It is unset for a filter, and for a large row, whose key is still in a
    /// table and whose reads fail on their own.
    pub lost_up_to: Option<Timestamp>,
}

impl Damage {
    /// Whether a lost row of this token may have a timestamp of `timestamp` or more.
    pub(crate) fn may_hide(&self, token: Token, timestamp: Timestamp) -> bool {
        self.tokens.contains(token) && self.lost_up_to >= Some(timestamp)
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        (self.file == other.file || other.lost_up_to.is_some())
            && self.lost_up_to >= other.lost_up_to
            && self.tokens.hull(other.tokens) == self.tokens
    }

    pub(crate) fn add_to(self, known: &mut Vec<Self>) {
        let is_crowded = known.len() >= LOSSES_MAX;
        let joins = |other: &&mut Self| match (self.lost_up_to, other.lost_up_to) {
            (None, None) => self.file == other.file,
            (Some(_), Some(_)) => is_crowded,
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
