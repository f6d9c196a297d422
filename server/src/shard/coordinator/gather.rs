//! Getting answers from as few replicas as will do.

use std::cmp::Reverse;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, Permit, PlantedBug};
use ringkv_wire::Replicas;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::ReplicaOperation;
use smallvec::SmallVec;

use super::Plan;
use super::pace::TRIAL_DELAY;
use super::quorum::{Quorum, Seats};
use super::round::{Cause, Round};
use crate::shard::Shard;
use crate::shard::outcome::Outcome;
use crate::view::MemberIndex;

/// A row above this size is charged to the request budget while it waits for other replicas.
const SMALL_ROW_BYTES: usize = 16 << 10;

pub(super) type Answers = SmallVec<(MemberIndex, Outcome), 2>;

/// What `gather` asks of its first choice and of the others. Spares are asked the first.
#[derive(Clone, Copy)]
pub(super) struct Questions {
    pub(super) first: ReplicaOperation,
    pub(super) others: ReplicaOperation,
}

impl Questions {
    pub(super) fn same(operation: ReplicaOperation) -> Self {
        Self { first: operation, others: operation }
    }
}

impl<E: Env> Plan<E> {
    fn shun(&self, seats: Seats, now: Duration) {
        self.members_in(seats).for_each(|member| self.routes.peer(member).shun(now));
    }
}

/// The spares that were asked because others kept silent, and when.
#[derive(Clone, Copy)]
struct Hedge {
    asked: Seats,
    at: Duration,
}

impl<E: Env> Shard<E> {
    /// Gets just enough answers. A replica that fails is replaced at once, and when one is late, or
    /// on trial, all the rest that could help are asked.
    pub(super) async fn gather(
        self: &Rc<Self>,
        plan: &Plan<E>,
        body: &[u8],
        questions: Questions,
        needed: &Quorum,
        deadline: Duration,
    ) -> Result<Answers, Failure> {
        // With no replica to spare there is nothing to choose or to time.
        let start = (needed.lacking(0) < plan.replicas.len()).then(|| self.env.recent());
        let mut spares =
            start.map_or_else(|| plan.replicas.clone(), |now| self.best_first(plan, now));
        let (mut round, mut answers, mut cause) =
            (Round::new(self, plan, body), Answers::new(), Cause::default());
        let (mut hoped, mut answered): (Seats, Seats) = (0, 0);
        // Asks spares until those that it `counts_on` would be enough. Gives those that it asked.
        let mut ask_more = |round: &mut Round<'_, E>, counts_on: &dyn Fn(Seats) -> Seats, later| {
            let mut asked = 0;
            spares.retain(|&member| {
                let is_wanted = needed.worth(plan.seat(member), counts_on(asked)) > 0;
                if is_wanted {
                    round.ask(member, if asked == 0 { questions.first } else { later });
                    asked |= plan.seat(member);
                }
                !is_wanted
            });
            asked
        };
        let chosen = ask_more(&mut round, &|asked| asked, questions.others);
        hoped |= chosen;

        let is_scan = questions.first == ReplicaOperation::Scan;
        let pace = if is_scan { &self.scan_pace } else { &self.pace };
        let late_after = pace.borrow().late_after();
        let late_at = start.map(|start| start + late_after);
        let mut hedge_at = start.map(|start| start + late_after.min(TRIAL_DELAY));
        let mut hedge = None;
        let mut _held_rows = SmallVec::<Permit, 1>::new();
        while !needed.is_met(answered) {
            if !needed.is_met(hoped) {
                return Err(cause.shortfall(needed.tally(answered), "answered"));
            }
            match round.next(hedge_at.map_or(deadline, |at| at.min(deadline))).await {
                Some((member, Outcome::Failed(failure))) => {
                    cause.note(failure);
                    hoped &= !plan.seat(member);
                    hoped |= ask_more(&mut round, &|asked| hoped | asked, questions.first);
                }
                Some(answer) => {
                    answered |= plan.seat(answer.0);
                    if let Outcome::Row(row) = &answer.1
                        && row.view().bytes().len() > SMALL_ROW_BYTES
                        && !needed.is_met(answered)
                    {
                        _held_rows.push(self.reserve(row.view().bytes().len())?);
                    }
                    answers.push(answer);
                }
                None => match hedge_at.take() {
                    Some(at) if at < deadline => {
                        let is_trial = Some(at) != late_at;
                        if is_trial
                            && !pace.borrow().trials.allows_one()
                            && !self.env.has_bug(PlantedBug::HedgeWithoutBudget)
                        {
                            hedge_at = late_at;
                            continue;
                        }
                        let asked = ask_more(&mut round, &|_| answered, questions.first);
                        hoped |= asked;
                        hedge = (asked != 0).then_some(Hedge { asked, at });
                        if is_trial && hedge.is_some() {
                            pace.borrow_mut().trials.spend();
                        }
                    }
                    unused => {
                        // The time ran out before any spare was asked, so the next request tries one.
                        if unused.is_some() {
                            plan.shun(hoped & !answered, self.env.recent());
                        }
                        return Err(cause.shortfall(needed.tally(answered), "answered"));
                    }
                },
            }
        }

        if let Some(start) = start {
            let (now, mut pace) = (self.env.recent(), pace.borrow_mut());
            let silent = chosen & hoped & !answered;
            let has_helped = hedge.is_some_and(|Hedge { asked, at }| {
                let has_won = silent != 0 && asked & answered != 0;
                match Some(at) == late_at {
                    true => has_won,
                    false => pace.judge_trial(has_won.then(|| now.saturating_sub(at))),
                }
            });
            pace.record(now - start, has_helped);
            if has_helped {
                plan.shun(silent, now);
            }
        }
        Ok(answers)
    }

    /// The healthiest first, then those nearby, those that a move leaves in place, this shard, and
    /// the least busy.
    pub(super) fn best_first(&self, plan: &Plan<E>, now: Duration) -> Replicas {
        let mut order = plan.replicas.clone();
        order.sort_by_key(|&member| {
            let (peer, worth) = (plan.routes.peer(member), plan.needed.worth(plan.seat(member), 0));
            let is_far = plan.routes.is_remote(member);
            (
                peer.standing(now),
                is_far,
                Reverse(worth),
                plan.local != Some(member),
                peer.backlog(plan.slice),
            )
        });
        order
    }
}
