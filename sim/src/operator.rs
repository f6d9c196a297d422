//! Reshapes a cluster while the nemesis is at work, and sees every move through afterwards.
//!
//! It never asks for more than the promises cover: at most one node is lost for good, and then only
//! the one whose disk rots anyway.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use ringkv_client::core::Request;
use ringkv_client::{Cluster, Level, Name, NodeId, Order, Ownership, Replication, TableSpec};
use ringkv_server::Config;

use crate::{Client, Node, Path, Testbed, spread};

const NODES_MAX: usize = 6;
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_millis(1200);
const THROTTLES: [Option<u64>; 4] = [None, Some(8 << 10), Some(64 << 10), Some(64 << 20)];
const SCRATCH: &str = "scratch";

pub(crate) struct Operator<'a> {
    bed: &'a Testbed<'a>,
    /// Gives a new node its settings.
    adjust: &'a dyn Fn(&mut Config),
    /// The first node, while it may yet be lost.
    expendable: RefCell<Option<Node>>,
    lost: Cell<Option<NodeId>>,
    first: Vec<NodeId>,
    may_add_datacenter: bool,
}

impl<'a> Operator<'a> {
    pub(crate) fn new(bed: &'a Testbed<'a>, adjust: &'a dyn Fn(&mut Config)) -> Self {
        let (nodes, random) = (bed.nodes(), bed.world.random());
        let may_add_datacenter = random.one_in(3);
        let expendable = (nodes.len() >= 3 && !may_add_datacenter).then(|| nodes[0].clone()).into();
        let first = nodes.iter().map(Node::id).collect();
        Self { bed, adjust, expendable, lost: Cell::new(None), first, may_add_datacenter }
    }

    pub(crate) async fn run(&self, slowness: u32, end: Duration) {
        let (world, random) = (self.bed.world, self.bed.world.random());
        let mut client = self.bed.client();
        _ = client.order(Order::Throttle(*random.pick(&THROTTLES))).await;
        while world.now() < end {
            match client.cluster().await {
                Ok(cluster) => self.act(&client, &cluster).await,
                // Every node that it knew may have left.
                Err(_) => client = self.bed.client(),
            }
            world.sleep(spread(random, PAUSE_MIN, PAUSE_MAX) * slowness).await;
        }
    }

    async fn act(&self, client: &Client, cluster: &Cluster) {
        let (random, nodes) = (self.bed.world.random(), self.bed.nodes());
        let (member, table) = (random.pick(&cluster.members), random.pick(&cluster.tables).id);
        let order = match random.within(0..=9) {
            0 | 1 if nodes.len() < NODES_MAX => return self.add_node(cluster, None),
            2 | 3 => Order::Drain(member.id),
            4 => return self.lose_a_node(client, cluster).await,
            5 | 6 => Order::Alter {
                table,
                replicas: Some(self.draw_replicas(cluster)),
                consistency: None,
            },
            7 if !cluster.moving.is_empty() => {
                let aborted =
                    client.order(Order::Abort(random.pick(&cluster.moving).clone())).await;
                return self.bed.paths.add(Path::MoveAborted, aborted.is_ok().into());
            }
            8 if self.bed.paths.count(Path::AddressChanged) == 0 && self.first.len() > 1 => {
                // Only one, since others must be able to find it or be found by it.
                let node = random.pick(&nodes);
                self.bed.paths.add(Path::AddressChanged, 1);
                node.kill();
                node.change_address();
                return node.start();
            }
            9 => {
                let spec = TableSpec {
                    replicas: self.draw_replicas(cluster),
                    consistency: Level::One,
                    ..TableSpec::new(SCRATCH)
                };
                let exists = cluster.table_named(SCRATCH).is_ok();
                _ = client
                    .call(if exists {
                        Request::DropTable(SCRATCH)
                    } else {
                        Request::CreateTable(&spec)
                    })
                    .await;
                return;
            }
            _ => Order::Throttle(*random.pick(&THROTTLES)),
        };
        let is_alter = matches!(order, Order::Alter { .. });
        let is_agreed = client.order(order).await.is_ok();
        self.bed.paths.add(Path::ReplicasAltered, (is_alter && is_agreed).into());
    }

    /// Never one alone in the first datacenter, which could not outlive the rot.
    fn draw_replicas(&self, cluster: &Cluster) -> Replication {
        let random = self.bed.world.random();
        let count = |(rank, name): (usize, &Name)| {
            (
                name.clone(),
                if rank == 0 { random.within(2..=4) } else { random.within(0..=3) } as u8,
            )
        };
        Replication::Per(cluster.datacenters().into_iter().enumerate().map(count).collect())
    }

    fn add_node(&self, cluster: &Cluster, replaces: Option<NodeId>) {
        let (random, nodes) = (self.bed.world.random(), self.bed.nodes());
        let members = Vec::from_iter(
            nodes.iter().filter(|node| cluster.full_members().any(|it| it.id == node.last_id())),
        );
        if members.is_empty() {
            return;
        }
        let node = self.bed.add_node(Some(*random.pick(&members)));
        let is_far = self.may_add_datacenter && random.one_in(2);
        let mut config = node.config();
        (self.adjust)(&mut config);
        config.datacenter = if is_far { "dc2" } else { "dc1" }.parse().ok();
        config.join.iter_mut().for_each(|join| join.replaces = replaces.map(|old| old.to_string()));
        drop(config);
        node.start();
    }

    async fn lose_a_node(&self, client: &Client, cluster: &Cluster) {
        let Some(node) = self.expendable.take() else { return };
        // A majority must be left once the drains have ended.
        if cluster.members.iter().filter(|it| it.ownership == Ownership::Member).count() < 3 {
            return;
        }
        self.bed.retire(&node);
        node.power_cut();
        self.lost.set(Some(node.id()));
        match self.bed.world.random().one_in(2) {
            true => self.add_node(cluster, Some(node.id())),
            false => _ = client.order(Order::Remove { node: node.id(), force: false }).await,
        }
    }

    /// For when the faults have ended. Afterwards the testbed's nodes are the cluster's members.
    pub(crate) async fn settle(&self, patience: Duration) -> Result<(), String> {
        let look = async || {
            let client = self.bed.client();
            let cluster = client.cluster().await.map_err(|error| error.to_string())?;
            if cluster.throttle.is_some() {
                _ = client.order(Order::Throttle(None)).await;
            }
            let is_idle = |node| {
                cluster.member(node).is_some()
                    && cluster.moves().all(|it| it.casualty() != Some(node))
            };
            if let Some(node) = self.lost.get().filter(|&node| is_idle(node)) {
                _ = client.order(Order::Remove { node, force: false }).await;
            }
            for node in self.bed.nodes() {
                let is_member =
                    cluster.members.iter().any(|member| member.address == node.address());
                match node.exit() {
                    Some(_) if cluster.is_removed(node.last_id()) => self.bed.retire(&node),
                    Some(Err(error)) if !is_member && error.contains("cannot join") => {
                        self.bed.retire(&node)
                    }
                    _ => node.start(),
                }
            }
            let cluster = client.settled().await?;
            let (nodes, members) = (self.bed.nodes(), cluster.members.len());
            let are_members = nodes.len() == members
                && nodes.iter().all(|it| cluster.member(it.last_id()).is_some());
            are_members
                .then_some(cluster)
                .ok_or(format!("{} nodes run for {members} members", nodes.len()))
        };
        let cluster = self.bed.eventually(patience, look).await?;
        self.count(&cluster).await;
        Ok(())
    }

    async fn count(&self, cluster: &Cluster) {
        let paths = &self.bed.paths;
        for member in cluster.members.iter().filter(|member| !self.first.contains(&member.id)) {
            paths.add(
                if member.seat == member.id { Path::NodeJoined } else { Path::NodeReplaced },
                1,
            );
        }
        for &node in &cluster.removed {
            let is_replaced = cluster.members.iter().any(|member| member.seat == node);
            paths.add(
                if Some(node) == self.lost.get() { Path::NodeRemoved } else { Path::NodeDrained },
                (!is_replaced).into(),
            );
        }
        paths.add(
            Path::SecondDatacenter,
            cluster.tables.iter().any(|it| it.spec.replicas.counts().len() > 1).into(),
        );
        paths.add(
            Path::RowStreamed,
            (self.bed.client().total(|it| it.streamed_bytes).await > 0).into(),
        );
    }
}
