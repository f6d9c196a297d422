//! This shard as one replica: the same code answers a local coordinator and a remote one.

use std::rc::Rc;

use ringkv_engine::Commit;
use ringkv_env::{Env, Permit};
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{ReplicaOperation, ReplicaRequest};
use ringkv_wire::{Epoch, KeyRef, Row, RowRef};

use super::Shard;
use super::outcome::Outcome;
use crate::error::{declined, overloaded, unavailable, unknown};
use crate::mail::EngineResult;

/// How far a request got without waiting.
pub(super) enum Started {
    Answered(Outcome),
    /// Await it, and pass the result to [`committed`].
    Committing(Commit),
    /// Pass it to [`Shard::read_disk`].
    NeedsDisk(DiskRead),
}

pub(super) struct DiskRead {
    operation: ReplicaOperation,
    key: Box<[u8]>,
    _permit: Permit,
}

pub(super) fn committed(result: EngineResult) -> Outcome {
    result.map_or_else(|error| unknown(error.to_string()).into(), |()| Outcome::Stored)
}

fn answer_with(operation: ReplicaOperation, held: Option<Row>) -> Outcome {
    match (operation, held) {
        (_, None) => Outcome::Nothing,
        (ReplicaOperation::Read, Some(row)) => Outcome::Row(row),
        (ReplicaOperation::Check(proposed), Some(row)) if row.view().timestamp() < proposed => {
            Outcome::Nothing
        }
        (_, Some(row)) => Outcome::Digest(row.view().digest()),
    }
}

impl<E: Env> Shard<E> {
    #[inline]
    pub(super) fn start_replica(&self, request: ReplicaRequest, body: &[u8]) -> Started {
        self.try_start(request, body).unwrap_or_else(|failure| Started::Answered(failure.into()))
    }

    #[inline]
    fn try_start(&self, request: ReplicaRequest, body: &[u8]) -> Result<Started, Failure> {
        let ReplicaRequest { epoch, operation } = request;
        let key = KeyRef::parse_prefix(body)?;
        self.may_serve(epoch, key)?;
        match operation {
            ReplicaOperation::Write => {
                let commit = self.engine.write(&[RowRef::parse(body)?]);
                return commit.map(Started::Committing).map_err(|error| declined(&error));
            }
            ReplicaOperation::Check(proposed) if self.engine.is_below(key, proposed) => {
                return Ok(Started::Answered(Outcome::Nothing));
            }
            _ => {}
        }
        if let Some(held) = self.engine.get_cached(key) {
            return Ok(Started::Answered(answer_with(operation, held)));
        }
        let permit = self.limits.disk_reads.try_take(1);
        let permit = permit.ok_or_else(|| overloaded("reads are waiting for the disk"))?;
        Ok(Started::NeedsDisk(DiskRead { operation, key: key.bytes().into(), _permit: permit }))
    }

    pub(super) async fn read_disk(self: Rc<Self>, read: DiskRead) -> Outcome {
        let key = KeyRef::parse_prefix(&read.key).expect("it was parsed before");
        match self.engine.get(key).await {
            Ok(held) => answer_with(read.operation, held),
            Err(error) => declined(&error).into(),
        }
    }

    /// Whether this shard can speak for `key` to a coordinator that routed by `epoch`.
    #[inline]
    pub(super) fn may_serve(&self, epoch: Epoch, key: KeyRef<'_>) -> Result<(), Failure> {
        let routes = self.routes.borrow();
        let view = &routes.view;
        if epoch != view.cluster.epoch {
            self.notice_other_epoch();
            if epoch < view.cluster.placement_epoch || view.is_dropped(key.table()) {
                return Err(unavailable("the cluster has just changed; try again"));
            }
        }
        // A join goes ahead only once every shard has been seen empty in the joiner's epoch. From
        // then on a shard must stay empty, and it may already have lost slices without knowing.
        if view.has_joiner && self.engine.is_empty() {
            return Err(unavailable("a node is joining; try again"));
        }
        if key.token().slice().shard(self.shards) != self.index {
            return Err(unavailable("the request reached the wrong shard; try again"));
        }
        Ok(())
    }
}
