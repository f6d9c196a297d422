//! An operator's commands.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Admin, Answer, Failure};
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::status::Health;
use ringkv_wire::{DEFAULT_TABLE, GrantId, Level, NodeId, Order, Ownership};

use super::Control;
use super::change::Change;
use crate::error::{invalid, unavailable, unknown};
use crate::mail::Duty;
use crate::transport::Bearer;

impl<E: Env> Control<E> {
    pub(super) async fn administer(self: &Rc<Self>, command: Admin, deadline: Duration) -> Answer {
        let outcome = match command {
            Admin::Status => return Answer::Status(Box::new(self.status().await)),
            Admin::Vitals => match self.vitals().await {
                Ok(vitals) => return Answer::Vitals(vitals.into()),
                Err(error) => Err(error.into()),
            },
            Admin::CreateTable(spec) => self.propose(&Change::CreateTable(spec), deadline).await,
            Admin::DropTable { name } => self.drop_table(&name, deadline).await,
            Admin::Order(order) => self.obey(order, deadline).await,
            Admin::Grant(grant) => {
                let token =
                    Answer::Token(self.identity.secret.token(Bearer::Client(grant.id)).into());
                return self
                    .propose(&Change::Grant(grant), deadline)
                    .await
                    .map_or_else(Answer::from, |()| token);
            }
            Admin::Revoke(id) => self.revoke(id, deadline).await,
            Admin::AcceptLoss => self.accept_loss().await,
            Admin::Flush => self.shards.work(Duty::Flush).await.map(drop).map_err(Into::into),
            Admin::Compact => self.shards.work(Duty::Compact).await.map(drop).map_err(Into::into),
            Admin::Repair => return Answer::Repaired(Box::new(self.repair_own_share().await)),
        };
        outcome.map_or_else(Answer::from, |()| Answer::Done)
    }

    async fn obey(self: &Rc<Self>, order: Order, deadline: Duration) -> Result<(), Failure> {
        if let Order::Remove { node, force } = order {
            self.require_dead(node).await?;
            if force && !self.reaches_majority().await {
                return self.decree(&Change::Order(order)).await;
            }
        }
        if let Order::Drain(node) = order
            && let Some(member) = self.view().cluster.member(node)
            && member.ownership == Ownership::Member
            && self.health(node) == Health::Down
        {
            return Err(invalid(format!(
                "{} is DOWN, and only a running node can hand over its rows; start it, or else use `ringkv node remove` or `ringkv serve --replace`",
                member.address
            )));
        }
        self.propose(&Change::Order(order), deadline).await
    }

    async fn reaches_majority(self: &Rc<Self>) -> bool {
        let answered = self.compare_epochs(self.view().cluster.full_members()).await;
        answered >= Level::Quorum.needed(self.view().cluster.full_members().count())
    }

    /// A full member that can hand over its rows must do so.
    pub(super) async fn require_dead(self: &Rc<Self>, node: NodeId) -> Result<(), Failure> {
        let view = self.view();
        let member = view.cluster.full_members().filter(|member| member.id == node);
        match self.ask_all(member, &ControlRequest::Compare(view.cluster.epoch)).recv().await {
            Ok((member, ControlReply::At(_) | ControlReply::Decided(_))) => Err(invalid(format!(
                "{} is running, and only a dead node is removed or replaced; use `ringkv node drain`, or stop it first",
                member.address
            ))),
            _ => Ok(()),
        }
    }

    async fn revoke(self: &Rc<Self>, id: GrantId, deadline: Duration) -> Result<(), Failure> {
        // A node that is behind must not call a live token unknown.
        if !self.reaches_majority().await {
            return Err(unavailable("a token is revoked only with a majority of the nodes"));
        }
        let is_live = self.view().cluster.grant(id).is_some();
        if is_live {
            self.propose(&Change::Revoke(id), deadline).await?;
        }
        let view = self.view();
        let lesson = ControlRequest::Learn(view.cluster.clone());
        let members = view.cluster.members.iter().filter(|it| it.ownership != Ownership::Removed);
        let (replies, mut silent) = (self.ask_all(members, &lesson), Vec::new());
        while let Ok((member, reply)) = replies.recv().await {
            if !matches!(reply, ControlReply::At(_)) {
                silent.push(member.address.to_string());
            }
        }
        let state = if is_live { "is revoked" } else { "is revoked or never existed" };
        match silent.join(", ") {
            silent if !silent.is_empty() => Err(unknown(format!(
                "token {id} {state}, but {silent} could not be told, and may take it until back in touch; stop any that still runs"
            ))),
            _ if is_live => Ok(()),
            _ => Err(invalid(format!("there is no token {id}; see `ringkv token list`"))),
        }
    }

    async fn drop_table(self: &Rc<Self>, name: &str, deadline: Duration) -> Result<(), Failure> {
        if name == DEFAULT_TABLE {
            return Err(invalid("the default table always exists and cannot be dropped"));
        }
        let table = self.cluster().table_named(name).map_err(invalid)?.id;
        self.propose(&Change::DropTable(table), deadline).await
    }
}
