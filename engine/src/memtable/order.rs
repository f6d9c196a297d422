//! A memtable's keys in order. A write only notes its key, and the first scan to need it sorts it in.

use std::cmp::Ordering;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Bound;

use ringkv_wire::{KeyRef, Token};

use crate::table::Start;

const STEP_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Order {
    sorted: BTreeSet<Key>,
    /// Keys end to end, oldest first.
    noted: VecDeque<Vec<u8>>,
}

/// With no bytes, it stands before every key of its token.
#[derive(PartialEq, Eq)]
struct Key {
    token: Token,
    bytes: Box<[u8]>,
}

impl Order {
    /// What it may take for a key of so many bytes.
    pub(super) fn bytes_for(key: KeyRef<'_>) -> usize {
        key.bytes().len() + 2 * size_of::<Key>()
    }

    #[inline]
    pub(super) fn note(&mut self, key: KeyRef<'_>) {
        match self.noted.back_mut() {
            Some(step) if step.len() + key.bytes().len() <= STEP_BYTES => {
                step.extend_from_slice(key.bytes());
            }
            _ => {
                let mut step = Vec::with_capacity(STEP_BYTES);
                step.extend_from_slice(key.bytes());
                self.noted.push_back(step);
            }
        }
    }

    pub(crate) fn steps_behind(&self) -> usize {
        self.noted.len()
    }

    pub(crate) fn catch_up_a_step(&mut self) {
        let step = self.noted.pop_front().unwrap_or_default();
        let mut rest = &step[..];
        while let Ok(key) = KeyRef::parse_prefix(rest) {
            rest = &rest[key.bytes().len()..];
            self.sorted.insert(key.into());
        }
    }

    pub(crate) fn keys_from(&self, start: &Start) -> impl Iterator<Item = KeyRef<'_>> {
        let first = Key { token: start.token, bytes: Box::default() };
        let after = start.after().map(Key::from).filter(|after| *after > first).unwrap_or(first);
        self.sorted.range((Bound::Excluded(after), Bound::Unbounded)).filter_map(Key::view)
    }

    /// Frees one key for each step of the iterator.
    pub(super) fn dismantle(self) -> impl Iterator<Item = ()> {
        self.sorted.into_iter().map(drop).chain(self.noted.into_iter().map(drop))
    }
}

impl Key {
    fn view(&self) -> Option<KeyRef<'_>> {
        KeyRef::parse_prefix(&self.bytes).ok()
    }
}

impl From<KeyRef<'_>> for Key {
    fn from(key: KeyRef<'_>) -> Self {
        Self { token: key.token(), bytes: key.bytes().into() }
    }
}

impl Ord for Key {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.token.cmp(&other.token).then_with(|| self.view().cmp(&other.view()))
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
