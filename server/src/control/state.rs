//! The file that makes a directory a node: its identity, its last epoch, its vote on the next,
//! and how far repairs have come.

use std::cell::{Ref, RefCell};
use std::io;
use std::path::{Path, PathBuf};

use ringkv_env::{Budget, Disk, sealed};
use ringkv_wire::peer::{Ballot, Proposal};
use ringkv_wire::{Cluster, Member, NodeId, Ownership, Placement};

use super::addresses::Addresses;
use super::ledger::Ledger;
use crate::transport::Identity;
use crate::{NodeError, Secret};

/// A directory that has this file belongs to a node.
pub const STATE_FILE: &str = "node.state";
const FORMAT: sealed::Format = sealed::Format { magic: *b"RKVNODE\0", version: 1 };

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct State {
    pub(super) node: NodeId,
    pub(super) secret: Secret,
    pub(super) addresses: Addresses,
    pub(super) placement: Placement,
    /// From when the shards' directories exist. Their absence is then a loss, not a fresh start.
    pub(super) has_storage: bool,
    pub(super) cluster: Cluster,
    pub(super) vote: Vote,
    pub(super) ledger: Ledger,
}

/// What this node has told proposers about the epoch after `State::cluster`.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Vote {
    pub(super) promised: Ballot,
    pub(super) accepted: Option<Proposal>,
}

impl State {
    pub(super) fn identity(&self) -> Identity {
        Identity { cluster: self.cluster.id, node: self.node, secret: self.secret.clone() }
    }

    pub(super) fn enter(&mut self, cluster: Cluster) {
        if cluster.placement_epoch != self.cluster.placement_epoch {
            self.ledger.units.clear();
        }
        (self.cluster, self.vote) = (cluster, Vote::default());
    }

    pub(super) fn is_full_member(&self) -> bool {
        self.cluster.full_members().any(|member| member.id == self.node)
    }
}

pub(super) fn as_member(id: NodeId, addresses: &Addresses, placement: &Placement) -> Member {
    let Addresses { advertise: address, peer_advertise: peer_address, .. } = *addresses;
    Member { id, address, peer_address, ownership: Ownership::Member, placement: placement.clone() }
}

/// Shows only what has been synced.
pub(super) struct StateFile<D> {
    disk: D,
    path: PathBuf,
    state: RefCell<State>,
    storing: Budget,
}

pub(super) fn path_in(dir: &Path) -> PathBuf {
    dir.join(STATE_FILE)
}

impl<D: Disk> StateFile<D> {
    pub(super) async fn load(disk: &D, dir: &Path) -> Result<Option<State>, NodeError> {
        let path = path_in(dir);
        let read = async {
            let payload = sealed::load(disk, &path, FORMAT).await?;
            io::Result::Ok(payload.map(|payload| serde_json::from_slice(&payload)).transpose()?)
        };
        read.await.map_err(|source| NodeError::StateUnreadable { path: path.clone(), source })
    }

    /// A state that `is_stored` takes no new space, so a node can start on a full disk. The rename
    /// that put it there may not be synced yet.
    pub(super) async fn create(
        disk: D,
        dir: &Path,
        state: State,
        is_stored: bool,
    ) -> Result<Self, NodeError> {
        let file =
            Self { disk, path: path_in(dir), state: RefCell::new(state), storing: Budget::new(1) };
        match is_stored {
            true => file.named(file.disk.sync_dir(dir).await)?,
            false => file.update(|_| {}).await?,
        }
        Ok(file)
    }

    pub(super) fn get(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    pub(super) async fn update(&self, change: impl FnOnce(&mut State)) -> Result<(), NodeError> {
        let _storing = self.storing.take(1).await;
        let mut state = self.get().clone();
        change(&mut state);
        let payload = serde_json::to_vec(&state).expect("the state has only string keys");
        self.named(sealed::store(&self.disk, &self.path, FORMAT, &payload).await)?;
        self.state.replace(state);
        Ok(())
    }

    /// Makes the directory a new one again.
    pub(super) async fn remove(&self) -> Result<(), NodeError> {
        self.named(self.disk.remove(&self.path).await)
    }

    fn named(&self, result: io::Result<()>) -> Result<(), NodeError> {
        result.map_err(|source| NodeError::File { path: self.path.clone(), source })
    }
}
