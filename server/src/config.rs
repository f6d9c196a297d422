//! What a node is told when it starts.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::Secret;

pub const MEMORY_PER_SHARD_BYTES_MIN: usize = 48 << 20;

/// A shard's receive buffers, pooled buffers, stack and the like.
const SHARD_OVERHEAD_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct Config {
    /// Must exist, and be used by nothing else.
    pub dir: PathBuf,
    pub listen: Listen,
    /// Ignored unless the directory is new.
    pub join: Option<Join>,
    pub shards: u16,
    pub max_clock_skew: Duration,
    pub engine: ringkv_engine::Options,
    /// A shard's bound on each of: admitted requests, large frames on their way in, and unsent bytes.
    pub queue_bytes_max: usize,
}

/// What is left out is taken from the last run, or else derived from the client address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Listen {
    pub client: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub http: Option<SocketAddr>,
    pub advertise: Option<SocketAddr>,
    pub peer_advertise: Option<SocketAddr>,
    pub insecure_plaintext: bool,
}

#[derive(Clone, Debug)]
pub struct Join {
    /// The client address of any member.
    pub address: SocketAddr,
    pub secret: Secret,
}

impl Config {
    /// Divides `memory_bytes`, at least [`MEMORY_PER_SHARD_BYTES_MIN`] a shard, among its uses.
    pub fn new(dir: PathBuf, shards: u16, memory_bytes: usize) -> Self {
        let shard_bytes = memory_bytes / usize::from(shards);
        assert!(shard_bytes >= MEMORY_PER_SHARD_BYTES_MIN);
        let queue_bytes_max = shard_bytes / 20;
        let engine_bytes = shard_bytes - SHARD_OVERHEAD_BYTES - 3 * queue_bytes_max;
        Self {
            dir,
            listen: Listen::default(),
            join: None,
            shards,
            max_clock_skew: Duration::from_secs(5),
            engine: ringkv_engine::Options::with_memory(engine_bytes),
            queue_bytes_max,
        }
    }
}
