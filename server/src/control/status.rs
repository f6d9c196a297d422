//! What a node says of itself, and of the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ringkv_env::Env;
use ringkv_wire::Cluster;
use ringkv_wire::message::{Health, NodeReport, NodeStatus, Status};
use ringkv_wire::peer::{ControlReply, ControlRequest};

use super::Control;
use crate::NodeError;
use crate::units::Unit;

impl<E: Env> Control<E> {
    pub(super) async fn report(&self) -> Result<NodeReport, NodeError> {
        let mut report = self.shards.report().await.ok_or(NodeError::CoreGone)?;
        report.warnings.extend(self.trusted_time().err().map(|failure| failure.message));
        self.repairs.add_to(&mut report);
        Ok(report)
    }

    /// Healths are this node's opinion.
    pub(super) async fn status(self: &Rc<Self>) -> Status {
        let view = self.view.borrow().clone();
        let cluster = view.cluster.clone();
        let alive = cluster.members.iter().filter(|member| self.health(member.id) != Health::Down);
        let replies = self.ask_all(alive, &ControlRequest::Report);
        let mut reports = BTreeMap::new();
        while let Ok((member, reply)) = replies.recv().await {
            if let ControlReply::Report(report) = reply {
                reports.insert(member.id, report);
            }
        }
        let nodes = cluster.members.iter().map(|member| NodeStatus {
            id: member.id,
            address: member.address,
            health: self.health(member.id),
            ownership: member.ownership,
            can_stop: true,
            report: reports.remove(&member.id),
        });
        let mut nodes: Vec<_> = nodes.collect();
        let is_up = Vec::from_iter(nodes.iter().map(|node| node.report.is_some()));
        for Unit { replicas, .. } in view.units().iter() {
            let up = replicas.iter().filter(|&&member| is_up[usize::from(member)]).count();
            for member in replicas.iter().copied().map(usize::from) {
                nodes[member].can_stop &= up - usize::from(is_up[member]) > replicas.len() / 2;
            }
        }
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
    let racks = BTreeSet::from_iter(cluster.full_members().flat_map(|it| &it.placement.rack));
    if racks.len() == 2 {
        warnings.push(
            "there are two racks, and it takes three for quorums to outlive the loss of one".into(),
        );
    }
    for NodeStatus { address, health, report, .. } in nodes {
        match report {
            None if *health == Health::Down => warnings.push(format!(
                "{address} is DOWN and holds back the purge of deleted rows until it returns"
            )),
            None => warnings.push(format!("{address} does not answer")),
            Some(report) => {
                warnings.extend(report.warnings.iter().map(|text| format!("{address}: {text}")))
            }
        }
    }
    warnings
}
