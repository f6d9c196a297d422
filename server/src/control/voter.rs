//! This node's part in deciding and learning epochs: the acceptor of single-decree Paxos.
//!
//! Every reply waits for the state that it rests on to be synced.

use std::sync::Arc;

use ringkv_env::Env;
use ringkv_wire::peer::{Ballot, ControlReply, Proposal};
use ringkv_wire::{Cluster, Epoch};

use super::Control;
use super::state::{Release, Vote};
use crate::NodeError;
use crate::view::View;

impl<E: Env> Control<E> {
    /// Stores a decided epoch and has every shard route by it, unless this node is past it.
    pub(super) async fn learn(&self, cluster: Cluster) -> Result<(), NodeError> {
        cluster.validate().map_err(NodeError::BadEpoch)?;
        let _voting = self.voting.take(1).await;
        let old = self.view();
        if cluster.id != self.identity.cluster || cluster.epoch <= old.cluster.epoch {
            return Ok(());
        }
        let (members, tables, epoch) = (cluster.members.len(), cluster.tables.len(), cluster.epoch);
        let (mut view, me) = (View::new(cluster), self.identity.node);
        let is_replaced = view.cluster.placement_epoch != old.cluster.placement_epoch;
        // What is given up during one release is left for the next.
        let release = (is_replaced && old.releasing.is_none())
            .then(|| Release::between(me, &old, &view))
            .flatten();
        view.releasing = old.releasing.clone().or_else(|| release.as_ref().map(Release::view));
        let own_units =
            Vec::from_iter(self.own_units(&old).filter(|_| is_replaced).map(|it| it.0.id));
        let stored = self.state.update(|state| {
            if is_replaced {
                state.ledger.forget_units(&own_units);
            }
            state.release = state.release.take().or(release);
            state.enter(view.cluster.clone());
        });
        stored.await?;
        tracing::info!("epoch {epoch}: {members} nodes, {tables} tables");
        for step in view.cluster.moving.iter().filter(|step| !old.cluster.moving.contains(step)) {
            tracing::info!("{} has begun", view.cluster.describe(step));
        }
        self.install(view).await;
        Ok(())
    }

    /// Only with the `voting` permit.
    pub(super) async fn install(&self, view: View) {
        let view = Arc::new(view);
        self.shards.install(&view).await;
        self.gossip.borrow_mut().adopt(&view.cluster, self.env.now());
        self.view.replace(view);
        self.installed.notify();
    }

    pub(super) async fn promise(
        &self,
        current: Cluster,
        ballot: Ballot,
    ) -> Result<ControlReply, NodeError> {
        let epoch = current.epoch;
        self.learn(current).await?;
        self.vote(epoch.next(), |vote| {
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
        proposal.next.validate().map_err(NodeError::BadEpoch)?;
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
