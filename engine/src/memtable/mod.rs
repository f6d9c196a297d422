//! Committed rows that no table holds yet, in hash tables. They are sorted only when needed.

mod order;

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::rc::Rc;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use ringkv_env::Core;
use ringkv_wire::{KeyRef, Row, RowRef};

use self::order::Order;
use crate::Options;
use crate::cache::{HashedKey, allocated};
use crate::log::Segment;

/// A part is small enough to grow, sort or drop without holding up the core.
const PART_BYTES: usize = 512 << 10;
/// A slot in a half-empty table, its place in the sort, and the row's reference count.
const ROW_OVERHEAD_BYTES: usize = 160;

/// Where the log has a row.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// An index into [`Memtable::segments`].
    pub segment: u32,
    pub offset: u32,
}

pub(crate) struct Slot {
    pub row: Row,
    pub place: Place,
    pub hash: u64,
}

/// A log segment whose rows are in a memtable.
pub(crate) struct Source {
    pub segment: Rc<Segment>,
    /// The large rows in it that no later one has replaced.
    pub large_bytes: u64,
}

pub(crate) struct Memtable {
    parts: Vec<HashTable<Slot>>,
    pub order: RefCell<Order>,
    large_row_bytes: usize,
    pub segments: Vec<Source>,
    pub memory_bytes: usize,
    /// The rows that a flush will copy into tables.
    pub small_bytes: u64,
}

/// States stay in the tables, where compaction can merge them.
#[inline]
fn is_large(row: RowRef<'_>, large_row_bytes: usize) -> bool {
    row.bytes().len() - row.key().bytes().len() >= large_row_bytes && !row.kind().is_state()
}

impl Memtable {
    pub(crate) fn new(options: &Options) -> Self {
        let parts = options.memtable_bytes.div_ceil(PART_BYTES).max(2);
        Self {
            parts: (0..parts).map(|_| HashTable::new()).collect(),
            order: RefCell::default(),
            // Tombstones are never large.
            large_row_bytes: options.large_row_bytes.max(64),
            segments: Vec::new(),
            memory_bytes: 0,
            small_bytes: 0,
        }
    }

    #[inline]
    pub(crate) fn is_large(&self, row: RowRef<'_>) -> bool {
        is_large(row, self.large_row_bytes)
    }

    /// Gives the segment's index, for the places of its rows.
    pub(crate) fn attach(&mut self, segment: Rc<Segment>) -> u32 {
        self.segments.push(Source { segment, large_bytes: 0 });
        self.segments.len() as u32 - 1
    }

    pub(crate) fn log_bytes(&self) -> u64 {
        self.segments.iter().map(|source| source.segment.file.bytes.get()).sum()
    }

    pub(crate) fn rows(&self) -> u64 {
        self.parts.iter().map(|part| part.len() as u64).sum()
    }

    pub(crate) fn large_bytes(&self) -> u64 {
        self.segments.iter().map(|source| source.large_bytes).sum()
    }

    #[inline]
    pub(crate) fn get(&self, key: HashedKey<'_>) -> Option<&Row> {
        let part = &self.parts[key.part(self.parts.len())];
        part.find(key.hash, |slot| slot.holds(key)).map(|slot| &slot.row)
    }

    /// What is most likely the key's row, which is not read.
    #[inline]
    pub(crate) fn likely_row(&self, key: HashedKey<'_>) -> Option<&Row> {
        let part = &self.parts[key.part(self.parts.len())];
        part.find(key.hash, |slot| slot.hash == key.hash).map(|slot| &slot.row)
    }

    #[inline]
    pub(crate) fn insert(&mut self, key: HashedKey<'_>, row: RowRef<'_>, place: Place) {
        let large_row_bytes = self.large_row_bytes;
        let weigh = |row: RowRef<'_>| (row.bytes().len(), is_large(row, large_row_bytes));
        let part = key.part(self.parts.len());
        match self.parts[part].entry(key.hash, |slot| slot.holds(key), |slot| slot.hash) {
            Entry::Vacant(vacant) => {
                vacant.insert(Slot { row: row.to_row(), place, hash: key.hash });
                self.order.get_mut().note(key.key);
                self.memory_bytes += Order::bytes_for(key.key);
            }
            Entry::Occupied(mut held) if row.kind().is_state() => {
                let old = held.get().row.clone();
                let merged = old.clone().merge(row.to_row());
                held.get_mut().row = merged.clone();
                self.account(weigh(old.view()), place, -1);
                return self.account(weigh(merged.view()), place, 1);
            }
            Entry::Occupied(mut held) if row.wins_over(held.get().row.view()) => {
                let slot = held.get_mut();
                let old = (weigh(slot.row.view()), std::mem::replace(&mut slot.place, place));
                slot.row.assign(row);
                self.account(old.0, old.1, -1);
            }
            Entry::Occupied(_) => return,
        }
        self.account(weigh(row), place, 1);
    }

    #[inline]
    fn account(&mut self, (bytes, is_large): (usize, bool), place: Place, sign: isize) {
        let memory = (allocated(bytes) + ROW_OVERHEAD_BYTES) as isize;
        self.memory_bytes = self.memory_bytes.strict_add_signed(sign * memory);
        let total = if is_large {
            &mut self.segments[place.segment as usize].large_bytes
        } else {
            &mut self.small_bytes
        };
        *total = total.strict_add_signed((sign * bytes as isize) as i64);
    }

    /// Sorts each part, and merges the parts as the iterator is used.
    pub(crate) async fn sorted(&self, core: &impl Core) -> impl Iterator<Item = &Slot> {
        let mut parts = Vec::with_capacity(self.parts.len());
        for part in &self.parts {
            // With the token at hand, comparing seldom touches a row.
            let mut slots: Vec<_> = part.iter().map(|s| (s.key().token(), ByKey(s))).collect();
            core.pace().await;
            slots.sort_unstable();
            core.pace().await;
            parts.push(slots.into_iter());
        }
        let heads = parts.iter_mut().enumerate();
        let mut heap: BinaryHeap<_> =
            heads.filter_map(|(part, slots)| Some(Reverse((slots.next()?, part)))).collect();
        std::iter::from_fn(move || {
            let mut least = heap.peek_mut()?;
            let Reverse(((_, ByKey(slot)), part)) = *least;
            match parts[part].next() {
                Some(next) => *least = Reverse((next, part)),
                None => drop(PeekMut::pop(least)),
            }
            Some(slot)
        })
    }

    pub(crate) async fn drop_slowly(self, core: &impl Core) {
        let slots = self.parts.into_iter().flatten().map(drop);
        for (count, ()) in slots.chain(self.order.into_inner().dismantle()).enumerate() {
            if count % 64 == 0 {
                core.pace().await;
            }
        }
    }
}

impl Slot {
    #[inline]
    pub(crate) fn key(&self) -> KeyRef<'_> {
        self.row.view().key()
    }

    #[inline]
    fn holds(&self, key: HashedKey<'_>) -> bool {
        self.hash == key.hash && self.key() == key.key
    }
}

#[derive(Clone, Copy)]
struct ByKey<'a>(&'a Slot);

impl Ord for ByKey<'_> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.key().cmp(&other.0.key())
    }
}

impl PartialOrd for ByKey<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByKey<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ByKey<'_> {}
