//! The one place where a tombstone, or an expired row, is dropped.
//!
//! The caller's floor says that no older version can arrive any more. What is checked here is that
//! none is left on this shard.

use std::cell::{Cell, RefCell};

use ringkv_wire::{KeyRef, Timestamp};

use crate::shard::Shard;
use crate::table::Entry;
use crate::version::Run;
use crate::{Error, Host};

type Floor = Box<dyn Fn(KeyRef<'_>) -> Timestamp>;

#[derive(Default)]
pub(crate) struct Purging {
    pub floor: RefCell<Option<Floor>>,
    /// Set while the collector holds copies of rows that no table shows yet.
    pub is_held_off: Cell<bool>,
    pub purged_rows: Cell<u64>,
}

impl<E: Host> Shard<E> {
    #[inline]
    pub(super) fn is_below_floor(&self, entry: &Entry<'_>) -> bool {
        let floor = self.purging.floor.borrow();
        entry
            .dead_since()
            .zip(floor.as_ref())
            .is_some_and(|(since, floor)| since < floor(entry.key()))
    }

    /// Says whether a compaction may leave out the only version that its inputs have of `key`.
    pub(super) async fn purge(
        &self,
        key: KeyRef<'_>,
        is_input: impl Fn(&Run) -> bool,
    ) -> Result<bool, Error> {
        let hashed = self.cache.hashed(key);
        if self.purging.is_held_off.get() || self.in_memtables(hashed).is_some() {
            return Ok(false);
        }
        let version = self.version();
        let others = version.runs.iter().filter(|run| !is_input(run));
        for table in others.filter_map(|run| run.table_for(key)) {
            if self.find_in(table, key).await?.is_some() {
                return Ok(false);
            }
        }
        if self.version.borrow().damage_hiding(key, Timestamp::default()).is_some() {
            return Ok(false);
        }
        self.cache.remove_row(hashed);
        self.purging.purged_rows.set(self.purging.purged_rows.get() + 1);
        Ok(true)
    }
}
