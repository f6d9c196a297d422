//! This shard's way to every other shard in the cluster, its own node's included.
//!
//! It owns the links and their tasks, calls `transport`, and answers through `outcome`.

mod link;
mod peer;

use std::iter::zip;
use std::rc::Rc;
use std::sync::Arc;

use ringkv_env::{Env, Tasks};
use ringkv_wire::status::Health;
use ringkv_wire::vitals::PeerVitals;
use ringkv_wire::{Name, NodeId};

use self::peer::Peer;
use crate::transport::Identity;
use crate::view::{MemberIndex, View};

/// What all of a shard's links share.
pub(super) struct Dialler<E> {
    env: E,
    identity: Identity,
    datacenter: Name,
    tasks: Tasks,
    /// The bound on one link's unsent bytes.
    link_bytes_max: usize,
}

impl<E> Dialler<E> {
    pub(super) fn new(
        env: E,
        identity: Identity,
        datacenter: Name,
        queue_bytes_max: usize,
    ) -> Rc<Self> {
        // One frozen peer must leave most of the shard's room for unsent bytes to the others.
        Rc::new(Self {
            env,
            identity,
            datacenter,
            tasks: Tasks::default(),
            link_bytes_max: queue_bytes_max / 3,
        })
    }
}

/// An epoch, with a peer for each of its members.
pub(super) struct Routes<E: Env> {
    pub(super) view: Arc<View>,
    /// This node's place among the members.
    pub(super) me: Option<MemberIndex>,
    peers: Vec<Rc<Peer<E>>>,
    dialler: Rc<Dialler<E>>,
}

impl<E: Env> Routes<E> {
    pub(super) fn new(dialler: Rc<Dialler<E>>, view: Arc<View>) -> Self {
        Self::reusing(&[], dialler, view)
    }

    /// The routes of a later epoch, which keep the links that still lead to the right place.
    pub(super) fn advance(&self, view: Arc<View>) -> Self {
        Self::reusing(&self.peers, self.dialler.clone(), view)
    }

    fn reusing(known: &[Rc<Peer<E>>], dialler: Rc<Dialler<E>>, view: Arc<View>) -> Self {
        let members = &view.cluster.members;
        let me = view.place_of(dialler.identity.node);
        let peers = members.iter().map(|member| {
            let reused = known.iter().find(|peer| peer.leads_to(member)).cloned();
            reused.unwrap_or_else(|| Peer::new(dialler.clone(), member.clone()))
        });
        Self { me, peers: peers.collect(), dialler, view }
    }

    pub(super) fn datacenter(&self) -> &Name {
        &self.dialler.datacenter
    }

    #[inline]
    pub(super) fn is_remote(&self, member: MemberIndex) -> bool {
        self.view.has_datacenters && self.datacenter() != self.view.cluster.datacenter_of(member)
    }

    pub(super) fn identity(&self) -> &Identity {
        &self.dialler.identity
    }

    pub(super) fn node(&self) -> NodeId {
        self.dialler.identity.node
    }

    #[inline]
    pub(super) fn peer(&self, member: MemberIndex) -> &Rc<Peer<E>> {
        &self.peers[usize::from(member)]
    }

    /// A list from another epoch is used as far as it fits. The next will soon come.
    pub(super) fn set_healths(&self, healths: &[(NodeId, Health)]) {
        for ((peer, member), &(id, health)) in
            zip(zip(&self.peers, &self.view.cluster.members), healths)
        {
            if member.id == id {
                peer.health.set(health);
            }
        }
    }

    pub(super) fn peer_vitals(&self) -> Vec<PeerVitals> {
        let others = (0..self.peers.len() as MemberIndex).filter(|&member| Some(member) != self.me);
        let vitals = |member| PeerVitals {
            address: self.view.member(member).address,
            is_remote: self.is_remote(member),
            calls: self.peer(member).call_times.borrow().clone(),
        };
        others.map(vitals).collect()
    }

    pub(super) fn link_tasks(&self) -> &Tasks {
        &self.dialler.tasks
    }
}
