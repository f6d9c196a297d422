//! From a directory to a node that can serve:
//!
//! 1. Read the state, and bind the ports before anything is changed.
//! 2. In a new directory, found a cluster or ask to join one.
//! 3. Open the shards, which replays their logs.

use std::cell::{Cell, RefCell};
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_env::{Budget, Env, PlantedBug, Signal, Tasks};
use ringkv_wire::peer::ControlRequest;
use ringkv_wire::{Cluster, ClusterId, Member, NodeId, Placement, Timestamp};

use super::addresses::Addresses;
use super::calls::{CALL_TIMEOUT, Calls};
use super::change::require_free_address;
use super::ledger::Ledger;
use super::listeners::Listeners;
use super::moves::Moves;
use super::repair::Repairs;
use super::shards::Shards;
use super::state::{self, State, StateFile, as_member};
use super::{Control, Keys, Ready, joiner};
use crate::clocks::Clocks;
use crate::gossip::Gossip;
use crate::mail::{HINTS_DIR, Needs, Opening};
use crate::transport::dial_peer;
use crate::{Config, NodeError, Secret};

const STORAGE_DIR: &str = "data";
/// A clock is most often wrong just after a boot, and peers that are up say so within this time.
const FIRST_READING_WAIT: Duration = Duration::from_millis(1200);

pub(super) async fn start<E: Env>(
    env: &E,
    config: &Config,
    shards: &Shards<E>,
    tasks: &Tasks,
    publish: impl FnOnce(Keys<'_>) -> Result<(), NodeError>,
) -> Result<(Rc<Control<E>>, Listeners<E>, Ready), NodeError> {
    let stored = StateFile::load(env, &config.dir).await?;
    let mut addresses =
        Addresses::resolve(&config.listen, stored.as_ref().map(|state| state.addresses))?;
    addresses.is_secure &= !env.has_bug(PlantedBug::PlaintextByDefault);
    check_nothing_is_missing(env, &config.dir, stored.as_ref()).await?;
    let listeners = Listeners::bind(env, &addresses).await?;

    let state = match stored.clone() {
        Some(mut state) => {
            if config.accepts_old_copy {
                state.lineage.overrule(env.wall_micros());
                state.ledger.is_behind = true;
            } else if state.lineage.is_old_copy {
                return Err(NodeError::OldCopy);
            }
            joiner::renew_if_aborted(env, moved_to(env, config, addresses, state).await?).await
        }
        None => new_state(env, config, addresses).await?,
    };
    let is_stored = stored
        .is_some_and(|was| (was.as_member(), was.addresses) == (state.as_member(), addresses));
    let identity = state.identity();
    let Addresses { client, http, advertise, .. } = addresses;
    let names = [client, http, advertise].map(|address| address.ip());
    let acceptor = addresses.is_secure.then(|| identity.secret.acceptor(identity.node, &names));
    publish(Keys {
        secret: &identity.secret,
        acceptor: acceptor.as_ref(),
        address: advertise.ip(),
    })?;
    let calls = Calls::new(env.clone(), identity.clone());
    if state.cluster.is_removed(state.node) {
        // It may have stopped before it had told anyone of the epoch in which it left.
        let lesson = ControlRequest::Learn(state.cluster.clone());
        let tell = async |member| calls.call(member, &lesson, CALL_TIMEOUT, &Cell::default()).await;
        join_all(state.cluster.full_members().map(tell)).await;
        return Err(NodeError::Removed);
    }
    let state = StateFile::create(env.clone(), &config.dir, state, is_stored).await?;
    let (storage, hints) = (config.dir.join(STORAGE_DIR), config.dir.join(HINTS_DIR));
    for dir in [&storage, &hints] {
        env.create_dir(dir).await.map_err(in_file(dir))?;
    }
    if state.get().cluster.member(identity.node).is_none() {
        ringkv_engine::erase_shards(env, &storage).await?;
        joiner::join(env, &calls, &state).await?;
    }

    let hint_files = env.list(&hints).await.map_err(in_file(&hints))?;
    env.sync_dir(&config.dir).await.map_err(in_file(&config.dir))?;
    let homes = ringkv_engine::prepare_shards(env, &storage, config.shards, &config.engine).await?;
    let is_restart = state.get().has_storage;
    if !is_restart {
        state.update(|state| state.has_storage = true).await?;
    }
    let view = Arc::new(state.get().view());
    let http_address = addresses.http;
    let floors = state.get().ledger.floors;
    let is_back = is_restart && view.cluster.members.len() > 1;
    let clocks = |until| Clocks::new(config.max_clock_skew, is_back.then_some(until));
    let opening = |(index, home)| {
        let share = hint_files.iter().skip(index).step_by(config.shards.into());
        let (identity, view) = (identity.clone(), view.clone());
        Opening {
            home,
            identity,
            datacenter: state.get().placement.datacenter.clone(),
            view,
            floors,
            clocks: clocks(Duration::MAX),
            hint_files: share.cloned().collect(),
            http_address,
        }
    };
    let follows_crash = shards.open(homes.into_iter().enumerate().map(opening)).await?;

    let Ledger { is_behind, untold, .. } = state.get().ledger.clone();
    let moved = state.get().moved.clone();
    let ready = Ready { node: identity.node, address: addresses.advertise, http_address };
    let control = Control {
        env: env.clone(),
        run: env.random(),
        shards: shards.clone(),
        calls,
        tasks: tasks.clone(),
        voting: Budget::new(1),
        proposing: Budget::new(1),
        installed: Signal::default(),
        epochs_differ: Cell::new(false),
        upkeep_due: Signal::default(),
        gossip: Gossip::new(identity.node, &view.cluster, is_restart, env.now()).into(),
        gossiped: Signal::default(),
        clocks: clocks(env.now() + FIRST_READING_WAIT).into(),
        needs: Needs { missed: untold, ..Needs::default() }.into(),
        repairs: Repairs::new(config, is_behind || follows_crash),
        moves: Moves::new(moved),
        view: RefCell::new(view),
        identity,
        acceptor,
        state,
    };
    control.store_setbacks().await;
    control.store_mark().await;
    Ok((Rc::new(control), listeners, ready))
}

fn in_file(path: &Path) -> impl FnOnce(io::Error) -> NodeError {
    move |source| NodeError::File { path: path.to_owned(), source }
}

/// Half of a directory must never pass for an empty node, which would answer "not found".
async fn check_nothing_is_missing(
    env: &impl Env,
    dir: &Path,
    state: Option<&State>,
) -> Result<(), NodeError> {
    let storage = dir.join(STORAGE_DIR);
    let has_storage = match env.list(&storage).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        listed => !listed.map_err(in_file(&storage))?.is_empty(),
    };
    match state {
        None if has_storage => Err(NodeError::Incomplete(state::path_in(dir))),
        Some(state) if state.has_storage && !has_storage => Err(NodeError::Incomplete(storage)),
        _ => Ok(()),
    }
}

async fn new_state<E: Env>(
    env: &E,
    config: &Config,
    addresses: Addresses,
) -> Result<State, NodeError> {
    let node = NodeId(env.random());
    let (cluster, secret, placement, replaces) = match &config.join {
        Some(join) => {
            let (cluster, contact) = joiner::discover(env, node, join, addresses.is_secure).await?;
            let (placement, replaces) =
                config.place_in(&cluster, &contact).map_err(NodeError::Join)?;
            (cluster, join.secret.clone(), placement, replaces)
        }
        None => {
            tracing::info!(
                "founding a new cluster, since the directory is new and --join is not given"
            );
            let placement = config.placement(Placement::default());
            let founder = as_member(node, &addresses, &placement);
            (
                Cluster::found(ClusterId(env.random()), founder),
                Secret::generate(env),
                placement,
                None,
            )
        }
    };
    let ledger = Ledger { since: Timestamp(env.wall_micros()), ..Ledger::default() };
    let (has_storage, vote, moved, release, lineage) = Default::default();
    Ok(State {
        node,
        secret,
        addresses,
        placement,
        has_storage,
        cluster,
        vote,
        ledger,
        lineage,
        replaces,
        moved,
        release,
    })
}

/// New addresses are proposed to the cluster once the node runs. A new rack or weight would move
/// slices, so only a node that is alone may take one: it is the whole majority, and decides by itself.
async fn moved_to<E: Env>(
    env: &E,
    config: &Config,
    addresses: Addresses,
    mut state: State,
) -> Result<State, NodeError> {
    (state.addresses, state.placement) = (addresses, config.placement(state.placement.clone()));
    let (Some(was), now) = (state.cluster.member(state.node).cloned(), state.as_member()) else {
        return Ok(state);
    };
    if was.placement != now.placement {
        if state.cluster.members.len() > 1 || was.placement.datacenter != now.placement.datacenter {
            return Err(NodeError::Settings(format!(
                "the cluster knows this node with {}; start it with those, and to change them drain it and let it join anew; racks come to a datacenter that has none only by adding another",
                was.placement
            )));
        }
        state.cluster.members = vec![Member { placement: now.placement.clone(), ..was.clone() }];
        state.enter(Cluster { epoch: state.cluster.epoch.next(), ..state.cluster.clone() });
    }
    if (was.address, was.peer_address) != (now.address, now.peer_address) {
        require_free_address(&state.cluster, &now).map_err(NodeError::Settings)?;
        let (identity, deadline) = (state.identity(), env.now() + CALL_TIMEOUT);
        if let Some(Ok(_)) = env.before(deadline, dial_peer(env, &identity, &was, None)).await {
            return Err(NodeError::Settings(format!(
                "node {} is running at {}, so this directory is a copy of its own; a new node needs an empty directory",
                was.id, was.address
            )));
        }
    }
    Ok(state)
}
