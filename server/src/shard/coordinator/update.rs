//! An update of a sibling, counter or set row:
//!
//! 1. Hear from as many replicas as it needs, and if it removes anything, until that has been read.
//! 2. Have one replica apply it. Once that may have happened, no other is asked.
//! 3. Store the resulting state on the others.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Answer, Failure, FailureKind, Stamping};
use ringkv_wire::peer::{Apply, ReplicaOperation};
use ringkv_wire::state::Update;
use ringkv_wire::{Kind, Level, Row, RowRef, Timestamp, frame};

use super::Plan;
use super::gather::Questions;
use super::quorum::Quorum;
use super::round::{Cause, Round};
use super::store::Delivery;
use crate::error::{invalid, unknown};
use crate::shard::Shard;
use crate::shard::outcome::Outcome;
use crate::view::MemberIndex;

impl<E: Env> Shard<E> {
    pub(in crate::shard) async fn update(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: &Row,
        update: &Update,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let (kind, key) =
            (update.vet(row.view(), plan.conflicts).map_err(invalid)?, row.view().key());
        // Its expiry went by the client's clock.
        if let Some(node_time) =
            self.clock_objection(plan, row.view().timestamp(), Stamping::Fresh)?
        {
            return Ok(Answer::ClockSkew { node_time });
        }
        let row = row.clone().restamped(self.trusted_time(plan)?, row.view().expiry());
        self.across_moves(plan, deadline, async |plan| {
            let read = self.read_for_update(plan, row.view(), update, kind, deadline).await?;
            let read = read.map(|read| read.into_bytes().into()).unwrap_or_default();
            let body = frame::pack(
                key.bytes(),
                &Apply { kind, update: update.clone(), read },
                row.view().bytes(),
            );
            let (owner, state) = self.have_applied(plan, &body, deadline).await?;
            self.store(plan, &state, Delivery::Applied(&owner), deadline).await
        })
        .await
    }

    /// Gives the row only if the update removes something from it.
    async fn read_for_update(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: RowRef<'_>,
        update: &Update,
        kind: Kind,
        deadline: Duration,
    ) -> Result<Option<Row>, Failure> {
        let (key, needed) =
            (row.key(), if plan.is_sloppy { plan.needed.just_one() } else { plan.needed.clone() });
        if !update.removes(row) {
            let are_you_there = Questions::same(ReplicaOperation::Check(Timestamp(u64::MAX)));
            return self
                .gather(plan, key.bytes(), are_you_there, &needed, deadline)
                .await
                .map(|_| None);
        }
        // What no replica at all has seen was removed already, and has been purged.
        let (majority, all) =
            (needed.at_least_a_majority(), Quorum::of(plan.all_seats(), Level::All));
        let mut steps =
            vec![if update.context.is_some() { needed } else { majority.clone() }, majority, all];
        steps.dedup();
        let mut read = None;
        for needed in &steps {
            read = self.read(plan, key, needed, deadline).await?;
            if update.is_covered_by(read.as_ref(), kind, key) {
                break;
            }
        }
        Ok(read)
    }

    /// Gives the owner that did it, and the state that it made.
    async fn have_applied(
        self: &Rc<Self>,
        plan: &Plan<E>,
        body: &[u8],
        deadline: Duration,
    ) -> Result<(MemberIndex, Row), Failure> {
        let (mut owners, mut cause) = (self.best_first(plan, self.env.now()), Cause::default());
        owners.retain(|&member| plan.needed.worth(plan.seat(member) & plan.owners, 0) > 0);
        for owner in owners {
            let mut round = Round::new(self, plan, body);
            round.ask(owner, ReplicaOperation::Apply);
            match round.next(deadline).await {
                Some((_, Outcome::Row(state))) => return Ok((owner, state)),
                Some((_, Outcome::Failed(failure))) => match failure.kind {
                    FailureKind::Unavailable | FailureKind::Misrouted | FailureKind::Overloaded => {
                        cause.note(failure)
                    }
                    _ => return Err(*failure),
                },
                _ => {
                    return Err(unknown(
                        "the replica that was to apply the update did not answer in time",
                    ));
                }
            }
        }
        Err(cause.shortfall((0, 1), "applied the update"))
    }
}
