//! This shard as one replica: the same code answers a local coordinator and a remote one.

use std::rc::Rc;

use ringkv_engine::Commit;
use ringkv_env::{Class, Env, Permit};
use ringkv_wire::message::Failure;
use ringkv_wire::peer::ReplicaOperation::{
    self, Apply, Check, CheckBatch, Digest, Floor, Hold, Index, Mend, Read, Scan, Stream, Write,
};
use ringkv_wire::peer::{self, Page, ReplicaRequest};
use ringkv_wire::{Epoch, KeyRef, Kind, Row, RowRef, Span, TableId, Timestamp, frame};

use super::Shard;
use super::hints::Holding;
use super::outcome::Outcome;
use crate::error::{changed, declined, invalid, misrouted, overloaded, unavailable, unknown};
use crate::mail::EngineResult;

/// What other work counts for among the reads that wait for the disk.
const SCAN_READS: usize = 8;
const BYTES_PER_READ: usize = 4096;

/// How far a request got without waiting.
pub(super) enum Started {
    Answered(Outcome),
    /// Await it, and pass the result to [`committed`].
    Committing(Commit),
    /// Pass it to [`Shard::finish_replica`].
    NeedsDisk(DiskWork),
}

pub(super) enum DiskWork {
    /// With the request's whole body.
    Request {
        request: ReplicaRequest,
        body: Box<[u8]>,
        _permit: Permit,
    },
    Hold(Holding),
}

impl DiskWork {
    pub(super) fn class(&self) -> Class {
        match self {
            Self::Request { request, .. } if request.operation == Stream => Class::Background,
            _ => Class::Foreground,
        }
    }
}

pub(super) fn committed(result: &EngineResult) -> Outcome {
    result.as_ref().map_or_else(|error| unknown(error.to_string()).into(), |()| Outcome::Stored)
}

fn answer_with(operation: ReplicaOperation, held: Option<&Row>) -> Outcome {
    match (operation, held) {
        (_, None) => Outcome::Nothing,
        (Read, Some(row)) => Outcome::Row(row.clone()),
        (Check(proposed), Some(row)) if row.view().timestamp() < proposed => Outcome::Nothing,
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
        let ReplicaRequest { epoch, placement_epoch, operation, .. } = request;
        let key = KeyRef::parse_prefix(body)?;
        if epoch != self.epoch() {
            self.notice_other_epoch();
            if self.routes.borrow().view.is_dropped(key.table()) {
                return Err(changed());
            }
        }
        self.may_serve(placement_epoch, key)?;
        let at_once = match operation {
            Write | Mend | Hold | Index => {
                return self.start_write(operation, RowRef::parse(body)?);
            }
            Check(proposed) if self.engine.is_below(key, proposed) => Some(Outcome::Nothing),
            Read | Digest | Check(_) => {
                self.engine.get_cached(key, |held| answer_with(operation, held))
            }
            Floor => {
                let timestamp = self.purge_floor(key.table());
                Some(Outcome::Digest(ringkv_wire::Digest { timestamp, hash: 0 }))
            }
            CheckBatch | Scan | Stream | Apply => None,
        };
        if let Some(outcome) = at_once {
            return Ok(Started::Answered(outcome));
        }
        // Beside its own size, a scan holds a page.
        let weight = if matches!(operation, Scan | Stream) { SCAN_READS } else { 1 }
            + body.len() / BYTES_PER_READ;
        let permit = self.limits.disk_reads.try_take(weight);
        let _permit = permit.ok_or_else(|| overloaded("reads are waiting for the disk"))?;
        Ok(Started::NeedsDisk(DiskWork::Request { request, body: body.into(), _permit }))
    }

    #[inline]
    pub(super) fn start_write(
        &self,
        operation: ReplicaOperation,
        row: RowRef<'_>,
    ) -> Result<Started, Failure> {
        if matches!(operation, Write | Hold) {
            self.require_open(row)?;
        } else if operation == Mend && row.timestamp() < self.purge_floor(row.key().table()) {
            // This replica has had it, and may have purged the delete that came after.
            return Ok(Started::Answered(Outcome::Stored));
        }
        if operation == Hold {
            return Ok(Started::NeedsDisk(DiskWork::Hold(self.stand_in(row)?)));
        }
        let commit = match row.kind() {
            Kind::Batch => {
                self.engine.write(&Vec::from_iter(row.unbatched().iter().map(Row::view)))
            }
            _ => self.engine.write(&[row]),
        };
        commit.map(Started::Committing).map_err(|error| declined(&error))
    }

    fn purge_floor(&self, table: TableId) -> Timestamp {
        self.floors.get().purge_floor(&self.routes.borrow().view.cluster, table)
    }

    /// The lowest timestamp that a new write to `table` may have.
    pub(super) fn open_from(&self, table: TableId) -> Timestamp {
        let grace = self.routes.borrow().view.cluster.table(table).map(|table| table.spec.grace);
        self.floors.get().closed.earlier_by(grace.unwrap_or_default())
    }

    #[inline]
    pub(super) fn require_open(&self, row: RowRef<'_>) -> Result<(), Failure> {
        let (timestamp, table) = (row.timestamp(), row.key().table());
        if timestamp >= self.floors.get().closed || timestamp >= self.open_from(table) {
            return Ok(());
        }
        Err(invalid(format!(
            "timestamp {timestamp} is older than the table's grace, so a later delete may have been forgotten; use {} or above, in microseconds since 1970",
            self.open_from(table)
        )))
    }

    #[cold]
    fn stand_in(&self, row: RowRef<'_>) -> Result<Holding, Failure> {
        let view = &self.routes().view;
        let (owners, gainers) = view.holders(row.key()).ok_or_else(changed)?;
        self.hints.hold(owners.iter().chain(&gainers).map(|&it| view.member(it).id), &row.to_row())
    }

    pub(super) async fn finish_replica(self: Rc<Self>, work: DiskWork) -> Outcome {
        let (ReplicaRequest { operation, placement_epoch, .. }, body, _permit) = match work {
            DiskWork::Request { request, body, _permit } => (request, body, _permit),
            DiskWork::Hold(holding) => return holding.outcome().await,
        };
        let key = KeyRef::parse_prefix(&body).expect("it was parsed before");
        let rest = &body[key.bytes().len()..];
        let outcome = match operation {
            Scan => Box::pin(self.scan_here(rest)).await,
            Stream => Box::pin(self.stream_here(rest)).await,
            Apply => {
                return Box::pin(self.apply_here(placement_epoch, rest))
                    .await
                    .unwrap_or_else(Outcome::from);
            }
            CheckBatch => Box::pin(self.check_batch_here(&body)).await,
            _ => self.read_here(key).await.map(|held| answer_with(operation, held.as_ref())),
        };
        // The slice may have been released while it was read.
        self.may_serve(placement_epoch, key).and(outcome).unwrap_or_else(Outcome::from)
    }

    pub(super) async fn read_here(&self, key: KeyRef<'_>) -> Result<Option<Row>, Failure> {
        self.engine.get(key).await.map_err(|error| declined(&error))
    }

    async fn check_batch_here(&self, batch: &[u8]) -> Result<Outcome, Failure> {
        let mut highest = None::<Row>;
        for row in RowRef::parse(batch)?.unbatched() {
            let (key, timestamp) = (row.view().key(), row.view().timestamp());
            if !self.engine.is_below(key, timestamp) {
                let rival = self
                    .read_here(key)
                    .await?
                    .filter(|held| held.view().timestamp() >= timestamp && *held != row);
                highest = highest.into_iter().chain(rival).max_by_key(|row| row.view().timestamp());
            }
            self.env.pace().await;
        }
        Ok(answer_with(Digest, highest.as_ref()))
    }

    /// A span that goes on into the next shard is read only up to there.
    async fn scan_here(&self, packed: &[u8]) -> Result<Outcome, Failure> {
        let (mut scan, _) = frame::unpack::<peer::Scan>(packed)?;
        let own = Span::from(self.tokens());
        let edge = Some(own.until.clone()).filter(|edge| *edge < scan.span.until);
        scan.span =
            scan.span.overlap(&own).ok_or_else(|| invalid("the span is not this shard's"))?;
        let page = self.engine.read_page(&scan).await.map_err(|error| declined(&error))?;
        Ok(Outcome::Page(Page { reached: page.reached.or(edge), ..page }.into()))
    }

    /// Whether this shard can speak for `key` to a coordinator that routed by that placement.
    #[inline]
    pub(super) fn may_serve(&self, placement_epoch: Epoch, key: KeyRef<'_>) -> Result<(), Failure> {
        let routes = self.routes.borrow();
        let view = &routes.view;
        if placement_epoch != view.cluster.placement_epoch {
            return Err(misrouted());
        }
        // Half of a slice may hold a row without its delete, so one that returns must be gone first.
        if view.releasing.is_some()
            && view
                .holders(key)
                .is_some_and(|(owners, _)| routes.me.is_none_or(|me| !owners.contains(&me)))
        {
            return Err(unavailable("a replica is still deleting slices that it gave up earlier"));
        }
        if key.token().slice().shard(self.shards) != self.index {
            return Err(unavailable("the request reached the wrong shard; try again"));
        }
        Ok(())
    }
}
