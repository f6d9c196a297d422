//! The cluster as last described, and how a newer description is taken in.

use std::collections::BTreeMap;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringkv_wire::{Cluster, DEFAULT_TABLE, Name, Ring, Table, TableId};

use super::node::{Health, Node};
use super::{Core, Now};

pub(super) struct Topology {
    pub(super) cluster: Arc<Cluster>,
    pub(super) ring: Ring,
    tables: BTreeMap<String, TableId>,
}

impl Topology {
    fn new(cluster: Cluster) -> Self {
        let tables =
            cluster.tables.iter().map(|table| (table.spec.name.clone(), table.id)).collect();
        Self { ring: Ring::new(&cluster), tables, cluster: Arc::new(cluster) }
    }

    #[inline]
    pub(super) fn table(&self, name: &str) -> Option<&Table> {
        match name {
            // It is made with the cluster, and cannot be dropped.
            DEFAULT_TABLE => self.cluster.tables.first(),
            _ => self.cluster.table(*self.tables.get(name)?),
        }
    }
}

impl<T> Core<T> {
    /// The nodes before this index are members or have just left, and the rest are seeds.
    pub(super) fn member_count(&self) -> usize {
        self.nodes.len() - self.config.seeds.len()
    }

    /// Takes in a description if it is news. It may close links and renumber nodes.
    pub(super) fn adopt(&mut self, now: Now, cluster: Cluster) {
        if self.cluster().is_some_and(|ours| ours.id != cluster.id || ours.epoch >= cluster.epoch) {
            return;
        }
        // A drained node still answers what it was asked, which would otherwise end as unknown.
        let removed = |node: &Node| node.id.is_some_and(|id| cluster.member(id).is_none());
        let links = self.nodes.iter().filter(|node| removed(node)).flat_map(|node| &node.links);
        for link in links
            .flatten()
            .copied()
            .filter(|&link| self.links[link].unanswered == 0)
            .collect::<Vec<_>>()
        {
            self.drop_link(now, link);
        }

        let seeds = self.nodes.split_off(self.member_count());
        let mut known: BTreeMap<_, _> =
            mem::take(&mut self.nodes).into_iter().map(|node| (node.id, node)).collect();
        for member in &cluster.members {
            let id = Some(member.id);
            let mut node = known.remove(&id).unwrap_or_else(|| Node::new(id, member.address));
            if mem::replace(&mut node.address, member.address) != member.address {
                node.seed_address = None;
            }
            self.nodes.push(node);
        }
        let answering = known.into_values().filter(|node| node.links.iter().any(Option::is_some));
        self.nodes.extend(answering.map(|node| Node { has_left: true, ..node }));
        self.nodes.extend(seeds);
        for (index, node) in self.nodes.iter().enumerate() {
            node.links.iter().flatten().for_each(|&link| self.links[link].node = index);
        }
        let is_there =
            |name: &Name| cluster.members.iter().any(|it| it.placement.datacenter == *name);
        let guess = || {
            let at =
                |seed: &SocketAddr| cluster.members.iter().find(|member| member.address == *seed);
            let answered =
                self.links.iter().find_map(|(_, link)| cluster.member(link.welcome.as_ref()?.node));
            self.config
                .seeds
                .iter()
                .find_map(at)
                .or(answered)
                .map(|member| member.placement.datacenter.clone())
        };
        self.datacenter = self
            .config
            .datacenter
            .clone()
            .or(self.datacenter.clone().filter(is_there))
            .or_else(guess);
        for (node, member) in self.nodes.iter_mut().zip(&cluster.members) {
            node.is_near =
                self.datacenter.as_ref().is_none_or(|own| *own == member.placement.datacenter);
        }
        self.topology = Some(Topology::new(cluster));
        self.stir(now);
    }

    /// Hands a seed's link to the member that turned out to be at its other end.
    pub(super) fn promote_seed_link(&mut self, now: Now, index: usize) {
        let link = &self.links[index];
        let (seed, address) = (link.node, link.address);
        let welcome = link.welcome.clone().expect("it has answered a request");
        if self.cluster().is_some_and(|cluster| cluster.id != welcome.cluster) {
            return self.fail_link(now, index, Health::Down, OTHER_CLUSTER);
        }
        self.nodes[seed].health = Health::Up;
        self.nodes[seed].failures = 0;
        let Some(member) = self.nodes.iter().position(|node| node.id == Some(welcome.node)) else {
            return self.drop_link(now, index);
        };
        let latency = self.nodes[seed].cost_nanos;
        let node = &mut self.nodes[member];
        node.seed_address = Some(address).filter(|&address| address != node.address);
        // A link that is already there and greeted may carry attempts. Any other is only a dial.
        match node.links[0] {
            Some(other) if self.links[other].welcome.is_some() => {
                return self.drop_link(now, index);
            }
            Some(other) => self.drop_link(now, other),
            None => {}
        }
        self.nodes[seed].links[0] = None;
        self.links[index].node = member;
        let node = &mut self.nodes[member];
        node.links[0] = Some(index);
        node.set_shards(welcome.shards);
        node.record_greeting(Duration::from_nanos(latency));
        self.revive(now, member);
    }
}

pub(super) const OTHER_CLUSTER: &str =
    "it belongs to another cluster than the one this client first reached";
