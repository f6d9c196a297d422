//! A world with nodes and clients in it.

use std::cell::RefCell;

use futures_util::future::join_all;
use ringkv_server::Config;
use ringkv_sim_world::World;

use crate::{Client, Node, Paths, Probe};

pub struct Testbed<'a> {
    pub world: &'a World,
    pub paths: Paths,
    nodes: RefCell<Vec<Node>>,
}

impl<'a> Testbed<'a> {
    pub fn new(world: &'a World) -> Self {
        Self { world, paths: Paths::default(), nodes: RefCell::default() }
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.nodes.borrow().clone()
    }

    /// A node with one to three shards that is not started. It will found a cluster, unless it is
    /// given one to join.
    pub fn add_node(&self, sponsor: Option<&Node>) -> Node {
        let node = Node::new(self.world.add_machine(), self.draw_shards());
        node.config().join = sponsor.map(Node::invitation);
        self.nodes.borrow_mut().push(node.clone());
        node
    }

    /// The node is no longer one of [`Testbed::nodes`], and nothing will start it again.
    pub fn retire(&self, node: &Node) {
        node.retire();
        self.nodes.borrow_mut().retain(|other| other.address() != node.address());
    }

    pub(crate) fn draw_shards(&self) -> u16 {
        self.world.random().within(1..=3) as u16
    }

    /// A new cluster, whose founder is joined by all the other nodes at once.
    pub async fn form(&self, count: usize) -> Vec<Node> {
        self.form_with(count, |_| ()).await
    }

    pub async fn form_with(&self, count: usize, adjust: impl Fn(&mut Config)) -> Vec<Node> {
        let add = |sponsor| {
            let node = self.add_node(sponsor);
            adjust(&mut node.config());
            node
        };
        let founder = add(None);
        founder.serve().await.expect("a node can found a cluster");
        let joiners = (1..count).map(|_| add(Some(&founder)));
        let nodes: Vec<_> = [founder.clone()].into_iter().chain(joiners).collect();
        for joined in join_all(nodes.iter().map(Node::serve)).await {
            joined.expect("a node can join an empty cluster");
        }
        nodes
    }

    /// A client on a machine of its own, that knows every node's address.
    pub fn client(&self) -> Client {
        self.client_of(&self.nodes())
    }

    /// Its datacenter is that of the first.
    pub fn client_of(&self, nodes: &[Node]) -> Client {
        let seeds = nodes.iter().map(Node::address).collect();
        Client::new(self.world.add_machine(), seeds, self.paths.clone())
    }

    pub async fn probe(&self, node: &Node) -> Probe {
        Probe::open(&self.world.add_machine().core(), node.address()).await.expect("it serves")
    }

    /// Ends all faults of links, drives and processes.
    pub fn end_faults(&self) {
        self.world.network().heal_all();
        for node in self.nodes() {
            node.machine().drive().heal();
            node.machine().resume();
            node.start();
        }
    }

    /// Ends all faults, and waits until every node serves.
    pub async fn heal(&self) {
        self.end_faults();
        let revive = async |node: Node| {
            // A start that was under way may already have met a failing disk.
            if node.serve().await.is_err() {
                node.serve().await.expect("a node starts once all is healed");
            }
        };
        join_all(self.nodes().into_iter().map(revive)).await;
    }
}
