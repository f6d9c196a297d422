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
use ringkv_wire::{Row, Timestamp, frame};

use super::Plan;
use super::gather::Questions;
use super::round::{Round, shortfall};
use super::store::Delivery;
use crate::error::{invalid, unknown};
use crate::shard::Shard;
use crate::shard::outcome::Outcome;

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
        if let Some(node_time) = self.clock_objection(row.view().timestamp(), Stamping::Fresh)? {
            return Ok(Answer::ClockSkew { node_time });
        }
        let row = row.clone().restamped(self.trusted_time()?, row.view().expiry());
        let needed = if plan.is_sloppy { 1 } else { plan.needed };
        let read = if update.removes(row.view()) {
            // What no replica at all has seen was removed already, and has been purged.
            let quorum = needed.max(plan.quorum());
            let mut counts = vec![
                if update.context.is_some() { needed } else { quorum },
                quorum,
                plan.replicas.len(),
            ];
            counts.dedup();
            let mut read = None;
            for count in counts {
                read = self.read(plan, key, count, deadline).await?;
                if update.is_covered_by(read.as_ref(), kind, key) {
                    break;
                }
            }
            read
        } else {
            let are_you_there = Questions::same(ReplicaOperation::Check(Timestamp(u64::MAX)));
            self.gather(plan, key.bytes(), are_you_there, needed, deadline).await.map(|_| None)?
        };

        let read = read.map(|read| read.into_bytes().into()).unwrap_or_default();
        let body = frame::pack(
            key.bytes(),
            &Apply { kind, update: update.clone(), read },
            row.view().bytes(),
        );
        let mut cause = None;
        for owner in self.best_first(plan, self.env.now()) {
            let mut round = Round::new(self, plan, &body);
            round.ask(owner, ReplicaOperation::Apply);
            match round.next(deadline).await {
                Some((_, Outcome::Row(state))) => {
                    return self.store(plan, &state, Delivery::Applied(&owner), deadline).await;
                }
                Some((_, Outcome::Failed(failure))) => match failure.kind {
                    FailureKind::Unavailable | FailureKind::Overloaded => cause = Some(failure),
                    _ => return Err(*failure),
                },
                _ => {
                    return Err(unknown(
                        "the replica that was to apply the update did not answer in time",
                    ));
                }
            }
        }
        Err(shortfall(0, 1, "applied the update", cause))
    }
}
