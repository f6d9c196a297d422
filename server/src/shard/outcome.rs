//! What a replica answers, and where a coordinator waits for it.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{Page, ReplicaReply};
use ringkv_wire::{Digest, NodeId, Row, RowError, RowRef, decode_rows, encode_rows};
use smallvec::SmallVec;

use crate::view::MemberIndex;

/// A [`ReplicaReply`] with its body, whether it came from this core or over a link.
#[derive(Debug)]
pub(super) enum Outcome {
    Row(Row),
    Digest(Digest),
    Nothing,
    Page(Box<Page>),
    Stored,
    Failed(Box<Failure>),
}

impl Outcome {
    pub(super) fn decode(reply: ReplicaReply, body: &[u8]) -> Result<Self, RowError> {
        Ok(match reply {
            ReplicaReply::Row => Self::Row(RowRef::parse(body)?.to_row()),
            ReplicaReply::Digest(digest) => Self::Digest(digest),
            ReplicaReply::Nothing => Self::Nothing,
            ReplicaReply::Page { reached } => {
                let rows = decode_rows(&Bytes::copy_from_slice(body))?;
                Self::Page(Page { rows, reached: reached.map(|cut| *cut) }.into())
            }
            ReplicaReply::Stored => Self::Stored,
            ReplicaReply::Failed(failure) => Self::Failed(failure),
        })
    }

    pub(super) fn encode(self) -> (ReplicaReply, Option<Bytes>) {
        match self {
            Self::Row(row) => (ReplicaReply::Row, Some(row.into_bytes())),
            Self::Digest(digest) => (ReplicaReply::Digest(digest), None),
            Self::Nothing => (ReplicaReply::Nothing, None),
            Self::Page(page) => {
                let reply = ReplicaReply::Page { reached: page.reached.map(Box::new) };
                (reply, Some(encode_rows(page.rows.iter()).into()))
            }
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

/// Sees to a replica that did not store a row.
pub(super) trait Handoff {
    fn keep(&self, node: NodeId, row: &Row);
}

/// Collects the outcomes of one round of calls, in the order they arrive.
#[derive(Default)]
pub(super) struct Inbox {
    outcomes: RefCell<SmallVec<(Callee, Outcome), 2>>,
    waiter: Cell<Option<Waker>>,
    /// Takes the outcomes that nobody waits for any more.
    handoff: OnceCell<(Rc<dyn Handoff>, Row)>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Callee {
    pub(super) member: MemberIndex,
    /// Set if it must get the row in the end.
    pub(super) owed: Option<NodeId>,
}

/// The return address of one call.
pub(super) struct Caller {
    pub(super) inbox: Rc<Inbox>,
    pub(super) callee: Callee,
}

impl Inbox {
    pub(super) fn caller(self: &Rc<Self>) -> Caller {
        Caller { inbox: self.clone(), callee: Callee::default() }
    }

    pub(super) fn poll_next(&self, cx: &Context<'_>) -> Poll<(MemberIndex, Outcome)> {
        let mut outcomes = self.outcomes.borrow_mut();
        if outcomes.is_empty() {
            self.waiter.set(Some(cx.waker().clone()));
            return Poll::Pending;
        }
        let (callee, outcome) = outcomes.remove(0);
        Poll::Ready((callee.member, outcome))
    }

    pub(super) async fn next(&self) -> Outcome {
        poll_fn(|cx| self.poll_next(cx)).await.1
    }

    /// From now on a replica that fails gets a hint of `row`.
    pub(super) fn hand_off(self: &Rc<Self>, handoff: Rc<dyn Handoff>, row: Row) {
        _ = self.handoff.set((handoff, row));
        for (callee, outcome) in self.outcomes.take() {
            Caller { inbox: self.clone(), callee }.answer(outcome);
        }
    }

    /// Calls may outlive their round, and must not keep its task's memory alive.
    pub(super) fn abandon(&self) {
        self.waiter.take();
        self.outcomes.borrow_mut().clear();
    }
}

impl Caller {
    pub(super) fn answer(self, outcome: impl Into<Outcome>) {
        match (self.inbox.handoff.get(), self.callee.owed, outcome.into()) {
            (Some((handoff, row)), Some(node), Outcome::Failed(_)) => handoff.keep(node, row),
            (Some(_), ..) => {}
            (None, _, outcome) => {
                self.inbox.outcomes.borrow_mut().push((self.callee, outcome));
                self.inbox.waiter.take().into_iter().for_each(Waker::wake);
            }
        }
    }
}
