//! A shard's place on its node.

use std::path::PathBuf;

use ringkv_wire::{Slice, Tokens};

/// Where one shard lives and which slices it holds.
#[derive(Clone, Debug)]
pub struct ShardHome {
    pub(crate) dir: PathBuf,
    pub(crate) shard: u16,
    pub(crate) shards: u16,
    /// Whether it was just split from shards that had not been closed.
    pub(crate) follows_crash: bool,
}

impl ShardHome {
    pub(crate) fn tokens(&self) -> Tokens {
        Slice::of_shard(self.shard, self.shards).into()
    }
}
