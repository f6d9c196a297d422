//! Getting a row onto enough replicas now, and onto the others in time.
//!
//! 1. Send it to every replica that is believed to be up, and to each other datacenter only once.
//! 2. If those are too few, or fail, or are late, try the others, direct links and any stand-ins too.
//! 3. Unless it was refused, keep a hint for each replica that lacks it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::message::{Answer, Failure, FailureKind};
use ringkv_wire::peer::ReplicaOperation;
use ringkv_wire::status::Health;
use ringkv_wire::{Ownership, Replicas, Row};

use super::Plan;
use super::quorum::{Quorum, Seats};
use super::round::{Cause, Round};
use crate::shard::Shard;
use crate::shard::outcome::{Handoff, Outcome};
use crate::view::MemberIndex;

/// How long those that were asked may take before more are.
const PATIENCE: Duration = Duration::from_millis(200);
const PATIENCE_PER_BYTE: Duration = Duration::from_nanos(250);
/// How far past a row's replicas the ring is searched for stand-ins.
const STAND_INS_MAX: u8 = 8;

#[derive(Clone, Copy)]
pub(super) enum Delivery<'a> {
    /// A client's write, at the plan's level.
    New,
    /// The state that this replica has made of a client's update.
    Applied(&'a MemberIndex),
    /// An index entry, its tombstone or a restored row, which may be of any age.
    Index,
    /// A version that a read found on too few replicas.
    Found { holders: &'a [MemberIndex], needed: &'a Quorum },
}

impl<E: Env> Plan<E> {
    /// The next nodes on the ring, best last.
    #[cold]
    fn stand_ins(&self) -> Replicas {
        let (view, count) = (&self.routes.view, self.replicas.len() as u8 + STAND_INS_MAX);
        let mut others = view.ring.replicas_in(self.routes.datacenter(), self.slice, count);
        others.retain(|&it| self.seat(it) == 0 && view.member(it).ownership == Ownership::Member);
        others.sort_by_key(|&member| self.routes.peer(member).health());
        others.reverse();
        others
    }
}

/// Which replicas a row has been sent to, and what has come of it.
#[derive(Default)]
struct Tally {
    stored: Seats,
    failed: Seats,
    /// Not asked, since they seem to be down.
    avoided: Seats,
    /// Asked through another replica only, and of those the ones that have since been asked directly.
    relayed: Seats,
    doubled: Seats,
    /// Those whose answers are likely to come soon.
    likely: Seats,
    held: usize,
    holds_likely: usize,
    holds_due: usize,
}

impl<E: Env> Shard<E> {
    /// Gives `Done` or `Sloppy`. The failure is `Unknown` unless every recipient declined.
    #[inline]
    pub(super) async fn store(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: &Row,
        delivery: Delivery<'_>,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let may_appear = Cell::new(matches!(delivery, Delivery::Applied(_)));
        if let Delivery::Found { .. } = delivery {
            return Box::pin(self.store_once(plan, row, delivery, &Cell::new(true), deadline))
                .await;
        }
        let attempt = async |latest: &Plan<E>| {
            let is_rerouted =
                !std::ptr::eq(latest, plan) && matches!(delivery, Delivery::Applied(_));
            self.store_once(
                latest,
                row,
                if is_rerouted { Delivery::New } else { delivery },
                &may_appear,
                deadline,
            )
            .await
        };
        let stored = self.across_moves(plan, deadline, attempt).await;
        stored.map_err(|failure| {
            if may_appear.get() {
                Failure { kind: FailureKind::Unknown, ..failure }
            } else {
                failure
            }
        })
    }

    async fn store_once(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: &Row,
        delivery: Delivery<'_>,
        may_appear: &Cell<bool>,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let (operation, holders, needed) = match delivery {
            Delivery::New => (ReplicaOperation::Write, 0, &plan.needed),
            Delivery::Applied(owner) => (ReplicaOperation::Write, plan.seat(*owner), &plan.needed),
            Delivery::Index => (ReplicaOperation::Index, 0, &plan.needed),
            Delivery::Found { holders, needed } => {
                (ReplicaOperation::Mend, plan.seats(holders), needed)
            }
        };
        let is_new = operation == ReplicaOperation::Write;
        let mut stand_ins =
            if is_new && plan.is_sloppy { plan.stand_ins() } else { Replicas::new() };
        let (mut round, mut cause) = (Round::new(self, plan, row.view().bytes()), Cause::default());
        let mut tally = self.send_out(&mut round, plan, row, operation, holders);

        let patience = PATIENCE + PATIENCE_PER_BYTE * row.view().bytes().len() as u32;
        let is_greedy = self.env.has_bug(PlantedBug::WaitForEveryReplica);
        while needed.lacking(tally.stored) > tally.held || is_greedy && round.unanswered() > 0 {
            let lacking = needed.lacking(tally.stored | tally.likely);
            if let short @ 1.. = lacking.saturating_sub(tally.held + tally.holds_likely) {
                let direct = std::mem::take(&mut tally.relayed) & !tally.stored;
                (tally.doubled, tally.failed) =
                    (tally.doubled | direct & !tally.failed, tally.failed & !direct);
                let more = std::mem::take(&mut tally.avoided) | direct;
                plan.members_in(more).for_each(|member| round.ask(member, operation));
                for member in std::iter::from_fn(|| stand_ins.pop()).take(short) {
                    round.ask(member, ReplicaOperation::Hold);
                    (tally.holds_likely, tally.holds_due) =
                        (tally.holds_likely + 1, tally.holds_due + 1);
                }
            }
            // Once it cannot succeed, it waits on only for the chance of a clean refusal.
            if may_appear.get()
                && needed.lacking(tally.stored | !tally.failed) > tally.held + tally.holds_due
            {
                break;
            }
            let has_spares = tally.avoided | tally.relayed != 0 || !stand_ins.is_empty();
            let until =
                if has_spares { deadline.min(self.env.recent() + patience) } else { deadline };
            let Some((member, outcome)) = round.next(until).await else {
                (tally.likely, tally.holds_likely) = (0, 0);
                let late = plan
                    .members_in(!tally.stored & !tally.relayed)
                    .filter(|&it| plan.routes.is_remote(it));
                late.for_each(|relay| plan.routes.peer(relay).shun(self.env.now()));
                if until < deadline { continue } else { break }
            };
            let is_declined =
                matches!(&outcome, Outcome::Failed(it) if it.kind != FailureKind::Unknown);
            may_appear.set(may_appear.get() || !is_declined);
            tally.count(plan.seat(member), matches!(outcome, Outcome::Stored));
            if let Outcome::Failed(failure) = outcome {
                cause.note(failure);
            }
        }

        may_appear.set(may_appear.get() || round.unanswered() > 0);
        if is_new && may_appear.get() {
            round.hand_off(row);
            for member in plan.members_in((tally.avoided | tally.failed) & !tally.stored) {
                self.hints.keep(plan.routes.view.member(member).id, row);
            }
        }
        match needed.lacking(tally.stored) {
            0 => Ok(Answer::Done),
            lacking if lacking <= tally.held => Ok(Answer::Sloppy),
            _ => {
                let (got, needed) = needed.tally(tally.stored);
                Err(cause.shortfall((got + tally.held, needed), "stored the row"))
            }
        }
    }

    #[inline]
    fn send_out(
        &self,
        round: &mut Round<'_, E>,
        plan: &Plan<E>,
        row: &Row,
        operation: ReplicaOperation,
        holders: Seats,
    ) -> Tally {
        let (mut tally, mut remote) =
            (Tally { stored: holders, ..Tally::default() }, Replicas::new());
        for member in plan.members_in(!holders) {
            match plan.routes.peer(member).health() {
                Health::Suspected | Health::Down => tally.avoided |= plan.seat(member),
                _ if plan.routes.is_remote(member) => remote.push(member),
                _ => round.ask(member, operation),
            }
        }
        tally.likely = plan.all_seats() & !tally.avoided;
        if !remote.is_empty() {
            for mut members in plan.routes.view.by_datacenter(&remote).into_values() {
                members.sort_by_key(|&member| plan.routes.peer(member).standing(self.env.now()));
                tally.relayed |= plan.seats(&members[1..]);
                match members[..] {
                    [member] => round.ask(member, operation),
                    _ => round.relay(&members, operation, row.view().key().bytes()),
                }
            }
        }
        tally
    }
}

impl Tally {
    /// An answer with no seat is a stand-in's.
    #[inline]
    fn count(&mut self, seat: Seats, is_stored: bool) {
        self.likely &= !seat;
        if seat == 0 {
            (self.holds_likely, self.holds_due) =
                (self.holds_likely.saturating_sub(1), self.holds_due - 1);
            self.held += usize::from(is_stored);
        } else if is_stored {
            self.stored |= seat;
        } else {
            self.failed |= seat & !self.doubled;
            self.doubled &= !seat;
        }
    }
}
