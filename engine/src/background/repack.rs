//! Moves what is cached closer together when the node is short of memory.
//!
//! An allocator keeps blocks of one size together. When rows of a new size displace all but the few
//! old ones that are read often, those few hold on to all of their neighbours' memory. Copies fill
//! the gaps in some of it, and the rest comes free.

use std::sync::atomic::Ordering::Relaxed;

use crate::shard::Shard;
use crate::{Error, Host};

/// So much of the cache is added or overwritten between two passes, which bounds their cost.
const TURNOVER_DIVISOR: usize = 8;

impl<E: Host> Shard<E> {
    fn is_repacking_due(&self) -> bool {
        self.cache.added_bytes.get() > self.options.cache_bytes / TURNOVER_DIVISOR
            && self.options.is_memory_short.load(Relaxed)
    }

    /// For reads that add to the cache, since nothing else may wake the task.
    pub(crate) fn consider_repacking(&self) {
        if self.is_repacking_due() {
            self.changed.notify();
        }
    }

    pub(super) async fn keep_repacking(&self) -> Result<(), Error> {
        loop {
            self.wait_until(|| self.is_repacking_due()).await?;
            self.cache.added_bytes.set(0);
            for () in self.cache.reallocate() {
                self.pace().await?;
            }
        }
    }
}
