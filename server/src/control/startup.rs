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

use ringkv_env::{Budget, Env, Signal, Tasks};
use ringkv_wire::{Cluster, ClusterId, NodeId, Placement, Timestamp};

use super::addresses::Addresses;
use super::calls::Calls;
use super::ledger::Ledger;
use super::listeners::Listeners;
use super::repair::Repairs;
use super::shards::Shards;
use super::state::{self, State, StateFile, Vote, as_member};
use super::{Control, Ready, joiner};
use crate::clocks::Clocks;
use crate::gossip::Gossip;
use crate::mail::{HINTS_DIR, Needs, Opening};
use crate::view::View;
use crate::{Config, NodeError, Secret};

const STORAGE_DIR: &str = "data";
/// A clock is most often wrong just after a boot, and peers that are up say so within this time.
const FIRST_READING_WAIT: Duration = Duration::from_millis(1200);

pub(super) async fn start<E: Env>(
    env: &E,
    config: &Config,
    shards: &Shards<E>,
    tasks: &Tasks,
    publish_secret: impl FnOnce(&Secret) -> io::Result<()>,
) -> Result<(Rc<Control<E>>, Listeners<E>, Ready), NodeError> {
    let stored = StateFile::load(env, &config.dir).await?;
    let addresses =
        Addresses::resolve(&config.listen, stored.as_ref().map(|state| state.addresses))?;
    check_nothing_is_missing(env, &config.dir, stored.as_ref()).await?;
    let listeners = Listeners::bind(env, &addresses).await?;

    let placement =
        config.placement(stored.as_ref().map(|state| state.placement.clone()).unwrap_or_default());
    let is_stored = stored
        .as_ref()
        .is_some_and(|state| state.addresses == addresses && state.placement == placement);
    let state = match stored {
        Some(state) => moved_to(addresses, placement, state)?,
        None => new_state(env, config, addresses, placement).await?,
    };
    let identity = state.identity();
    let calls = Calls::new(env.clone(), identity.clone());
    let state = StateFile::create(env.clone(), &config.dir, state, is_stored).await?;
    if !state.get().is_full_member() {
        joiner::join(env, &calls, &state).await?;
    }
    publish_secret(&identity.secret).map_err(in_file(&config.dir))?;

    let (storage, hints) = (config.dir.join(STORAGE_DIR), config.dir.join(HINTS_DIR));
    for dir in [&storage, &hints] {
        env.create_dir(dir).await.map_err(in_file(dir))?;
    }
    let hint_files = env.list(&hints).await.map_err(in_file(&hints))?;
    env.sync_dir(&config.dir).await.map_err(in_file(&config.dir))?;
    let homes = ringkv_engine::prepare_shards(env, &storage, config.shards, &config.engine).await?;
    let is_restart = state.get().has_storage;
    if !is_restart {
        state.update(|state| state.has_storage = true).await?;
    }
    let view = Arc::new(View::new(state.get().cluster.clone()));
    let http_address = addresses.http;
    let floors = state.get().ledger.floors(view.clone());
    let is_back = is_restart && view.cluster.members.len() > 1;
    let clocks = |until| Clocks::new(config.max_clock_skew, is_back.then_some(until));
    let opening = |(index, home)| {
        let share = hint_files.iter().skip(index).step_by(config.shards.into());
        let (identity, floors) = (identity.clone(), floors.clone());
        Opening {
            home,
            identity,
            floors,
            clocks: clocks(Duration::MAX),
            hint_files: share.cloned().collect(),
            http_address,
        }
    };
    let follows_crash = shards.open(homes.into_iter().enumerate().map(opening)).await?;

    let Ledger { is_behind, untold, .. } = state.get().ledger.clone();
    let ready = Ready { node: identity.node, address: addresses.advertise, http_address };
    let control = Control {
        env: env.clone(),
        shards: shards.clone(),
        calls,
        tasks: tasks.clone(),
        voting: Budget::new(1),
        proposing: Budget::new(1),
        sponsoring: Budget::new(1),
        epochs_differ: Cell::new(true),
        upkeep_due: Signal::default(),
        gossip: Gossip::new(identity.node, &view.cluster, is_restart, env.now()).into(),
        gossiped: Signal::default(),
        clocks: clocks(env.now() + FIRST_READING_WAIT).into(),
        needs: Needs { missed: untold, ..Needs::default() }.into(),
        repairs: Repairs::new(config, is_behind || follows_crash),
        view: RefCell::new(view),
        identity,
        state,
    };
    control.store_setbacks().await;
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
    placement: Placement,
) -> Result<State, NodeError> {
    let node = NodeId(env.random());
    let (cluster, secret) = match &config.join {
        Some(join) => (joiner::discover(env, node, join).await?, join.secret.clone()),
        None => {
            let founder = as_member(node, &addresses, &placement);
            (Cluster::found(ClusterId(env.random()), founder), Secret::generate(env))
        }
    };
    let ledger = Ledger { since: Timestamp(env.wall_micros()), ..Ledger::default() };
    Ok(State {
        node,
        secret,
        addresses,
        placement,
        has_storage: false,
        cluster,
        vote: Vote::default(),
        ledger,
    })
}

/// Only a node that is alone may change what the cluster knows of it. It is then the whole
/// majority, and decides the next epoch by itself.
fn moved_to(
    addresses: Addresses,
    placement: Placement,
    mut state: State,
) -> Result<State, NodeError> {
    let (was, now) = (
        as_member(state.node, &state.addresses, &state.placement),
        as_member(state.node, &addresses, &placement),
    );
    if was != now {
        if state.cluster.members != [was.clone()] {
            return Err(NodeError::Settings(format!(
                "the cluster knows this node as {} with peer address {}, {}, and this version cannot move a member; start it there again, with those settings",
                was.address, was.peer_address, was.placement
            )));
        }
        state.cluster.members = vec![now];
        state.cluster.epoch = state.cluster.epoch.next();
        state.vote = Vote::default();
    }
    Ok(State { addresses, placement, ..state })
}
