//! A member's side of a join. It only has the joiner admitted; the move does the rest.

use std::rc::Rc;

use ringkv_env::Env;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::ControlReply;
use ringkv_wire::{Member, NodeId};

use super::Control;
use super::change::Change;
use super::proposer::STEP_TIMEOUT;

impl<E: Env> Control<E> {
    /// `Invalid` is final: the joiner is no member, and this attempt will not make it one.
    pub(super) async fn sponsor(
        self: &Rc<Self>,
        joiner: Member,
        replaces: Option<NodeId>,
    ) -> Result<ControlReply, Failure> {
        self.compare_epochs(self.view().cluster.full_members().filter(|it| self.is_up(it.id)))
            .await;
        if self.view().cluster.member(joiner.id).is_none() {
            if let Some(old) = replaces {
                self.require_dead(old).await?;
            }
            self.propose(&Change::Admit { joiner, replaces }, self.env.now() + STEP_TIMEOUT)
                .await?;
        }
        Ok(ControlReply::Admitted(self.cluster(), self.state.get().ledger.floors.closed))
    }
}
