//! Turning one client request into calls on a row's replicas. Native and HTTP requests meet here.
//!
//! `read`, `scan`, `lookup`, `write` and `update` hold the protocols, over two ways to call replicas: `gather` asks as few as it
//! can, and `store` tells them all.

mod gather;
mod lookup;
mod read;
mod round;
mod scan;
mod store;
mod sweep;
mod update;
mod write;

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, Permit};
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::{Conflicts, Epoch, KeyRef, Level, NodeId, Replicas, Slice, TableId};

pub(super) use self::gather::Pace;
pub(super) use self::scan::query_bytes;
use super::Shard;
use super::peers::Routes;
use crate::error::{invalid, overloaded, unavailable};
use crate::view::MemberIndex;

/// How many rows one request reads or writes on other replicas at a time.
const ROWS_AT_ONCE: usize = 32;
/// What a request costs beside its key or row: its task, timers and calls.
const REQUEST_BYTES: usize = 1024;

/// Which of a row's replicas a request is about.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    /// `None` is the table's own level.
    Level(Option<Level>),
    Replica(NodeId),
}

/// Where a request goes, fixed by one epoch.
pub(super) struct Plan<E: Env> {
    routes: Rc<Routes<E>>,
    source: Source,
    conflicts: Conflicts,
    slice: Slice,
    replicas: Replicas,
    /// How many of them must answer.
    needed: usize,
    /// Whether stand-ins count toward a write.
    is_sloppy: bool,
    /// The replica that is this very shard, if one is.
    local: Option<MemberIndex>,
}

impl<E: Env> Plan<E> {
    fn epoch(&self) -> Epoch {
        self.routes.view.cluster.epoch
    }

    fn quorum(&self) -> usize {
        Level::Quorum.needed(self.replicas.len())
    }
}

impl<E: Env> Shard<E> {
    #[inline]
    pub(super) fn plan(&self, key: KeyRef<'_>, source: Source) -> Result<Plan<E>, Failure> {
        key.verify_token()?;
        if key.table().is_index() {
            return Err(invalid("an index is read by lookups, and written with its rows"));
        }
        self.plan_for(key.table(), key.token().slice(), source)
    }

    /// For a key that needs no vetting.
    #[inline]
    fn plan_of(&self, key: KeyRef<'_>, source: Source) -> Result<Plan<E>, Failure> {
        self.plan_for(key.table(), key.token().slice(), source)
    }

    #[inline]
    fn plan_for(&self, table: TableId, slice: Slice, source: Source) -> Result<Plan<E>, Failure> {
        self.note_request();
        let routes = self.routes();
        let cluster = &routes.view.cluster;
        let table = cluster.table(table).ok_or_else(|| {
            Failure::new(
                FailureKind::UnknownTable,
                "the table was dropped; see `ringkv table list`",
            )
        })?;
        let conflicts = table.spec.conflicts;
        let mut replicas = routes.view.ring.replicas(slice, table.spec.replicas);

        let level = match source {
            Source::Level(level) => level.unwrap_or(table.spec.consistency),
            Source::Replica(node) => {
                replicas.retain(|member| cluster.members[usize::from(*member)].id == node);
                Level::One
            }
        };
        let (needed, is_sloppy) = (level.needed(replicas.len()), level == Level::SloppyQuorum);
        if !(1..=replicas.len()).contains(&needed) {
            return Err(match source {
                Source::Replica(node) => invalid(format!(
                    "node {node} holds no replica of this key; `ringkv locate` lists those that do"
                )),
                _ if !(1..=table.spec.replicas.into()).contains(&needed) => invalid(format!(
                    "{needed} replicas were asked for, and the table keeps {}",
                    table.spec.replicas
                )),
                _ => unavailable(format!(
                    "{needed} replicas were asked for, and the cluster has only {} nodes",
                    replicas.len()
                )),
            });
        }

        let is_here = |me: &u16| replicas.contains(me) && slice.shard(self.shards) == self.index;
        Ok(Plan {
            local: routes.me.filter(is_here),
            routes,
            source,
            conflicts,
            slice,
            replicas,
            needed,
            is_sloppy,
        })
    }

    /// Finds room for a request that has to wait, and gives its deadline.
    #[inline]
    pub(super) fn admit(
        &self,
        bytes: usize,
        timeout: Duration,
    ) -> Result<(Permit, Duration), Failure> {
        Ok((self.reserve(REQUEST_BYTES + bytes)?, self.env.now() + timeout))
    }

    #[inline]
    fn reserve(&self, bytes: usize) -> Result<Permit, Failure> {
        self.limits.requests.try_take(bytes).ok_or_else(|| overloaded("requests are in progress"))
    }
}
