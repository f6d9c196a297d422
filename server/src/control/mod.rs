//! The control core: start-up, the listeners, the agreed sequence of epochs, gossip and repair.
//!
//! `startup` brings the node to the point of being a member. `listeners` then greets connections
//! and hands them to shards. `voter` and `proposer` are the two halves of Paxos, which `change`,
//! `sponsor` and `admin` use. `heartbeat` says who is up, `repair` compares replicas, `moves` fills
//! new ones, `presence` sees the node in and out, and `marks` stops an old copy of it. All reach shards
//! only through `shards`, and peers through `requests` and `calls`.

mod addresses;
mod admin;
mod calls;
mod change;
mod heartbeat;
mod joiner;
mod ledger;
mod listeners;
mod marks;
mod moves;
mod presence;
mod proposer;
mod repair;
mod requests;
mod shards;
mod sponsor;
mod startup;
mod state;
mod status;
mod upkeep;
mod voter;

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use async_channel::{Receiver, Sender};
use futures_lite::future::or;
use ringkv_env::{Budget, Class, Env, Net, Signal, Tasks};
use ringkv_tls::Acceptor;
use ringkv_wire::{Cluster, NodeId};

use self::calls::Calls;
use self::moves::Moves;
use self::repair::Repairs;
use self::shards::Shards;
pub use self::state::STATE_FILE;
use self::state::StateFile;
use crate::clocks::Clocks;
use crate::gossip::Gossip;
use crate::mail::{self, Needs, ToControl, ToShard};
use crate::transport::Identity;
use crate::view::View;
use crate::{Config, NodeError, Secret};

/// A control core that has not started yet.
pub struct ControlCore<E: Net> {
    pub(crate) config: Config,
    pub(crate) inbox: Receiver<ToControl>,
    pub(crate) shards: Vec<Sender<ToShard<E::Detached>>>,
    pub(crate) announce: Sender<Ready>,
    pub(crate) stopped: Receiver<()>,
}

/// A full member that serves.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    pub node: NodeId,
    /// Where clients reach it.
    pub address: SocketAddr,
    pub http_address: SocketAddr,
}

/// What the process around a node needs in order to write its credentials and read an operator's.
pub struct Keys<'a> {
    pub secret: &'a Secret,
    /// Set on a secure node.
    pub acceptor: Option<&'a Acceptor>,
    /// Where clients reach the node.
    pub address: IpAddr,
}

struct Control<E: Env> {
    env: E,
    /// Tells this start from all others.
    run: u64,
    identity: Identity,
    acceptor: Option<Acceptor>,
    state: StateFile<E>,
    /// The newest epoch that every shard routes by.
    view: RefCell<Arc<View>>,
    shards: Shards<E>,
    calls: Calls<E>,
    tasks: Tasks,
    /// Held for a vote or a new epoch, from reading the state until it is stored and installed.
    voting: Budget,
    /// For each new view.
    installed: Signal,
    /// This node proposes one change at a time.
    proposing: Budget,
    epochs_differ: Cell<bool>,
    upkeep_due: Signal,
    gossip: RefCell<Gossip>,
    gossiped: Signal,
    clocks: RefCell<Clocks>,
    /// As the shards last gave them. `missed` gathers until those nodes have been told.
    needs: RefCell<Needs>,
    repairs: Repairs,
    moves: Moves,
}

impl<E: Env> ControlCore<E> {
    /// Runs the node until it is stopped, leaves its cluster or fails to start, and ends its shards either way.
    /// `publish` is called before the node joins or accepts a connection.
    pub async fn run(
        self,
        env: E,
        publish: impl FnOnce(Keys<'_>) -> Result<(), NodeError>,
    ) -> Result<(), NodeError> {
        let Self { config, inbox, shards, announce, stopped } = self;
        let shards = Shards::new(env.clone(), shards);
        let (tasks, mut started) = (Tasks::default(), None);

        let serve = async {
            let (control, listeners, ready) =
                startup::start(&env, &config, &shards, &tasks, publish).await?;
            let control = &*started.insert(control);
            listeners.spawn(control);
            control.spawn(control.clone().keep_up());
            control.spawn(control.clone().keep_gossiping());
            control.spawn(control.clone().keep_pulsing());
            control.start_repairs();
            control.start_moves();
            control.spawn(control.clone().arrive(announce.clone(), ready));
            let mail = async {
                control.read_mail(&inbox).await;
                Ok(())
            };
            or(or(control.depart(), control.keep_marking()), mail).await
        };
        let stop = async {
            let _ = env.cross_core(stopped.recv()).await;
            Ok(())
        };
        let served: Result<(), NodeError> = or(stop, serve).await;

        tasks.stop();
        tasks.join().await;
        if let Some(control) = started {
            _ = control.pulse().await;
            control.store_setbacks().await;
            control.store_mark().await;
        }
        mail::close(&inbox);
        served.and(shards.close().await)
    }
}

impl<E: Env> Control<E> {
    fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    fn cluster(&self) -> Cluster {
        self.view.borrow().cluster.clone()
    }

    /// A stop drops the task wherever it is. That is safe, because a crash may do the same.
    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.tasks.spawn_stoppable(&self.env, Class::Foreground, task);
    }

    async fn read_mail(self: &Rc<Self>, inbox: &Receiver<ToControl>) {
        while let Ok(message) = self.env.cross_core(inbox.recv()).await {
            match message {
                ToControl::Admin { command, deadline, reply } => {
                    let this = self.clone();
                    self.spawn(async move { reply.send(this.administer(command, deadline).await) });
                }
                ToControl::EpochsDiffer => self.notice_other_epoch(),
            }
        }
    }
}
