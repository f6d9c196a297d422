//! A member's side of a join. No data is moved, so only an empty cluster can grow:
//!
//! 1. See that every member is empty, so that a join that cannot succeed disturbs nothing.
//! 2. Admit the joiner. In that epoch an empty shard refuses all requests, so it stays empty.
//! 3. See that every member is in that epoch and is still empty.
//! 4. Promote the joiner in the very next epoch, or else dismiss it.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::{Epoch, Member};

use super::Control;
use super::change::{Change, check_joiner};
use crate::error::{invalid, unavailable};

pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(3);

impl<E: Env> Control<E> {
    /// `Invalid` is final: the joiner is no member, and this attempt will not make it one.
    pub(super) async fn sponsor(self: &Rc<Self>, joiner: Member) -> ControlReply {
        let _turn = self.sponsoring.take(1).await;
        let outcome = self.bring_in(&joiner).await;
        let cluster = self.cluster();
        match outcome {
            Err(failure) if cluster.full_members().all(|member| member.id != joiner.id) => {
                ControlReply::Failed(failure)
            }
            _ => ControlReply::Decided(cluster),
        }
    }

    async fn bring_in(self: &Rc<Self>, joiner: &Member) -> Result<(), Failure> {
        let step = async |change| self.propose(&change, self.env.now() + STEP_TIMEOUT).await;
        check_joiner(&self.cluster(), joiner)?;
        if self.cluster().member(joiner.id).is_none() {
            self.see_all_empty().await?;
            step(Change::Admit(joiner.clone())).await?;
        }
        if self.cluster().joiner().is_none_or(|member| member.id != joiner.id) {
            return Err(unavailable("the cluster changed meanwhile"));
        }
        match self.see_all_empty().await {
            Ok(seen_empty_in) => step(Change::Promote { joiner: joiner.id, seen_empty_in }).await,
            Err(failure) => {
                step(Change::Dismiss { joiner: joiner.id }).await?;
                Err(failure)
            }
        }
    }

    /// The epoch in which every full member was seen to hold nothing.
    async fn see_all_empty(self: &Rc<Self>) -> Result<Epoch, Failure> {
        self.compare_epochs(self.cluster().full_members()).await;
        let cluster = self.cluster();
        let reports = self.ask_all(cluster.full_members(), &ControlRequest::Report);
        let (mut reported, mut holds_data) = (0, false);
        while let Ok((_, reply)) = reports.recv().await {
            match reply {
                ControlReply::Report(report) if report.epoch == cluster.epoch => {
                    reported += 1;
                    holds_data |= report.holds_data;
                }
                ControlReply::Failed(failure) => {
                    return Err(unavailable(format!(
                        "every member must be up for a join: {failure}"
                    )));
                }
                _ => {}
            }
        }
        if reported < cluster.full_members().count() {
            return Err(unavailable("the cluster changed meanwhile"));
        }
        if holds_data {
            return Err(invalid(
                "it holds data, and this version cannot move data to a new node; start all of a cluster's nodes before its first write",
            ));
        }
        Ok(cluster.epoch)
    }
}
