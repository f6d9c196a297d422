//! An operator's commands.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Admin, Answer, Failure, Health, NodeStatus, Status};
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::{Cluster, DEFAULT_TABLE};

use super::Control;
use super::change::Change;
use crate::NodeError;
use crate::error::{invalid, unavailable};
use crate::mail::ToShard;

impl<E: Env> Control<E> {
    pub(super) async fn administer(self: &Rc<Self>, command: Admin, deadline: Duration) -> Answer {
        let storage = |error: NodeError| unavailable(error.to_string());
        let outcome = match command {
            Admin::Status => return Answer::Status(Box::new(self.status().await)),
            Admin::CreateTable(spec) => self.propose(&Change::CreateTable(spec), deadline).await,
            Admin::DropTable { name } => self.drop_table(&name, deadline).await,
            Admin::Flush => self.shards.work(ToShard::Flush).await.map_err(storage),
            Admin::Compact => self.shards.work(ToShard::Compact).await.map_err(storage),
        };
        outcome.map_or_else(Answer::from, |()| Answer::Done)
    }

    async fn drop_table(self: &Rc<Self>, name: &str, deadline: Duration) -> Result<(), Failure> {
        if name == DEFAULT_TABLE {
            return Err(invalid("the default table always exists and cannot be dropped"));
        }
        let table = self.cluster().table_named(name).map_err(invalid)?.id;
        self.propose(&Change::DropTable(table), deadline).await
    }

    /// A node is HEALTHY if it answers this one now.
    async fn status(self: &Rc<Self>) -> Status {
        let cluster = self.cluster();
        let replies = self.ask_all(cluster.members.iter(), &ControlRequest::Report);
        let mut reports = BTreeMap::new();
        while let Ok((member, reply)) = replies.recv().await {
            if let ControlReply::Report(report) = reply {
                reports.insert(member.id, report);
            }
        }

        let nodes = cluster.members.iter().map(|member| {
            let report = reports.remove(&member.id);
            let health = if report.is_some() { Health::Healthy } else { Health::Down };
            NodeStatus {
                id: member.id,
                address: member.address,
                health,
                ownership: member.ownership,
                report,
            }
        });
        let nodes: Vec<_> = nodes.collect();
        Status { warnings: warnings(&cluster, &nodes), cluster, nodes }
    }
}

fn warnings(cluster: &Cluster, nodes: &[NodeStatus]) -> Vec<String> {
    let members = cluster.full_members().count();
    let short = cluster.tables.iter().filter(|table| usize::from(table.spec.replicas) > members);
    let mut warnings: Vec<_> = short
        .map(|table| {
            format!(
                "table {} asks for {} replicas and has {members}, one on each node; its quorums count only those",
                table.spec.name, table.spec.replicas
            )
        })
        .collect();
    for NodeStatus { address, report, .. } in nodes {
        match report {
            None => warnings.push(format!("{address} does not answer")),
            Some(report) => {
                warnings.extend(report.warnings.iter().map(|text| format!("{address}: {text}")))
            }
        }
    }
    warnings
}
