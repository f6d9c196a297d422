//! One round of calls to replicas. The local replica is asked directly, but never waited for
//! ahead of the others, so a slow disk here is no worse than a slow peer.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use ringkv_engine::Commit;
use ringkv_env::{Class, Env};
use ringkv_wire::peer::{ReplicaOperation, ReplicaRequest};

use super::Plan;
use crate::shard::Shard;
use crate::shard::outcome::{Caller, Inbox, MemberIndex, Outcome};
use crate::shard::replica::{Started, committed};

pub(super) struct Round<'a, E: Env> {
    shard: &'a Rc<Shard<E>>,
    plan: &'a Plan<E>,
    body: &'a [u8],
    local: Local,
    /// Made when the first call needs it.
    inbox: Option<Rc<Inbox>>,
    unanswered: usize,
}

enum Local {
    Nothing,
    Answered(MemberIndex, Outcome),
    Committing(MemberIndex, Commit),
}

impl<'a, E: Env> Round<'a, E> {
    #[inline]
    pub(super) fn new(shard: &'a Rc<Shard<E>>, plan: &'a Plan<E>, body: &'a [u8]) -> Self {
        Self { shard, plan, body, local: Local::Nothing, inbox: None, unanswered: 0 }
    }

    pub(super) fn unanswered(&self) -> usize {
        self.unanswered
    }

    /// Each replica may be asked once in a round.
    #[inline]
    pub(super) fn ask(&mut self, member: MemberIndex, operation: ReplicaOperation) {
        let Self { shard, plan, body, .. } = *self;
        let request = ReplicaRequest { epoch: plan.epoch(), operation };
        self.unanswered += 1;
        if plan.local != Some(member) {
            return plan.routes.peer(member).call(plan.slice, request, body, self.caller(member));
        }
        match shard.start_replica(request, body) {
            Started::Answered(outcome) => self.local = Local::Answered(member, outcome),
            Started::Committing(commit) => self.local = Local::Committing(member, commit),
            Started::NeedsDisk(read) => {
                let (caller, this) = (self.caller(member), shard.clone());
                let reading = async move { caller.answer(this.read_disk(read).await) };
                shard.env.spawn(Class::Foreground, reading);
            }
        }
    }

    fn caller(&mut self, member: MemberIndex) -> Caller {
        Caller { inbox: self.inbox.get_or_insert_default().clone(), member }
    }

    /// The next outcome, or `None` at the deadline or if none is due.
    #[inline]
    pub(super) async fn next(&mut self, deadline: Duration) -> Option<(MemberIndex, Outcome)> {
        if self.unanswered == 0 {
            return None;
        }
        let env = &self.shard.env;
        let arrival = poll_fn(|cx| {
            match std::mem::replace(&mut self.local, Local::Nothing) {
                Local::Nothing => {}
                Local::Answered(member, outcome) => return Poll::Ready((member, outcome)),
                Local::Committing(member, mut commit) => match Pin::new(&mut commit).poll(cx) {
                    Poll::Ready(result) => return Poll::Ready((member, committed(result))),
                    Poll::Pending => self.local = Local::Committing(member, commit),
                },
            }
            self.inbox.as_ref().map_or(Poll::Pending, |inbox| inbox.poll_next(cx))
        });
        let answer = env.before(deadline, arrival).await?;
        self.unanswered -= 1;
        Some(answer)
    }
}

impl<E: Env> Drop for Round<'_, E> {
    fn drop(&mut self) {
        self.inbox.iter().for_each(|inbox| inbox.abandon());
    }
}
