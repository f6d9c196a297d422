//! The file that makes a directory a node: its identity, its last epoch, its vote on the next,
//! and how far repairs and moves have come.

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ringkv_env::{Budget, Disk, Space, sealed};
use ringkv_wire::peer::{Ballot, Proposal};
use ringkv_wire::{Cluster, Epoch, Member, Move, NodeId, Placement, TableId, Tokens, UnitId};

use super::addresses::Addresses;
use super::ledger::Ledger;
use crate::lineage::Lineage;
use crate::transport::Identity;
use crate::view::View;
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
    #[serde(default)]
    pub(super) lineage: Lineage,
    /// Until it is admitted: the member whose place it asks for.
    pub(super) replaces: Option<NodeId>,
    pub(super) moved: Moved,
    pub(super) release: Option<Release>,
}

/// How far this node has come with its part in some moves.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct Moved {
    pub(super) placement_epoch: Epoch,
    pub(super) moving: Vec<Move>,
    /// By class of tables. It only saves work, since a comparison follows.
    pub(super) copied: BTreeMap<TableId, Vec<Tokens>>,
    pub(super) finished: BTreeSet<UnitId>,
}

/// Slices that this node has given up, and may still hold rows of.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Release {
    pub(super) keeps_as_in: Cluster,
    pub(super) tokens: Vec<Tokens>,
}

/// What this node has told proposers about the epoch after `State::cluster`.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Vote {
    pub(super) promised: Ballot,
    pub(super) accepted: Option<Proposal>,
}

impl State {
    fn decode(payload: &[u8]) -> io::Result<Self> {
        let state: Self = serde_json::from_slice(payload)?;
        let accepted = state.vote.accepted.iter().map(|proposal| &proposal.next);
        let kept = state.release.iter().map(|release| &release.keeps_as_in);
        for cluster in accepted.chain(kept).chain([&state.cluster]) {
            cluster.validate().map_err(io::Error::other)?;
        }
        Ok(state)
    }

    pub(super) fn identity(&self) -> Identity {
        let identity =
            Identity::new(self.cluster.id, self.node, &self.secret, self.addresses.is_secure);
        *identity.lineage.get() = self.lineage.clone();
        identity
    }

    pub(super) fn enter(&mut self, cluster: Cluster) {
        (self.cluster, self.vote) = (cluster, Vote::default());
    }

    pub(super) fn as_member(&self) -> Member {
        as_member(self.node, &self.addresses, &self.placement)
    }

    pub(super) fn view(&self) -> View {
        let mut view = View::new(self.cluster.clone());
        view.releasing = self.release.as_ref().map(Release::view);
        view
    }
}

impl Release {
    /// `None` if the node gives nothing up.
    pub(super) fn between(node: NodeId, old: &View, new: &View) -> Option<Self> {
        let tokens = old.given_up(node, new);
        (!tokens.is_empty()).then(|| Self { keeps_as_in: new.cluster.clone(), tokens })
    }

    pub(super) fn view(&self) -> Arc<View> {
        View::new(self.keeps_as_in.clone()).into()
    }
}

pub(super) fn as_member(id: NodeId, addresses: &Addresses, placement: &Placement) -> Member {
    Member {
        placement: placement.clone(),
        ..Member::new(id, addresses.advertise, addresses.peer_advertise)
    }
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
            payload.as_deref().map(State::decode).transpose()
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

    pub(super) async fn space(&self) -> Result<Space, NodeError> {
        self.named(self.disk.space(self.path.parent().unwrap_or(&self.path)).await)
    }

    /// Makes the directory a new one again.
    pub(super) async fn remove(&self) -> Result<(), NodeError> {
        self.named(self.disk.remove(&self.path).await)
    }

    fn named<T>(&self, result: io::Result<T>) -> Result<T, NodeError> {
        result.map_err(|source| NodeError::File { path: self.path.clone(), source })
    }
}

#[cfg(test)]
mod tests {
    use ringkv_sim_world::fuzz;
    use ringkv_wire::{ClusterId, Slice};

    use super::*;
    use crate::Listen;

    /// A founder that is letting a second node in.
    fn example() -> State {
        let addresses = Addresses::resolve(&Listen::default(), None).unwrap();
        let (node, placement) = (NodeId(1), Placement::default());
        let mut cluster = Cluster::found(ClusterId(7), as_member(node, &addresses, &placement));
        let address = "127.0.0.1:1".parse().unwrap();
        cluster.admit(&Member::new(NodeId(2), address, address), None).unwrap();
        cluster.moving = std::mem::take(&mut cluster.queued);
        State {
            lineage: Lineage::default(),
            node,
            secret: "07".repeat(32).parse().unwrap(),
            addresses,
            placement,
            has_storage: true,
            vote: Vote::default(),
            ledger: Ledger::default(),
            replaces: None,
            moved: Moved::default(),
            release: Some(Release { keeps_as_in: cluster.clone(), tokens: vec![Tokens::ALL] }),
            cluster,
        }
    }

    #[test]
    fn any_state_is_refused_or_puts_every_slice_in_a_unit() {
        fuzz(&serde_json::to_vec(&example()).unwrap(), |payload| {
            let Ok(state) = State::decode(payload) else { return false };
            let view = state.view();
            let slices: u32 = view.units().iter().map(|unit| unit.slices).sum();
            assert_eq!(slices, Slice::COUNT * view.cluster.tables.len() as u32);
            true
        });
    }

    #[test]
    fn a_state_without_members_is_refused() {
        let mut state = example();
        state.cluster.members.clear();
        let error = State::decode(&serde_json::to_vec(&state).unwrap()).unwrap_err();
        assert!(error.to_string().contains("no full member"), "{error}");
    }
}
