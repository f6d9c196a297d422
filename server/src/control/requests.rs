//! Asking control cores, and answering them. This node is asked like any other.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use async_channel::Receiver;
use ringkv_env::Env;
use ringkv_wire::Member;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{ControlReply, ControlRequest};

use super::Control;
use super::calls::CALL_TIMEOUT;
use crate::error::{invalid, unavailable};

impl<E: Env> Control<E> {
    /// The bytes that cross the network are added to `meter`.
    pub(super) async fn ask(
        &self,
        member: &Member,
        request: ControlRequest,
        timeout: Duration,
        meter: &Cell<u64>,
    ) -> ControlReply {
        if member.id == self.identity.node {
            return self.answer(request).await;
        }
        match self.calls.call(member, &request, timeout, meter).await {
            Ok(reply) => {
                self.gossip.borrow_mut().hear(member.id, self.env.now());
                reply
            }
            Err(error) => ControlReply::Failed(unavailable(format!(
                "{} is unreachable: {error}",
                member.address
            ))),
        }
    }

    pub(super) fn ask_all<'a>(
        self: &Rc<Self>,
        members: impl Iterator<Item = &'a Member>,
        request: &ControlRequest,
    ) -> Receiver<(Member, ControlReply)> {
        self.ask_all_within(CALL_TIMEOUT, members, request)
    }

    /// Asks all of `members` at once. Each gives one reply, and the calls go on if the receiver is
    /// dropped.
    pub(super) fn ask_all_within<'a>(
        self: &Rc<Self>,
        timeout: Duration,
        members: impl Iterator<Item = &'a Member>,
        request: &ControlRequest,
    ) -> Receiver<(Member, ControlReply)> {
        let (replies, receiver) = async_channel::unbounded();
        for member in members.cloned() {
            let (this, request, replies) = (self.clone(), request.clone(), replies.clone());
            self.spawn(async move {
                let reply = this.ask(&member, request, timeout, &Cell::default()).await;
                let _ = replies.try_send((member, reply));
            });
        }
        receiver
    }

    /// Answers any request that needs no other node.
    pub(super) async fn answer(&self, request: ControlRequest) -> ControlReply {
        self.try_to_answer(request).await.unwrap_or_else(ControlReply::Failed)
    }

    async fn try_to_answer(&self, request: ControlRequest) -> Result<ControlReply, Failure> {
        let epoch = || self.view().cluster.epoch;
        Ok(match request {
            ControlRequest::Compare(theirs) if theirs < epoch() => {
                ControlReply::Decided(self.cluster())
            }
            ControlRequest::Compare(_) => ControlReply::At(epoch()),
            ControlRequest::Learn(cluster) => {
                self.learn(cluster).await.map(|()| ControlReply::At(epoch()))?
            }
            ControlRequest::Prepare { current, ballot } => self.promise(current, ballot).await?,
            ControlRequest::Accept(proposal) => self.accept_proposal(proposal).await?,
            ControlRequest::Share => ControlReply::Share(self.share().await?),
            ControlRequest::Join { .. } => return Err(invalid("a member cannot join")),
            ControlRequest::Report => ControlReply::Report(self.report().await?),
            ControlRequest::Gossip(rumours) => {
                self.absorb(&rumours);
                ControlReply::Gossip(self.rumours_for(rumours.from))
            }
            ControlRequest::Missed => {
                self.fall_behind().await;
                ControlReply::Noted
            }
            ControlRequest::Close(time) => ControlReply::Closed(self.close(time).await?),
            ControlRequest::Repair(scope, request) => {
                ControlReply::Repair(self.serve_repair(scope, request).await?)
            }
            ControlRequest::SafePoint(placement_epoch) => {
                ControlReply::SafePoint(self.lowest_safe_point(placement_epoch)?)
            }
            ControlRequest::Floor(safe_point) => {
                self.adopt_floor(safe_point).await.map(|()| ControlReply::Noted)?
            }
            ControlRequest::Finished(finished) => {
                self.record(finished).await.map(|()| ControlReply::Noted)?
            }
        })
    }
}
