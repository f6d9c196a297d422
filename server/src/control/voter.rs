//! This node's part in deciding and learning epochs: the acceptor of single-decree Paxos.
//!
//! Every reply waits for the state that it rests on to be synced.

use std::sync::Arc;

use ringkv_env::Env;
use ringkv_wire::peer::{Ballot, ControlReply, ControlRequest, Proposal};
use ringkv_wire::{Cluster, Epoch};

use super::Control;
use super::state::{State, Vote};
use crate::NodeError;
use crate::error::{invalid, unavailable};
use crate::view::View;

impl<E: Env> Control<E> {
    /// Answers any request that needs no other node, from a peer or from this node itself.
    pub(super) async fn answer(&self, request: ControlRequest) -> ControlReply {
        let answered = match request {
            ControlRequest::Compare(theirs) if theirs < self.view().cluster.epoch => {
                Ok(ControlReply::Decided(self.cluster()))
            }
            ControlRequest::Compare(_) => Ok(ControlReply::At(self.view().cluster.epoch)),
            ControlRequest::Learn(cluster) => {
                self.learn(cluster).await.map(|()| ControlReply::At(self.view().cluster.epoch))
            }
            ControlRequest::Prepare { current, ballot } => self.promise(current, ballot).await,
            ControlRequest::Accept(proposal) => self.accept_proposal(proposal).await,
            ControlRequest::Report => {
                self.shards.report().await.map(ControlReply::Report).ok_or(NodeError::CoreGone)
            }
            ControlRequest::Join(_) => Ok(ControlReply::Failed(invalid("a member cannot join"))),
        };
        answered.unwrap_or_else(|error| ControlReply::Failed(unavailable(error.to_string())))
    }

    /// Stores a decided epoch and has every shard route by it, unless this node is past it.
    pub(super) async fn learn(&self, cluster: Cluster) -> Result<(), NodeError> {
        let _voting = self.voting.take(1).await;
        if cluster.id == self.identity.cluster && cluster.epoch > self.state.get().cluster.epoch {
            self.state
                .update(|state| (state.cluster, state.vote) = (cluster, Vote::default()))
                .await?;
            let stored = self.state.get().cluster.clone();
            let (members, tables) = (stored.members.len(), stored.tables.len());
            tracing::info!("epoch {}: {members} nodes, {tables} tables", stored.epoch);
            let view = Arc::new(View::new(stored));
            self.shards.install(&view).await;
            self.view.replace(view);
        }
        Ok(())
    }

    async fn promise(&self, current: Cluster, ballot: Ballot) -> Result<ControlReply, NodeError> {
        let next = current.epoch.next();
        self.learn(current).await?;
        self.vote(next, |vote| {
            if ballot <= vote.promised {
                return ControlReply::Outbid(vote.promised);
            }
            vote.promised = ballot;
            ControlReply::Promised(vote.accepted.clone())
        })
        .await
    }

    async fn accept_proposal(&self, proposal: Proposal) -> Result<ControlReply, NodeError> {
        self.vote(proposal.next.epoch, |vote| {
            if proposal.ballot < vote.promised {
                return ControlReply::Outbid(vote.promised);
            }
            *vote = Vote { promised: proposal.ballot, accepted: Some(proposal) };
            ControlReply::Accepted
        })
        .await
    }

    /// Lets `cast` change the vote on `epoch`, if that is the one this node has yet to learn.
    async fn vote(
        &self,
        epoch: Epoch,
        cast: impl FnOnce(&mut Vote) -> ControlReply,
    ) -> Result<ControlReply, NodeError> {
        let _voting = self.voting.take(1).await;
        let State { cluster, mut vote, .. } = self.state.get().clone();
        if epoch <= cluster.epoch {
            return Ok(ControlReply::Decided(cluster));
        }
        if epoch > cluster.epoch.next() {
            return Ok(ControlReply::At(cluster.epoch));
        }
        let reply = cast(&mut vote);
        if !matches!(reply, ControlReply::Outbid(_)) {
            self.state.update(|state| state.vote = vote).await?;
        }
        Ok(reply)
    }
}
