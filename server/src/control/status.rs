//! What a node says of itself, and of the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::status::{Health, NodeReport, NodeStatus, Status};
use ringkv_wire::vitals::Vitals;
use ringkv_wire::{Level, Ownership};

use super::Control;
use super::moves::awaited_in;
use crate::NodeError;
use crate::view::View;

impl<E: Env> Control<E> {
    pub(super) async fn report(&self) -> Result<NodeReport, NodeError> {
        let mut report = self.shards.report().await.ok_or(NodeError::CoreGone)?;
        report.warnings.extend(self.trusted_time().err().map(|failure| failure.message));
        self.repairs.add_to(&mut report);
        self.report_moves(&mut report);
        Ok(report)
    }

    pub(super) async fn vitals(&self) -> Result<Vitals, NodeError> {
        let (view, space) = (self.view(), self.state.space().await?);
        let oldest = {
            let ledger = &self.state.get().ledger;
            let compared_at = |id| ledger.units.get(&id).map_or(ledger.since, |it| it.compared_at);
            self.own_units(&view).map(|(unit, _)| compared_at(unit.id)).min()
        };
        Ok(Vitals {
            report: self.report().await?,
            shards: self.shards.vitals().await.ok_or(NodeError::CoreGone)?,
            at: self.env.now(),
            healths: view.cluster.members.iter().map(|member| self.health(member.id)).collect(),
            repair_age: Duration::from_micros(
                oldest.map_or(0, |at| self.env.wall_micros().saturating_sub(at.0)),
            ),
            repair_interval: self.repairs.interval,
            disk_total_bytes: space.total_bytes,
            disk_free_bytes: space.free_bytes,
        })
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
        let awaited = awaited_in(&view);
        let nodes = cluster.members.iter().map(|member| NodeStatus {
            id: member.id,
            address: member.address,
            health: self.health(member.id),
            ownership: member.ownership,
            can_stop: true,
            is_awaited: awaited.contains(&member.id),
            report: reports.remove(&member.id),
        });
        let mut nodes: Vec<_> = nodes.collect();
        let is_up = Vec::from_iter(nodes.iter().map(|node| node.report.is_some()));
        for set in view.units().iter().flat_map(|unit| [&unit.replicas, &unit.next]) {
            for group in view.by_datacenter(set).values().chain([set]) {
                let up = group.iter().filter(|&&member| is_up[usize::from(member)]).count();
                for member in group.iter().copied().map(usize::from) {
                    nodes[member].can_stop &=
                        up - usize::from(is_up[member]) >= Level::Quorum.needed(group.len());
                }
            }
        }
        Status { warnings: warnings(&view, &nodes), cluster, nodes }
    }
}

fn warnings(view: &View, nodes: &[NodeStatus]) -> Vec<String> {
    let (cluster, mut warnings) = (&view.cluster, Vec::new());
    let named =
        cluster.tables.iter().flat_map(|table| table.spec.replicas.counts()).map(|it| &it.0);
    for datacenter in BTreeSet::from_iter(named.chain(cluster.datacenters())) {
        let members = Vec::from_iter(
            cluster.full_members().filter(|it| it.placement.datacenter == *datacenter),
        );
        let place = if view.has_datacenters || members.is_empty() {
            format!(" in datacenter {datacenter}")
        } else {
            String::new()
        };
        let asked = cluster.tables.iter().flat_map(|table| {
            let counts = table.spec.replicas.counts().iter().filter(|it| it.0 == *datacenter);
            counts.map(|it| (&table.spec.name, usize::from(it.1)))
        });
        if asked.clone().next().is_none() {
            warnings.push(format!(
                "no table has replicas{place}; give it some with `ringkv table alter --replicas`"
            ));
        }
        warnings.extend(asked.filter(|it| it.1 > members.len()).map(|(table, count)| {
            match members.len() {
                0 => format!("table {table} asks for {count} replicas{place}, which has no nodes; add some, or see `ringkv table alter --replicas`"),
                nodes => format!("table {table} asks for {count} replicas{place} and has {nodes}, one on each node; its quorums count only those"),
            }
        }));
        if BTreeSet::from_iter(members.iter().flat_map(|it| &it.placement.rack)).len() == 2 {
            warnings.push(format!("there are two racks{place}, and it takes three for quorums to outlive the loss of one"));
        }
    }
    for NodeStatus { address, health, ownership, report, .. } in nodes {
        match report {
            None if *ownership == Ownership::Removed => {}
            None if *health == Health::Down => warnings.push(format!(
                "{address} is DOWN and holds back the purge of deleted rows until it returns, or is removed or replaced"
            )),
            None => warnings.push(format!("{address} does not answer")),
            Some(report) => {
                warnings.extend(report.warnings.iter().map(|text| format!("{address}: {text}")))
            }
        }
    }
    warnings
}
