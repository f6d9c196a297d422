//! This node's own place in the cluster: arriving, changing address, and leaving.

use std::rc::Rc;
use std::time::Duration;

use async_channel::Sender;
use ringkv_env::Env;
use ringkv_wire::peer::ControlRequest;
use ringkv_wire::{Level, Member, Ownership};

use super::change::Change;
use super::proposer::STEP_TIMEOUT;
use super::{Control, Ready};
use crate::NodeError;

const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A drained node's answers tell busy clients of the new epoch within this time.
const LINGER: Duration = Duration::from_secs(1);
/// How long a drained node goes on delivering ordinary hints. Repair sees to the rest.
const HINTS_PATIENCE: Duration = Duration::from_secs(30);

impl<E: Env> Control<E> {
    fn own_member(&self) -> Option<Member> {
        self.view().cluster.member(self.identity.node).cloned()
    }

    /// Announces the node once it is a full member, by the newest epoch that it can find.
    pub(super) async fn arrive(self: Rc<Self>, announce: Sender<Ready>, ready: Ready) {
        let view = self.view();
        // A joiner has just been told, and other joiners may not be listening yet.
        if view.cluster.full_members().any(|member| member.id == ready.node) {
            self.compare_epochs(view.cluster.full_members()).await;
        }
        if self.identity.lineage.get().is_old_copy {
            return;
        }
        if !self.claim_addresses().await {
            let this = self.clone();
            self.spawn(async move {
                while !this.claim_addresses().await {
                    this.env.sleep(STEP_TIMEOUT).await;
                }
            });
        }
        let is_full = || self.view().cluster.full_members().any(|member| member.id == ready.node);
        self.installed.wait_until(is_full).await;
        _ = announce.try_send(ready);
    }

    /// Says whether the cluster now knows where this node is.
    async fn claim_addresses(self: &Rc<Self>) -> bool {
        let me = self.state.get().as_member();
        if self.own_member().is_none_or(|known| {
            (known.address, known.peer_address) == (me.address, me.peer_address)
        }) {
            return true;
        }
        let claimed = self.propose(&Change::Readdress(me), self.env.now() + STEP_TIMEOUT).await;
        claimed
            .inspect_err(|failure| {
                tracing::warn!("others cannot learn this node's new address yet: {failure}")
            })
            .is_ok()
    }

    /// Returns when this node is no longer a member, and may exit.
    pub(super) async fn depart(self: &Rc<Self>) -> Result<(), NodeError> {
        let mut last = None;
        let is_out = || {
            last = self.own_member().map(|me| me.ownership).or(last);
            self.own_member().is_none_or(|me| me.ownership == Ownership::Removed)
        };
        self.installed.wait_until(is_out).await;
        if !self.view().cluster.is_removed(self.identity.node) {
            return Err(NodeError::JoinAborted);
        } else if last != Some(Ownership::Draining) {
            return Err(NodeError::Removed);
        }

        // Until a majority has stored the epoch without it, deciding that epoch may need its vote.
        let needed = || Level::Quorum.needed(self.view().cluster.full_members().count());
        while self.compare_epochs(self.view().cluster.full_members()).await < needed() {
            self.env.sleep(RETRY_PAUSE).await;
        }
        self.env.sleep(LINGER).await;
        let deadline = self.env.now() + HINTS_PATIENCE;
        let is_owed = |member: &&Member| {
            self.needs.borrow().owed.contains(&member.id) && self.is_up(member.id)
        };
        while self.pulse().await.is_ok()
            && self.view().cluster.members.iter().any(|it| is_owed(&it))
            && self.env.now() < deadline
        {
            self.env.sleep(RETRY_PAUSE).await;
        }
        let (view, needs) = (self.view(), self.needs.take());
        let behind = view
            .cluster
            .members
            .iter()
            .filter(|it| needs.owed.contains(&it.id) || needs.missed.contains(&it.id));
        let told = self.ask_all(behind, &ControlRequest::Missed);
        while told.recv().await.is_ok() {}
        tracing::info!("this node has been drained, and its directory may be deleted");
        Ok(())
    }
}
