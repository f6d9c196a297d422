//! This shard as one replica: the same code answers a local coordinator and a remote one.

use std::rc::Rc;

use ringkv_engine::Commit;
use ringkv_env::{Env, Permit};
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{ReplicaOperation, ReplicaRequest};
use ringkv_wire::{Epoch, KeyRef, Row, RowRef, TableId, Timestamp};

use super::Shard;
use super::hints::Holding;
use super::outcome::Outcome;
use crate::error::{changed, declined, invalid, overloaded, unavailable, unknown};
use crate::mail::EngineResult;

/// How far a request got without waiting.
pub(super) enum Started {
    Answered(Outcome),
    /// Await it, and pass the result to [`committed`].
    Committing(Commit),
    /// Pass it to [`Shard::finish_replica`].
    NeedsDisk(DiskWork),
}

pub(super) enum DiskWork {
    Read(DiskRead),
    Hold(Holding),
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
            ReplicaOperation::Write | ReplicaOperation::Mend | ReplicaOperation::Hold => {
                return self.start_write(operation, RowRef::parse(body)?);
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
        let read = DiskRead { operation, key: key.bytes().into(), _permit: permit };
        Ok(Started::NeedsDisk(DiskWork::Read(read)))
    }

    #[inline]
    fn start_write(
        &self,
        operation: ReplicaOperation,
        row: RowRef<'_>,
    ) -> Result<Started, Failure> {
        if operation != ReplicaOperation::Mend {
            self.require_open(row)?;
        } else if row.timestamp() < self.floors.borrow().purge_floor(row.key()) {
            // This replica has had it, and may have purged the delete that came after.
            return Ok(Started::Answered(Outcome::Stored));
        }
        if operation == ReplicaOperation::Hold {
            return Ok(Started::NeedsDisk(DiskWork::Hold(self.stand_in(row)?)));
        }
        self.engine.write(&[row]).map(Started::Committing).map_err(|error| declined(&error))
    }

    /// The lowest timestamp that a new write to `table` may have.
    pub(super) fn open_from(&self, table: TableId) -> Timestamp {
        let grace = self.routes.borrow().view.cluster.table(table).map(|table| table.spec.grace);
        self.floors.borrow().closed.earlier_by(grace.unwrap_or_default())
    }

    #[inline]
    pub(super) fn require_open(&self, row: RowRef<'_>) -> Result<(), Failure> {
        let (timestamp, table) = (row.timestamp(), row.key().table());
        if timestamp >= self.floors.borrow().closed || timestamp >= self.open_from(table) {
            return Ok(());
        }
        Err(invalid(format!(
            "timestamp {timestamp} is older than the table's grace, so a later delete may have been forgotten; use {} or above, in microseconds since 1970",
            self.open_from(table)
        )))
    }

    #[cold]
    fn stand_in(&self, row: RowRef<'_>) -> Result<Holding, Failure> {
        let (view, key) = (&self.routes().view, row.key());
        let table = view.cluster.table(key.table()).ok_or_else(changed)?;
        let replicas = view.ring.replicas(key.token().slice(), table.spec.replicas);
        self.hints.hold(replicas.iter().map(|&replica| view.member(replica).id), &row.to_row())
    }

    pub(super) async fn finish_replica(self: Rc<Self>, work: DiskWork) -> Outcome {
        let read = match work {
            DiskWork::Read(read) => read,
            DiskWork::Hold(holding) => return holding.outcome().await,
        };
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
                return Err(changed());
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
