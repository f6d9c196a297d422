//! Getting a row onto enough replicas now, and onto the others in time.
//!
//! 1. Send it to every replica that is believed to be up.
//! 2. If those are too few, or fail, or are late, try the others and any stand-ins too.
//! 3. Unless it was refused, keep a hint for each replica that lacks it.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Answer, Failure, FailureKind, Health};
use ringkv_wire::peer::ReplicaOperation;
use ringkv_wire::{Replicas, Row};

use super::Plan;
use super::round::{Round, shortfall};
use crate::shard::Shard;
use crate::shard::outcome::{Handoff, Outcome};
use crate::view::MemberIndex;

/// How long those that were asked may take before more are.
const PATIENCE: Duration = Duration::from_millis(200);
/// How far past a row's replicas the ring is searched for stand-ins.
const STAND_INS_MAX: u8 = 8;

#[derive(Clone, Copy)]
pub(super) enum Delivery<'a> {
    /// A client's write, at the plan's level.
    New,
    /// The state that this replica has made of a client's update.
    Applied(&'a MemberIndex),
    /// An index entry or its tombstone, which may be of any age.
    Index,
    /// A version that a read found on too few replicas.
    Found { holders: &'a [MemberIndex], needed: usize },
}

impl<E: Env> Plan<E> {
    /// The next nodes on the ring, best last.
    #[cold]
    fn stand_ins(&self) -> Replicas {
        let count = self.replicas.len() as u8 + STAND_INS_MAX;
        let mut others = self.routes.view.ring.replicas(self.slice, count);
        others.retain(|member| !self.replicas.contains(member));
        others.sort_by_key(|&member| self.routes.peer(member).health());
        others.reverse();
        others
    }
}

impl<E: Env> Shard<E> {
    /// Gives `Done` or `Sloppy`. The failure is `Unknown` unless every recipient declined.
    pub(super) async fn store(
        self: &Rc<Self>,
        plan: &Plan<E>,
        row: &Row,
        delivery: Delivery<'_>,
        deadline: Duration,
    ) -> Result<Answer, Failure> {
        let (operation, holders, needed) = match delivery {
            Delivery::New => (ReplicaOperation::Write, &[][..], plan.needed),
            Delivery::Applied(owner) => {
                (ReplicaOperation::Write, std::slice::from_ref(owner), plan.needed)
            }
            Delivery::Index => (ReplicaOperation::Index, &[][..], plan.needed),
            Delivery::Found { holders, needed } => (ReplicaOperation::Mend, holders, needed),
        };
        let is_new = operation == ReplicaOperation::Write;
        let mut stand_ins =
            if is_new && plan.is_sloppy { plan.stand_ins() } else { Replicas::new() };
        let (mut avoided, mut failed) = (Replicas::new(), Replicas::new());
        let mut round = Round::new(self, plan, row.view().bytes());
        for &member in plan.replicas.iter().filter(|member| !holders.contains(member)) {
            match plan.routes.peer(member).health() {
                Health::Healthy | Health::Rejoining => round.ask(member, operation),
                Health::Suspected | Health::Down => avoided.push(member),
            }
        }

        let (mut stored, mut held, mut may_appear, mut cause) =
            (holders.len(), 0, !holders.is_empty(), None);
        // How many of the answers still due are likely to come soon.
        let mut likely = round.unanswered();
        while stored + held < needed {
            if let short @ 1.. = needed.saturating_sub(stored + held + likely) {
                avoided.drain(..).for_each(|member| round.ask(member, operation));
                for member in std::iter::from_fn(|| stand_ins.pop()).take(short) {
                    round.ask(member, ReplicaOperation::Hold);
                    likely += 1;
                }
            }
            // Once it cannot succeed, it waits on only for the chance of a clean refusal.
            if may_appear && stored + held + round.unanswered() < needed {
                break;
            }
            let has_spares = !(avoided.is_empty() && stand_ins.is_empty());
            let until = if has_spares { deadline.min(self.env.now() + PATIENCE) } else { deadline };
            let Some((member, outcome)) = round.next(until).await else {
                likely = 0;
                if until < deadline { continue } else { break }
            };
            likely = likely.saturating_sub(1);
            let is_replica = plan.replicas.contains(&member);
            match outcome {
                Outcome::Stored if is_replica => (stored, may_appear) = (stored + 1, true),
                Outcome::Stored => (held, may_appear) = (held + 1, true),
                Outcome::Failed(failure) => {
                    may_appear |= failure.kind == FailureKind::Unknown;
                    failed.extend(is_replica.then_some(member));
                    cause = Some(failure);
                }
                _ => may_appear = true,
            }
        }

        may_appear |= round.unanswered() > 0;
        if is_new && may_appear {
            round.hand_off(row);
            for &member in avoided.iter().chain(&failed) {
                self.hints.keep(plan.routes.view.member(member).id, row);
            }
        }
        if stored + held >= needed {
            return Ok(if stored >= needed { Answer::Done } else { Answer::Sloppy });
        }
        let mut failure = shortfall(stored + held, needed, "stored the row", cause);
        if may_appear {
            failure.kind = FailureKind::Unknown;
        }
        Err(failure)
    }
}
