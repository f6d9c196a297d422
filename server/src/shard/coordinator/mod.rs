//! Turning one client request into calls on a row's replicas. Native and HTTP requests meet here.
//!
//! `read`, `scan`, `lookup`, `write` and `update` hold the protocols, over two ways to call
//! replicas: `gather` asks as few as it can, and `store` tells them all. `plan` says which they are,
//! `quorum` which are enough, `pace` when one is late, and `round` makes the calls. `restore` takes
//! rows from a backup, and `sweep` mends indexes. Only it, `get_at_once` and `write_at_once` read this
//! shard's engine directly.

mod gather;
mod lookup;
mod pace;
mod plan;
mod quorum;
mod read;
mod restore;
mod round;
mod scan;
mod store;
mod sweep;
mod update;
mod write;

use std::time::Duration;

use ringkv_env::{Env, Permit};
use ringkv_wire::message::Failure;

pub(super) use self::pace::Pace;
pub(super) use self::plan::{Plan, Source};
pub(super) use self::scan::query_bytes;
use super::Shard;
use crate::error::overloaded;

/// How many rows one request reads or writes on other replicas at a time.
const ROWS_AT_ONCE: usize = 32;
/// What a request costs beside its key or row: its task, timers and calls.
const REQUEST_BYTES: usize = 1024;

impl<E: Env> Shard<E> {
    /// Finds room for a request that has to wait, and gives its deadline.
    #[inline]
    pub(super) fn admit(
        &self,
        bytes: usize,
        timeout: Duration,
    ) -> Result<(Permit, Duration), Failure> {
        Ok((self.reserve(REQUEST_BYTES + bytes)?, self.env.recent() + timeout))
    }

    #[inline]
    fn reserve(&self, bytes: usize) -> Result<Permit, Failure> {
        self.limits.requests.try_take(bytes).ok_or_else(|| {
            self.meter.overloads.update(|count| count + 1);
            overloaded("requests are in progress")
        })
    }
}
