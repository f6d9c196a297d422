//! A put, a delete or a batch in an `lww` table:
//!
//! 1. Vet the timestamp against this node's clock.
//! 2. Check that no quorum holds another version at or above it. Otherwise a client with a slow
//!    clock would be told "done" for a write that loses to one finished before it began.
//! 3. Store its index entries, so that no row is ever there without them.
//! 4. Send the row to every replica, and answer when enough have synced it.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_engine::Commit;
use ringkv_env::{Env, PlantedBug};
use ringkv_wire::message::{Answer, Failure, FailureKind, Stamping};
use ringkv_wire::peer::ReplicaOperation;
use ringkv_wire::{Conflicts, Kind, Row, RowRef, Timestamp};

use super::gather::Questions;
use super::store::Delivery;
use super::{Plan, ROWS_AT_ONCE};
use crate::error::invalid;
use crate::index::entries_of;
use crate::shard::Shard;
use crate::shard::outcome::Outcome;
use crate::shard::replica::Started;

/// At the very top no stamp could be raised above a row, and a put that lost would be called done.
const RAISED_MAX: Timestamp = Timestamp(u64::MAX / 2);

impl<E: Env> Shard<E> {
    /// Where this shard is the only replica, a plain write that passes every step with no wait
    /// needs no task. Gives `None`, with nothing stored, for any other.
    #[inline]
    pub(in crate::shard) fn write_at_once(
        &self,
        plan: &Plan<E>,
        row: RowRef<'_>,
        stamping: Stamping,
    ) -> Option<Commit> {
        let is_plain = plan.local.is_some()
            && plan.replicas.len() == 1
            && plan.conflicts == Conflicts::Lww
            && !plan.is_sloppy
            && stamping == Stamping::Fresh
            && matches!(row.kind(), Kind::Value | Kind::Tombstone)
            && !row.has_terms();
        let passes = is_plain
            && matches!(self.clock_objection(plan, row.timestamp(), stamping), Ok(None))
            && self.may_serve(plan.cluster().placement_epoch, row.key()).is_ok()
            && self.engine.is_below(row.key(), row.timestamp());
        match passes.then(|| self.start_write(ReplicaOperation::Write, row)) {
            Some(Ok(Started::Committing(commit))) => Some(commit),
            _ => None,
        }
    }

    pub(in crate::shard) async fn write(
        self: &Rc<Self>,
        plan: &Plan<E>,
        owned: &Row,
        stamping: Stamping,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        self.across_moves(plan, deadline, async |plan| {
            self.check_and_store(plan, owned, stamping, deadline).await
        })
        .await
    }

    #[inline]
    async fn check_and_store(
        self: &Rc<Self>,
        plan: &Plan<E>,
        owned: &Row,
        stamping: Stamping,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let row = owned.view();
        if stamping == Stamping::Restored {
            return Box::pin(self.restore(owned, deadline)).await;
        }
        if plan.conflicts != Conflicts::Lww || row.kind().is_state() {
            let conflicts = plan.conflicts;
            return Err(invalid(format!(
                "a {conflicts} table takes neither timestamps nor batches"
            )));
        }
        if row.kind() == Kind::Batch && stamping == Stamping::Caller {
            return Err(invalid("a batch takes no timestamp, since some of its rows might lose"));
        }
        if let Some(node_time) = self.clock_objection(plan, row.timestamp(), stamping)? {
            return Ok(Answer::ClockSkew { node_time });
        }

        let checked = match stamping {
            _ if plan.is_sloppy => false,
            Stamping::Fresh | Stamping::Repeated => {
                plan.needed.is_majority() && !self.env.has_bug(PlantedBug::SkipCheck)
            }
            Stamping::Raised | Stamping::Restored => false,
            // Not to restamp it, but to tell the caller if it loses.
            Stamping::Caller => true,
        };
        let rival = if checked { self.check(plan, row, deadline).await? } else { None };
        let age = self.require_open(row);
        if stamping == Stamping::Caller {
            // Boxed because it is rare, and would triple the size of every write's task.
            if rival.is_some() && Box::pin(self.is_superseded(plan, row, deadline)).await? {
                return Ok(Answer::Superseded);
            }
            age?;
        } else if let Some(highest) =
            rival.max(age.err().map(|_| self.open_from(row.key().table())))
        {
            // A stamp that is too old may be below a delete that has been purged.
            return Ok(Answer::Stale { highest });
        }
        if !row.has_terms() && row.kind() != Kind::Batch {
            return self.store(plan, owned, Delivery::New, deadline).await;
        }
        Box::pin(self.store_with_entries(plan, owned, deadline)).await
    }

    async fn store_with_entries(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: &Row,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        if self.env.has_bug(PlantedBug::RowBeforeEntries) {
            self.store(plan, row, Delivery::New, deadline).await?;
        }
        let store = async |entry: Row| {
            let stored = async {
                self.store(
                    &self.plan_of(entry.view().key(), plan.source)?,
                    &entry,
                    Delivery::New,
                    deadline,
                )
                .await
            };
            // An entry without its row is never seen, so the write is simply refused.
            stored.await.map_err(|Failure { kind, message }| {
                let kind =
                    if kind == FailureKind::Unknown { FailureKind::Unavailable } else { kind };
                Failure::new(kind, format!("an index entry could not be stored: {message}"))
            })
        };
        let (rows, mut is_sloppy) = (row.view().unbatched(), false);
        let mut entries = rows.iter().flat_map(|row| entries_of(row.view())).peekable();
        while entries.peek().is_some() {
            for answer in join_all(entries.by_ref().take(8 * ROWS_AT_ONCE).map(store)).await {
                is_sloppy |= answer? == Answer::Sloppy;
            }
        }
        let answer = self.store(plan, row, Delivery::New, deadline).await?;
        Ok(if is_sloppy { Answer::Sloppy } else { answer })
    }

    /// This node's time, if the library must correct its clock by it.
    pub(super) fn clock_objection(
        &self,
        plan: &Plan<E>,
        timestamp: Timestamp,
        stamping: Stamping,
    ) -> Result<Option<Timestamp>, Failure> {
        if timestamp > RAISED_MAX && stamping == Stamping::Raised {
            return Err(invalid(format!("timestamp {timestamp} is above the limit, {RAISED_MAX}")));
        } else if stamping == Stamping::Raised {
            return Ok(None);
        }
        let (now, tolerance) = (self.trusted_time(plan)?.0, self.clocks.borrow().tolerance);
        let too_far = Duration::from_micros(timestamp.0.abs_diff(now)) > tolerance;
        match stamping {
            _ if !too_far => Ok(None),
            Stamping::Repeated | Stamping::Caller if timestamp.0 < now => Ok(None),
            Stamping::Caller => Err(invalid(format!(
                "timestamp {timestamp} is more than {tolerance:?} ahead of the node's clock, {now}; timestamps are microseconds since 1970"
            ))),
            _ => Ok(Some(Timestamp(now))),
        }
    }

    /// The highest timestamp of another version at or above this row's, if there is one. It hears
    /// from as many replicas as the write needs, so one that cannot succeed is refused unsent.
    pub(super) async fn check(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: RowRef<'_>,
        deadline: Duration,
    ) -> Result<Option<Timestamp>, Failure> {
        let (question, body) = match row.kind() {
            Kind::Batch => (ReplicaOperation::CheckBatch, row.bytes()),
            _ => (ReplicaOperation::Check(row.timestamp()), row.key().bytes()),
        };
        let answers =
            self.gather(plan, body, Questions::same(question), &plan.needed, deadline).await?;
        let rivals = answers.iter().filter_map(|(_, outcome)| match outcome {
            Outcome::Digest(held) if held.timestamp > row.timestamp() || *held != row.digest() => {
                Some(held.timestamp)
            }
            _ => None,
        });
        Ok(rivals.max())
    }

    /// Whether a version that wins over this row is synced on a quorum.
    async fn is_superseded(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: RowRef<'_>,
        deadline: Duration,
    ) -> Result<bool, Failure> {
        match self.read(plan, row.key(), &plan.needed.at_least_a_majority(), deadline).await {
            Ok(held) => Ok(held.is_some_and(|held| held.view().wins_over(row))),
            // A write below a quorum must not need one.
            Err(_) if !plan.needed.is_majority() => Ok(false),
            Err(failure) => Err(failure),
        }
    }
}
