//! A get:
//!
//! 1. Take the row from one replica and digests from the others that are needed.
//! 2. If a digest may stand for a newer version, ask again for whole rows.
//! 3. If fewer than needed hold the newest version, store it on the rest before answering, so that
//!    no later read can go back to an older one.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::peer::ReplicaOperation::{Digest, Read};
use ringkv_wire::state::State;
use ringkv_wire::status::Health;
use ringkv_wire::{Conflicts, KeyRef, Kind, Replicas, Row, Timestamp};

use super::Plan;
use super::gather::{Answers, Questions};
use super::quorum::Quorum;
use super::store::Delivery;
use crate::error::{invalid, unavailable};
use crate::shard::Shard;
use crate::shard::outcome::Outcome;
use crate::view::MemberIndex;

/// The newest version among some answers, and the replicas that hold exactly it.
struct Verdict {
    newest: Option<Row>,
    holders: Replicas,
}

/// `None` if only whole rows can settle it.
fn judge(answers: &Answers) -> Option<Verdict> {
    let rows = answers.iter().filter_map(|(_, outcome)| match outcome {
        Outcome::Row(row) => Some(row.clone()),
        _ => None,
    });
    let newest = rows.reduce(Row::merge);
    let mut digest = None;
    let mut holders = Replicas::new();
    for (member, outcome) in answers {
        let holds = match (outcome, &newest) {
            (Outcome::Row(row), Some(newest)) => answers.len() == 1 || row == newest,
            (Outcome::Digest(theirs), Some(newest))
                if theirs.timestamp < newest.view().hides_below() =>
            {
                false
            }
            (Outcome::Digest(theirs), newest) => {
                let newest = newest.as_ref()?.view();
                (theirs == digest.get_or_insert_with(|| newest.digest())).then_some(true)?
            }
            (_, newest) => newest.is_none(),
        };
        holders.extend(holds.then_some(*member));
    }
    Some(Verdict { newest, holders })
}

#[inline]
fn timestamp_of(row: Option<&Row>) -> Timestamp {
    row.map(|row| row.view().timestamp()).unwrap_or_default()
}

/// The lowest expiry marks a state of which nothing is left, whatever the time.
#[inline]
fn expires(row: &Row) -> bool {
    row.view().expiry() > Some(Timestamp(1))
}

impl<E: Env> Shard<E> {
    /// Answers a get that needs only this shard's memory, with no task, no clock read and no copy.
    #[inline]
    pub(in crate::shard) fn get_at_once(
        &self,
        plan: &Plan<E>,
        key: KeyRef<'_>,
        at_least: Timestamp,
        answer: impl FnOnce(Option<&Row>),
    ) -> Option<()> {
        let local = plan
            .local
            .filter(|&me| plan.needed.is_met(plan.seat(me)) && plan.conflicts == Conflicts::Lww)?;
        if plan.routes.peer(local).health() != Health::Healthy {
            return None;
        }
        self.may_serve(plan.cluster().placement_epoch, key).ok()?;
        self.engine.get_cached(key, |held| {
            let now = self.time_to_judge(plan, held.is_some_and(expires)).ok()?;
            let live = held.filter(|row| row.view().is_live(now));
            (timestamp_of(held) >= at_least).then(|| answer(live))
        })?
    }

    /// Asks one more replica at a time, until it has a version at or above `at_least`.
    pub(in crate::shard) async fn get(
        self: &Rc<Self>,
        plan: &Plan<E>,
        key: KeyRef<'_>,
        at_least: Timestamp,
        deadline: Duration,
    ) -> Result<Option<Row>, Failure> {
        if at_least > Timestamp(0) && plan.conflicts != Conflicts::Lww {
            return Err(invalid(
                "a minimum timestamp says nothing of concurrent updates, so only lww tables take one",
            ));
        }
        self.across_moves(plan, deadline, async |plan| {
            let mut wider = None;
            loop {
                let needed = wider.as_ref().unwrap_or(&plan.needed);
                let held = self.read(plan, key, needed, deadline).await?;
                let may_be_purged =
                    || needed.is_majority() && at_least < self.open_from(key.table());
                if timestamp_of(held.as_ref()) >= at_least || held.is_none() && may_be_purged() {
                    return self.if_live(plan, held);
                }
                wider = Some(needed.one_more().ok_or_else(|| {
                    unavailable(format!(
                        "no replica has a version at or above timestamp {at_least} yet"
                    ))
                })?);
            }
        })
        .await
    }

    /// A row that never expires is served whatever the state of the clock.
    #[inline]
    fn time_to_judge(&self, plan: &Plan<E>, expires: bool) -> Result<Timestamp, Failure> {
        if expires { self.trusted_time(plan) } else { Ok(Timestamp(1)) }
    }

    /// What a reader may see of it.
    #[inline]
    pub(super) fn if_live(&self, plan: &Plan<E>, row: Option<Row>) -> Result<Option<Row>, Failure> {
        let Some(row) = row else { return Ok(None) };
        let siblings = (row.view().kind() == Kind::Siblings).then(|| State::of(&row)).flatten();
        let siblings = siblings.filter(|state| state.items().any(|item| item.expiry.is_some()));
        let now = self.time_to_judge(plan, siblings.is_some() || expires(&row))?;
        if !row.view().is_live(now) {
            return Ok(None);
        }
        let thinned = siblings.and_then(|mut state| state.drop_expired(now).then_some(state));
        Ok(Some(
            thinned
                .map(|state| state.to_row(row.view().key(), row.view().timestamp()))
                .unwrap_or(row),
        ))
    }

    /// The newest version, which may be a tombstone, once `needed` replicas hold it.
    pub(super) async fn read(
        self: &Rc<Self>,
        plan: &Plan<E>,
        key: KeyRef<'_>,
        needed: &Quorum,
        deadline: Duration,
    ) -> Result<Option<Row>, Failure> {
        let mut verdict = None;
        for questions in [Questions { first: Read, others: Digest }, Questions::same(Read)] {
            verdict = judge(&self.gather(plan, key.bytes(), questions, needed, deadline).await?);
            if verdict.is_some() {
                break;
            }
        }
        let Verdict { newest, holders } =
            verdict.ok_or_else(|| unavailable("a replica withheld its row"))?;

        if let Some(row) = &newest {
            self.spread(plan, row, &holders, needed, deadline).await?;
        }
        Ok(newest)
    }

    /// Makes sure that `needed` replicas have a row that is about to be shown.
    #[inline]
    pub(super) async fn spread(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: &Row,
        holders: &[MemberIndex],
        needed: &Quorum,
        deadline: Duration,
    ) -> Result<(), Failure> {
        if needed.is_met(plan.seats(holders)) || self.env.has_bug(PlantedBug::SkipReadRepair) {
            return Ok(());
        }
        let repair =
            Box::pin(self.store(plan, row, Delivery::Found { holders, needed }, deadline)).await;
        repair.map(drop).map_err(|failure| {
            let kind = if failure.kind == FailureKind::Misrouted {
                failure.kind
            } else {
                FailureKind::Unavailable
            };
            Failure::new(kind, format!("the replicas differ and could not be repaired: {failure}"))
        })
    }
}
