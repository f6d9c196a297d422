//! Getting answers from as few replicas as will do.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Env, Permit};
use ringkv_wire::Replicas;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::ReplicaOperation;
use smallvec::SmallVec;

use super::Plan;
use super::round::{Round, shortfall};
use crate::shard::Shard;
use crate::shard::outcome::Outcome;
use crate::view::MemberIndex;

const HEDGE_DELAY_MIN: Duration = Duration::from_millis(1);
const HEDGE_DELAY_MAX: Duration = Duration::from_millis(100);
/// A row above this size is charged to the request budget while it waits for other replicas.
const SMALL_ROW_BYTES: usize = 16 << 10;

pub(super) type Answers = SmallVec<[(MemberIndex, Outcome); 2]>;

/// A moving average of how long `gather` takes, which says when a replica is late.
#[derive(Default)]
pub(in crate::shard) struct Pace(Cell<Duration>);

impl Pace {
    fn hedge_delay(&self) -> Duration {
        (4 * self.0.get()).clamp(HEDGE_DELAY_MIN, HEDGE_DELAY_MAX)
    }

    fn record(&self, took: Duration) {
        self.0.set((15 * self.0.get() + took.min(HEDGE_DELAY_MAX)) / 16);
    }
}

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

impl<E: Env> Shard<E> {
    /// Gets exactly `needed` answers. A replica that fails is replaced at once, and when one is
    /// late all the rest are asked.
    pub(super) async fn gather(
        self: &Rc<Self>,
        plan: &Plan<E>,
        body: &[u8],
        questions: Questions,
        needed: usize,
        deadline: Duration,
    ) -> Result<Answers, Failure> {
        // With no replica to spare there is nothing to choose or to time.
        let start = (needed < plan.replicas.len()).then(|| self.env.now());
        let order = start.map_or_else(|| plan.replicas.clone(), |now| self.best_first(plan, now));
        let (chosen, mut spares) = (&order[..needed], order[needed..].iter().copied());

        let mut round = Round::new(self, plan, body);
        for (rank, &member) in chosen.iter().enumerate() {
            round.ask(member, if rank == 0 { questions.first } else { questions.others });
        }
        let mut hedge_at = start.map(|start| start + self.pace.hedge_delay());
        let (mut answers, mut cause) = (Answers::new(), None);
        let mut _held_rows = SmallVec::<[Permit; 1]>::new();

        while answers.len() < needed {
            if answers.len() + round.unanswered() < needed {
                return Err(shortfall(answers.len(), needed, "answered", cause));
            }
            match round.next(hedge_at.map_or(deadline, |at| at.min(deadline))).await {
                Some((_, Outcome::Failed(failure))) => {
                    cause = Some(failure);
                    spares.next().into_iter().for_each(|spare| round.ask(spare, questions.first));
                }
                Some(answer) => {
                    if let Outcome::Row(row) = &answer.1
                        && row.view().bytes().len() > SMALL_ROW_BYTES
                        && answers.len() + 1 < needed
                    {
                        _held_rows.push(self.reserve(row.view().bytes().len())?);
                    }
                    answers.push(answer);
                }
                None if hedge_at.take().is_some_and(|at| at < deadline) => {
                    spares.by_ref().for_each(|spare| round.ask(spare, questions.first));
                }
                None => return Err(shortfall(answers.len(), needed, "answered", cause)),
            }
        }

        if let Some(start) = start {
            let now = self.env.now();
            self.pace.record(now - start);
            let overtaken = |member: &&u16| answers.iter().all(|(other, _)| other != *member);
            if hedge_at.is_none() {
                chosen.iter().filter(overtaken).for_each(|late| plan.routes.peer(*late).shun(now));
            }
        }
        Ok(answers)
    }

    /// The healthiest first, then this shard, then the least busy.
    pub(super) fn best_first(&self, plan: &Plan<E>, now: Duration) -> Replicas {
        let mut order = plan.replicas.clone();
        order.sort_by_key(|&member| {
            let peer = plan.routes.peer(member);
            (peer.standing(now), plan.local != Some(member), peer.backlog(plan.slice))
        });
        order
    }
}
