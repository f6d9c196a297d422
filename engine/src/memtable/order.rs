//! A memtable's keys in order. A write only notes its key, and the first scan to need it sorts it in.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Bound;

use ringkv_wire::{Cut, KeyRef, Span};

const STEP_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Order {
    /// The cut after each key.
    sorted: BTreeSet<Cut>,
    /// Keys end to end, oldest first.
    noted: VecDeque<Vec<u8>>,
}

impl Order {
    /// What it may take for a key of so many bytes.
    pub(super) fn bytes_for(key: KeyRef<'_>) -> usize {
        key.bytes().len() + 2 * size_of::<Cut>()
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
            self.sorted.insert(Cut::after_key(key));
        }
    }

    pub(crate) fn keys_in(&self, span: &Span) -> impl DoubleEndedIterator<Item = KeyRef<'_>> {
        let after = span.after.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        self.sorted.range((after, Bound::Included(&span.until))).filter_map(Cut::key)
    }

    /// Frees one key for each step of the iterator.
    pub(super) fn dismantle(self) -> impl Iterator<Item = ()> {
        self.sorted.into_iter().map(drop).chain(self.noted.into_iter().map(drop))
    }
}
