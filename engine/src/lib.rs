//! One shard's storage: an LSM tree whose large rows stay where the commit log wrote them.
//!
//! A write goes `log` -> `memtable` -> `table`, and `read` merges all of them. Merging is
//! commutative and idempotent, so sources have no order and a row may be in several at once.
//! `version` says which files are live, `manifest` makes that durable, and `background` holds the
//! tasks that change it. The engine knows nothing of networks or clusters.

mod background;
mod cache;
mod codec;
mod damage;
mod engine;
mod error;
mod files;
#[cfg(test)]
mod fuzz;
mod heal;
mod home;
mod layout;
mod log;
mod manifest;
mod memtable;
mod merge;
mod options;
mod paging;
mod read;
mod scan;
mod shard;
mod table;
mod values;
mod version;
mod warm;

pub use engine::{Engine, Stats};
pub use error::Error;
pub use heal::Losses;
pub use home::ShardHome;
pub use layout::{erase_shards, prepare_shards};
pub use log::Commit;
pub use options::{Compaction, Options, SyncMode};
pub use scan::Scanned;

/// What the engine needs of its environment.
trait Host: ringkv_env::Core + ringkv_env::Disk {}

impl<E: ringkv_env::Core + ringkv_env::Disk> Host for E {}
