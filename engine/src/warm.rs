//! Fetching the rows of many keys into the CPU's caches at once.
//!
//! A lookup is a chain of three or four cache misses, which take longer than all the rest of a
//! request. Short loops over several keys let the CPU wait for their misses side by side.

use std::hint::black_box;

use ringkv_wire::{KeyRef, Row};
use smallvec::SmallVec;

use crate::Host;
use crate::shard::Shard;

const LINE_BYTES: usize = 64;
/// The CPU fetches ahead by itself in a longer row.
const LINES_MAX: usize = 4;
const KEYS_INLINE: usize = 32;

#[inline]
fn touch(row: &Row) -> u8 {
    let bytes = row.view().bytes();
    (0..LINES_MAX).fold(0, |sum, line| sum ^ bytes[(line * LINE_BYTES).min(bytes.len() - 1)])
}

impl<E: Host> Shard<E> {
    pub(crate) fn warm<'a>(&self, keys: impl Iterator<Item = KeyRef<'a>>, will_read: bool) {
        let keys: SmallVec<_, KEYS_INLINE> = keys.map(|key| self.cache.hashed(key)).collect();
        let active = self.active.borrow();
        let recent: SmallVec<_, KEYS_INLINE> =
            keys.iter().filter_map(|&key| active.likely_row(key)).collect();
        black_box(recent.iter().fold(0, |sum, row| sum ^ touch(row)));

        if will_read && recent.len() < keys.len() {
            let cached: SmallVec<_, KEYS_INLINE> =
                keys.iter().filter_map(|&key| self.cache.likely_row(key)).collect();
            black_box(cached.iter().fold(0, |sum, row| sum ^ touch(row)));
        }
    }
}
