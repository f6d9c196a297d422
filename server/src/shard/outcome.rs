//! What a replica answers, and where a coordinator waits for it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use ringkv_wire::message::Failure;
use ringkv_wire::peer::ReplicaReply;
use ringkv_wire::{Digest, Row, RowError, RowRef};
use smallvec::SmallVec;

/// A [`ReplicaReply`] with its body, whether it came from this core or over a link.
#[derive(Debug)]
pub(super) enum Outcome {
    Row(Row),
    Digest(Digest),
    Nothing,
    Stored,
    Failed(Box<Failure>),
}

impl Outcome {
    pub(super) fn decode(reply: ReplicaReply, body: &[u8]) -> Result<Self, RowError> {
        Ok(match reply {
            ReplicaReply::Row => Self::Row(RowRef::parse(body)?.to_row()),
            ReplicaReply::Digest(digest) => Self::Digest(digest),
            ReplicaReply::Nothing => Self::Nothing,
            ReplicaReply::Stored => Self::Stored,
            ReplicaReply::Failed(failure) => Self::Failed(failure),
        })
    }

    pub(super) fn encode(self) -> (ReplicaReply, Option<Row>) {
        match self {
            Self::Row(row) => (ReplicaReply::Row, Some(row)),
            Self::Digest(digest) => (ReplicaReply::Digest(digest), None),
            Self::Nothing => (ReplicaReply::Nothing, None),
            Self::Stored => (ReplicaReply::Stored, None),
            Self::Failed(failure) => (ReplicaReply::Failed(failure), None),
        }
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        Self::Failed(Box::new(failure))
    }
}

/// An index into the cluster's members.
pub(super) type MemberIndex = u16;

/// Collects the outcomes of one round of calls, in the order they arrive.
#[derive(Default)]
pub(super) struct Inbox {
    outcomes: RefCell<SmallVec<[(MemberIndex, Outcome); 2]>>,
    waiter: Cell<Option<Waker>>,
}

/// The return address of one call.
pub(super) struct Caller {
    pub(super) inbox: Rc<Inbox>,
    pub(super) member: MemberIndex,
}

impl Inbox {
    pub(super) fn poll_next(&self, cx: &Context<'_>) -> Poll<(MemberIndex, Outcome)> {
        let mut outcomes = self.outcomes.borrow_mut();
        if outcomes.is_empty() {
            self.waiter.set(Some(cx.waker().clone()));
            return Poll::Pending;
        }
        Poll::Ready(outcomes.remove(0))
    }

    /// Calls may outlive their round, and must not keep its task's memory alive.
    pub(super) fn abandon(&self) {
        self.waiter.take();
        self.outcomes.borrow_mut().clear();
    }
}

impl Caller {
    pub(super) fn answer(self, outcome: impl Into<Outcome>) {
        self.inbox.outcomes.borrow_mut().push((self.member, outcome.into()));
        self.inbox.waiter.take().into_iter().for_each(Waker::wake);
    }
}
