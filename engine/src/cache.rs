//! One scan-resistant budget for rows and for the pages of tables.
//!
//! Pages come first, since one of them spares a disk read for many keys. Rows get the rest. The
//! cache is cut into parts so that growing a hash table or sweeping it never takes long.

use std::cell::{Cell, Ref, RefCell};
use std::hash::Hash;
use std::rc::Rc;

use ahash::RandomState;
use quick_cache::Weighter;
use ringkv_wire::{KeyRef, Row};

use crate::table::Page;

const PART_BYTES: usize = 16 << 20;
const PAGES_PERCENT_MAX: u64 = 85;
/// The cache's entry and its share of the tables around it, and the row's reference count.
const ENTRY_OVERHEAD_BYTES: usize = 176;

/// A table's id and the page's offset in it.
pub(crate) type PageKey = (u64, u32);

type Weighted<K, V> = RefCell<quick_cache::unsync::Cache<K, V, ByMemory, RandomState>>;

/// A key with its seeded hash, worked out once for the memtables and the cache.
#[derive(Clone, Copy)]
pub(crate) struct HashedKey<'a> {
    pub key: KeyRef<'a>,
    pub hash: u64,
}

impl HashedKey<'_> {
    /// Picks one of `parts` by bits that hash tables do not use.
    #[inline]
    pub(crate) fn part(self, parts: usize) -> usize {
        part_of(self.hash, parts)
    }
}

#[inline]
fn part_of(hash: u64, parts: usize) -> usize {
    (((hash >> 32) & 0xff_ffff) as usize * parts) >> 24
}

/// What the allocator sets aside for so many bytes, on average and a little more.
pub(crate) fn allocated(bytes: usize) -> usize {
    bytes + bytes / 8
}

#[derive(Clone)]
struct ByMemory;

impl Weighter<u64, Row> for ByMemory {
    fn weight(&self, _: &u64, row: &Row) -> u64 {
        (allocated(row.view().bytes().len()) + ENTRY_OVERHEAD_BYTES) as u64
    }
}

impl Weighter<PageKey, Rc<Page>> for ByMemory {
    fn weight(&self, _: &PageKey, page: &Rc<Page>) -> u64 {
        (allocated(page.memory_bytes()) + ENTRY_OVERHEAD_BYTES) as u64
    }
}

fn weighted<K: Eq + Hash, V>(bytes: u64, hasher: &RandomState) -> Weighted<K, V>
where
    ByMemory: Weighter<K, V>,
{
    quick_cache::unsync::Cache::with(bytes, ByMemory, hasher.clone(), Default::default()).into()
}

/// Shows each value to `change`, one for each step, without counting it as used.
fn each_value<K: Copy + Eq + Hash, V>(
    cache: &Weighted<K, V>,
    change: impl Fn(&mut V),
) -> impl Iterator<Item = ()>
where
    ByMemory: Weighter<K, V>,
{
    let keys: Vec<K> = cache.borrow().iter().map(|(&key, _)| key).collect();
    keys.into_iter().map(move |key| {
        if let Some(mut value) = cache.borrow_mut().peek_mut(&key) {
            change(&mut value);
        }
    })
}

struct Part {
    /// Keyed by hash, so two keys may displace each other but are never confused.
    rows: Weighted<u64, Row>,
    pages: Weighted<PageKey, Rc<Page>>,
}

pub(crate) struct Cache {
    parts: Box<[Part]>,
    part_bytes: u64,
    hasher: RandomState,
    /// The weight of all that was put in, since its reader last reset it.
    pub added_bytes: Cell<usize>,
}

impl Cache {
    pub(crate) fn new(bytes: usize, hasher: RandomState) -> Self {
        let count = (bytes / PART_BYTES).max(1);
        let part_bytes = (bytes / count) as u64;
        let part = |_| Part {
            rows: weighted(part_bytes, &hasher),
            pages: weighted(part_bytes * PAGES_PERCENT_MAX / 100, &hasher),
        };
        Self { parts: (0..count).map(part).collect(), part_bytes, hasher, added_bytes: 0.into() }
    }

    #[inline]
    pub(crate) fn hashed<'a>(&self, key: KeyRef<'a>) -> HashedKey<'a> {
        HashedKey { key, hash: self.hasher.hash_one(key) }
    }

    #[inline]
    fn rows(&self, key: HashedKey<'_>) -> &Weighted<u64, Row> {
        &self.parts[key.part(self.parts.len())].rows
    }

    #[inline]
    pub(crate) fn row(&self, key: HashedKey<'_>) -> Option<Ref<'_, Row>> {
        let is_its = |row: &&Row| row.view().key() == key.key;
        Ref::filter_map(self.rows(key).borrow(), |rows| rows.get(&key.hash).filter(is_its)).ok()
    }

    /// What is most likely the key's row, which is not read and does not count as used.
    #[inline]
    pub(crate) fn likely_row(&self, key: HashedKey<'_>) -> Option<Ref<'_, Row>> {
        Ref::filter_map(self.rows(key).borrow(), |rows| rows.peek(&key.hash)).ok()
    }

    /// Merges `row` into the cached one. If none is cached, adds it provided that `is_whole`
    /// says it leaves out nothing that the tables hold.
    pub(crate) fn merge_row(&self, key: HashedKey<'_>, row: &Row, is_whole: impl FnOnce() -> bool) {
        let mut rows = self.rows(key).borrow_mut();
        let merged = match rows.peek(&key.hash).filter(|held| held.view().key() == key.key) {
            Some(held) => held.clone().merge(row.clone()),
            None if is_whole() => row.clone(),
            None => return,
        };
        self.count_added(ByMemory.weight(&key.hash, &merged));
        rows.insert(key.hash, merged);
    }

    pub(crate) fn remove_row(&self, key: HashedKey<'_>) {
        self.rows(key).borrow_mut().remove(&key.hash);
    }

    /// Drops every row, one part for each step of the iterator.
    pub(crate) fn forget_rows(&self) -> impl Iterator<Item = ()> {
        self.parts.iter().map(|part| part.rows.borrow_mut().clear())
    }

    fn part_for(&self, key: PageKey) -> &Part {
        &self.parts[part_of(self.hasher.hash_one(key), self.parts.len())]
    }

    pub(crate) fn page(&self, key: PageKey) -> Option<Rc<Page>> {
        self.part_for(key).pages.borrow().get(&key).cloned()
    }

    pub(crate) fn insert_page(&self, key: PageKey, page: Rc<Page>) {
        let part = self.part_for(key);
        self.count_added(ByMemory.weight(&key, &page));
        part.pages.borrow_mut().insert(key, page);
        self.rebalance(part);
    }

    /// Drops the pages of the sorted `tables`, one part for each step of the iterator.
    pub(crate) fn forget(&self, tables: &[u64]) -> impl Iterator<Item = ()> {
        self.parts.iter().map(|part| {
            part.pages.borrow_mut().retain(|key, _| tables.binary_search(&key.0).is_err());
            self.rebalance(part);
        })
    }

    /// Copies what the cache alone holds to new memory, one entry for each step of the iterator.
    pub(crate) fn reallocate(&self) -> impl Iterator<Item = ()> {
        let rows = self.parts.iter().flat_map(|part| each_value(&part.rows, Row::reallocate));
        rows.chain(self.parts.iter().flat_map(|part| each_value(&part.pages, Page::reallocate)))
    }

    fn count_added(&self, weight: u64) {
        self.added_bytes.update(|bytes| bytes + weight as usize);
    }

    fn rebalance(&self, part: &Part) {
        // In steps, since resizing is not free.
        let step = (self.part_bytes / 32).max(1);
        let left =
            self.part_bytes.saturating_sub(part.pages.borrow().weight().next_multiple_of(step));
        let mut rows = part.rows.borrow_mut();
        if rows.capacity() != left {
            rows.set_capacity(left);
        }
    }
}
