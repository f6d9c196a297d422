//! One shard: a core with its own connections, links to peers and engine.
//!
//! A request runs from `connection` through `clients` (or `http`) to `coordinator`, which asks
//! `replica` here and, through `peers`, on other nodes. There it arrives by `replication`.
//! `owner` applies updates to siblings, counters and sets.
//! `hints` and `repair` bring replicas what they missed, `stream` fills new ones, and `duties`
//! answers the control core. `meter` times it all.

mod clients;
mod commits;
mod connection;
mod coordinator;
mod duties;
mod hints;
mod http;
mod meter;
mod outcome;
mod owner;
mod peers;
mod repair;
mod replica;
mod replication;
mod stream;
mod throttle;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use async_channel::{Receiver, Sender};
use ringkv_engine::Engine;
use ringkv_env::{Budget, Class, Env, Net, Tasks};
use ringkv_wire::message::Failure;
use ringkv_wire::{Epoch, Slice, Timestamp, Tokens};

use self::connection::FrameRoom;
use self::coordinator::{Pace, Plan};
use self::hints::Hints;
use self::meter::Meter;
use self::owner::Owner;
use self::peers::{Dialler, Routes};
use crate::Config;
use crate::access::{self, Need};
use crate::clocks::Clocks;
use crate::floors::Floors;
use crate::mail::{self, Duty, Opening, Service, ToControl, ToShard};
use crate::transport::{Bearer, Channel};

const CLIENT_CONNECTIONS_MAX: usize = 16_384;
/// Gets and checks that wait for this shard's disk.
const DISK_READS_MAX: usize = 4096;

/// A shard that has not started yet.
pub struct ShardCore<E: Net> {
    pub(crate) index: u16,
    pub(crate) config: Config,
    pub(crate) inbox: Receiver<ToShard<E::Detached>>,
    pub(crate) control: Sender<ToControl>,
}

struct Shard<E: Env> {
    env: E,
    index: u16,
    shards: u16,
    engine: Engine<E>,
    hints: Rc<Hints>,
    clocks: RefCell<Clocks>,
    floors: Cell<Floors>,
    routes: RefCell<Rc<Routes<E>>>,
    owner: Owner,
    pace: RefCell<Pace>,
    scan_pace: RefCell<Pace>,
    meter: Meter,
    limits: Limits,
    /// Counts the requests of clients and coordinators, so that other work can give way.
    requests_seen: Cell<u64>,
    /// The engine's count at the last pulse.
    failed_commits: Cell<u64>,
    control: Sender<ToControl>,
    /// What requests start and do not wait for.
    aside: Tasks,
}

struct Limits {
    /// The bytes of the requests that this shard is coordinating.
    requests: Budget,
    disk_reads: Budget,
    /// Apart, so that clients cannot crowd peers out.
    client_frames: FrameRoom,
    peer_frames: FrameRoom,
    unsent_bytes_max: usize,
    strangers: http::Strangers,
}

impl<E: Env> ShardCore<E> {
    /// Serves until the control core ends it. Errors are reported there.
    pub async fn run(self, env: E) {
        if let Ok(ToShard::Open(opening, reply)) = env.cross_core(self.inbox.recv()).await {
            let Opening {
                home,
                identity,
                datacenter,
                view,
                floors,
                clocks,
                hint_files,
                http_address,
            } = *opening;
            match Engine::open(env.clone(), home, self.config.engine.clone()).await {
                Err(error) => reply.send(Err(error)),
                Ok(engine) => {
                    reply.send(Ok(engine.follows_crash()));
                    let dialler = Dialler::new(
                        env.clone(),
                        identity,
                        datacenter,
                        self.config.queue_bytes_max,
                    );
                    let routes = Routes::new(dialler, view);
                    let shard = self.assemble(env, engine, routes, floors, clocks);
                    shard.hints.take_over(&shard.env, hint_files).await;
                    self.serve(Rc::new(shard), http_address.ip().is_loopback()).await;
                }
            }
        }
        mail::close(&self.inbox);
    }

    fn assemble(
        &self,
        env: E,
        engine: Engine<E>,
        routes: Routes<E>,
        floors: Floors,
        clocks: Clocks,
    ) -> Shard<E> {
        let Config { shards, queue_bytes_max, .. } = self.config;
        let limits = Limits {
            requests: Budget::new(queue_bytes_max),
            disk_reads: Budget::new(DISK_READS_MAX),
            client_frames: FrameRoom::new(queue_bytes_max),
            peer_frames: FrameRoom::new(queue_bytes_max / 2),
            unsent_bytes_max: queue_bytes_max,
            strangers: http::Strangers::new(queue_bytes_max),
        };
        Shard {
            env,
            index: self.index,
            shards,
            engine,
            hints: Rc::new(Hints::new(&self.config)),
            clocks: clocks.into(),
            floors: floors.into(),
            routes: Rc::new(routes).into(),
            owner: Owner::default(),
            pace: RefCell::default(),
            scan_pace: RefCell::default(),
            meter: Meter::default(),
            limits,
            requests_seen: Cell::new(0),
            failed_commits: Cell::new(0),
            control: self.control.clone(),
            aside: Tasks::default(),
        }
    }

    async fn serve(&self, shard: Rc<Shard<E>>, http_on_loopback: bool) {
        let env = &shard.env;
        // Clients finish first, since their requests may need this node's other shards.
        let [front, back, hinting] = <[Tasks; 3]>::default();
        let seats = Budget::new(CLIENT_CONNECTIONS_MAX);
        shard.install(shard.routes().view.clone());
        shard.start_purging();
        hinting.spawn(env, Class::Background, shard.clone().serve_hints(hinting.clone()));

        back.spawn_stoppable(env, Class::Foreground, shard.clone().probe_delays());
        let closer = loop {
            let this = shard.clone();
            match env.cross_core(self.inbox.recv()).await {
                Err(_) => break None,
                Ok(ToShard::Close(reply)) => break Some(reply),
                Ok(ToShard::Open(..)) => unreachable!("a shard is opened once"),
                Ok(ToShard::Install(view, reply)) => {
                    shard.install(view);
                    reply.send(());
                }
                Ok(ToShard::Report(reply)) => reply.send(shard.report()),
                Ok(ToShard::Vitals(reply)) => reply.send(shard.vitals()),
                Ok(ToShard::Pulse(outlook, reply)) => reply.send(shard.pulse(&outlook)),
                Ok(ToShard::Duty(duty)) => {
                    let is_slow = matches!(
                        duty,
                        Duty::Repair(..)
                            | Duty::SweepIndexes(..)
                            | Duty::Stream(..)
                            | Duty::Release(..)
                    );
                    let class = if is_slow { Class::Background } else { Class::Foreground };
                    back.spawn_stoppable(env, class, this.perform(duty));
                }
                Ok(ToShard::Serve(Service::Replication, socket)) => {
                    let serving =
                        replication::serve(this, Channel::attach(env, socket), back.clone());
                    back.spawn(env, Class::Foreground, serving);
                }
                Ok(ToShard::Serve(service, socket)) => {
                    let Some(seat) = seats.try_take(1) else { continue };
                    let (socket, group) = (Channel::attach(env, socket), front.clone());
                    front.spawn(env, Class::Foreground, async move {
                        match service {
                            Service::Client(bearer) => {
                                clients::serve(this, socket, bearer, group).await
                            }
                            _ => http::serve(this, socket, group, http_on_loopback).await,
                        }
                        drop(seat);
                    });
                }
            }
        };

        for tasks in [&front, &back, &shard.aside, shard.routes().link_tasks(), &hinting] {
            tasks.stop();
            tasks.join().await;
        }
        let closed = shard.engine.close().await;
        if let Some(reply) = closer {
            reply.send(closed);
        }
    }
}

impl<E: Env> Shard<E> {
    #[inline]
    fn routes(&self) -> Rc<Routes<E>> {
        self.routes.borrow().clone()
    }

    #[inline]
    fn epoch(&self) -> Epoch {
        self.routes.borrow().view.cluster.epoch
    }

    #[inline]
    fn permit(&self, bearer: Bearer, need: Need) -> Result<(), Failure> {
        access::permit(bearer, &self.routes.borrow().view.cluster, need)
    }

    fn is_full_member(&self) -> bool {
        let routes = self.routes();
        routes.view.cluster.full_members().any(|member| member.id == routes.node())
    }

    fn tokens(&self) -> Tokens {
        Slice::of_shard(self.index, self.shards).into()
    }

    #[inline]
    fn note_request(&self) {
        self.requests_seen.set(self.requests_seen.get() + 1);
    }

    /// The wall clock, unless the peers' clocks speak against it.
    #[inline]
    fn trusted_time(&self, plan: &Plan<E>) -> Result<Timestamp, Failure> {
        self.clocks.borrow().vouch(
            Timestamp(self.env.wall_micros()),
            || self.env.now(),
            || plan.needs_a_peer(),
        )
    }

    /// Asks the control core to compare epochs with the other nodes.
    #[cold]
    fn notice_other_epoch(&self) {
        if self.control.is_empty() {
            let _ = self.control.try_send(ToControl::EpochsDiffer);
        }
    }
}
