//! One round of calls to replicas. The local replica is asked directly, but never waited for
//! ahead of the others, so a slow disk here is no worse than a slow peer.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use ringkv_engine::Commit;
use ringkv_env::{Class, Env};
use ringkv_wire::Row;
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::peer::{Relay, ReplicaOperation, ReplicaRequest};

use ringkv_wire::vitals::Stage;

use super::Plan;
use crate::shard::Shard;
use crate::shard::outcome::{Callee, Caller, Inbox, Outcome};
use crate::shard::replica::{Started, committed};
use crate::view::MemberIndex;

pub(super) struct Round<'a, E: Env> {
    shard: &'a Rc<Shard<E>>,
    plan: &'a Plan<E>,
    body: &'a [u8],
    local: Local,
    /// Made when the first call needs it.
    inbox: Option<Rc<Inbox>>,
    unanswered: usize,
    /// This shard was asked to apply an update, which waits mostly for its log.
    is_update: bool,
}

enum Local {
    Nothing,
    Answered(MemberIndex, Outcome),
    Committing(MemberIndex, Commit),
}

/// Why replicas failed: what the last one said, unless one of them was misrouted.
#[derive(Default)]
pub(super) struct Cause(Option<Box<Failure>>);

impl Cause {
    pub(super) fn note(&mut self, failure: Box<Failure>) {
        if self.0.as_ref().is_none_or(|cause| cause.kind != FailureKind::Misrouted) {
            self.0 = Some(failure);
        }
    }

    /// Explains a round that fell short.
    #[cold]
    pub(super) fn shortfall(self, (got, needed): (usize, usize), verb: &str) -> Failure {
        let kind = match self.0.as_ref().map(|cause| cause.kind) {
            Some(kind @ (FailureKind::Overloaded | FailureKind::Misrouted)) => kind,
            _ => FailureKind::Unavailable,
        };
        let cause = self.0.map_or_else(|| "the time ran out".to_owned(), |cause| cause.message);
        Failure::new(kind, format!("{got} of the {needed} replicas needed {verb}: {cause}"))
    }
}

impl<'a, E: Env> Round<'a, E> {
    #[inline]
    pub(super) fn new(shard: &'a Rc<Shard<E>>, plan: &'a Plan<E>, body: &'a [u8]) -> Self {
        Self {
            shard,
            plan,
            body,
            local: Local::Nothing,
            inbox: None,
            unanswered: 0,
            is_update: false,
        }
    }

    pub(super) fn unanswered(&self) -> usize {
        self.unanswered
    }

    /// This shard may be asked once in a round.
    #[inline]
    pub(super) fn ask(&mut self, member: MemberIndex, operation: ReplicaOperation) {
        let Self { shard, plan, body, .. } = *self;
        let request = ReplicaRequest::new(plan.cluster(), operation);
        self.unanswered += 1;
        if plan.local != Some(member) {
            let caller = self.caller(member, operation);
            return plan.routes.peer(member).call(plan.slice, request, body, caller);
        }
        match shard.start_replica(request, body) {
            Started::Answered(outcome) => self.local = Local::Answered(member, outcome),
            Started::Committing(commit) => self.local = Local::Committing(member, commit),
            Started::NeedsDisk(work) => {
                self.is_update = operation == ReplicaOperation::Apply;
                let (caller, this) = (self.caller(member, operation), shard.clone());
                let reading = async move { caller.answer(this.finish_replica(work).await) };
                shard.aside.spawn_stoppable(&shard.env, Class::Foreground, reading);
            }
        }
    }

    /// Sends the row to the first of `members` alone, which passes it on to the others.
    pub(super) fn relay(
        &mut self,
        members: &[MemberIndex],
        operation: ReplicaOperation,
        key: &[u8],
    ) {
        let Self { plan, body, .. } = *self;
        for (rank, &member) in members.iter().enumerate() {
            let (relay, body) = match rank {
                0 => (Relay::Keep(members.len() as u8 - 1), body),
                _ => (Relay::To(plan.routes.view.member(member).id), key),
            };
            let request =
                ReplicaRequest { relay, ..ReplicaRequest::new(plan.cluster(), operation) };
            self.unanswered += 1;
            plan.routes.peer(members[0]).call(
                plan.slice,
                request,
                body,
                self.caller(member, operation),
            );
        }
    }

    fn caller(&mut self, member: MemberIndex, operation: ReplicaOperation) -> Caller {
        let is_owed = operation == ReplicaOperation::Write;
        let owed = is_owed.then(|| self.plan.routes.view.member(member).id);
        Caller {
            inbox: self.inbox.get_or_insert_default().clone(),
            callee: Callee { member, owed },
        }
    }

    /// Ends the round. A replica that has yet to answer its write gets a hint if it fails.
    #[inline]
    pub(super) fn hand_off(self, row: &Row) {
        if let Some(inbox) = self.inbox.as_ref().filter(|_| self.unanswered > 0) {
            inbox.hand_off(self.shard.hints.clone(), row.clone());
        }
    }

    /// The next outcome, or `None` at the deadline or if none is due.
    #[inline]
    pub(super) async fn next(&mut self, deadline: Duration) -> Option<(MemberIndex, Outcome)> {
        if self.unanswered == 0 {
            return None;
        }
        let env = &self.shard.env;
        let local_stage = match self.local {
            Local::Answered(..) => None,
            Local::Committing(..) => Some(Stage::LogSync),
            Local::Nothing if self.is_update => Some(Stage::LogSync),
            Local::Nothing => Some(Stage::DiskRead),
        };
        let arrival = poll_fn(|cx| {
            match std::mem::replace(&mut self.local, Local::Nothing) {
                Local::Nothing => {}
                Local::Answered(member, outcome) => return Poll::Ready((member, outcome)),
                Local::Committing(member, mut commit) => match Pin::new(&mut commit).poll(cx) {
                    Poll::Ready(result) => return Poll::Ready((member, committed(&result))),
                    Poll::Pending => self.local = Local::Committing(member, commit),
                },
            }
            self.inbox.as_ref().map_or(Poll::Pending, |inbox| inbox.poll_next(cx))
        });
        let answer = env.before(deadline, arrival).await?;
        if let Some(stage) =
            if self.plan.local == Some(answer.0) { local_stage } else { Some(Stage::Peers) }
        {
            self.shard.lap(stage, answer.0);
        }
        self.unanswered -= 1;
        Some(answer)
    }
}

impl<E: Env> Drop for Round<'_, E> {
    fn drop(&mut self) {
        self.inbox.iter().for_each(|inbox| inbox.abandon());
    }
}
