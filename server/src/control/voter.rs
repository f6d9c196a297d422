//! This node's part in deciding and learning epochs: the acceptor of single-decree Paxos.
//!
//! Every reply waits for the state that it rests on to be synced.

use std::sync::Arc;

use ringkv_env::Env;
use ringkv_wire::peer::{Ballot, ControlReply, Proposal};
use ringkv_wire::{Cluster, Epoch};

use super::Control;
use super::state::Vote;
use crate::NodeError;
use crate::view::View;

impl<E: Env> Control<E> {
    /// Stores a decided epoch and has every shard route by it, unless this node is past it.
    pub(super) async fn learn(&self, cluster: Cluster) -> Result<(), NodeError> {
        let _voting = self.voting.take(1).await;
        if cluster.id == self.identity.cluster && cluster.epoch > self.state.get().cluster.epoch {
            self.state.update(|state| state.enter(cluster)).await?;
            let stored = self.state.get().cluster.clone();
            let (members, tables) = (stored.members.len(), stored.tables.len());
            tracing::info!("epoch {}: {members} nodes, {tables} tables", stored.epoch);
            let view = Arc::new(View::new(stored));
            self.shards.install(&view).await;
            self.gossip.borrow_mut().adopt(&view.cluster, self.env.now());
            self.view.replace(view);
        }
        Ok(())
    }

    pub(super) async fn promise(
        &self,
        current: Cluster,
        ballot: Ballot,
    ) -> Result<ControlReply, NodeError> {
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

    pub(super) async fn accept_proposal(
        &self,
        proposal: Proposal,
    ) -> Result<ControlReply, NodeError> {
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
        let (cluster, mut vote) = (self.state.get().cluster.clone(), self.state.get().vote.clone());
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
