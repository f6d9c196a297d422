//! One shard: a core with its own connections, links to peers and engine.
//!
//! A request runs from `connection` through `clients` (or `http`) to `coordinator`, which asks
//! `replica` here and, through `peers`, on other nodes. There it arrives by `replication`.

mod clients;
mod connection;
mod coordinator;
mod http;
mod outcome;
mod peers;
mod replica;
mod replication;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_channel::{Receiver, Sender};
use ringkv_engine::Engine;
use ringkv_env::{Budget, Class, Env, Net, Tasks};
use ringkv_wire::Epoch;
use ringkv_wire::message::NodeReport;

use self::coordinator::Pace;
use self::peers::{Dialler, Routes};
use crate::Config;
use crate::mail::{self, Opening, Service, ToControl, ToShard};
use crate::view::View;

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
    max_clock_skew: Duration,
    engine: Engine<E>,
    routes: RefCell<Rc<Routes<E>>>,
    pace: Pace,
    limits: Limits,
    control: Sender<ToControl>,
}

struct Limits {
    /// The bytes of the requests that this shard is coordinating.
    requests: Budget,
    disk_reads: Budget,
    /// The bytes of large frames that are still arriving. Clients cannot crowd peers out.
    client_frames: Budget,
    peer_frames: Budget,
    unsent_bytes_max: usize,
}

impl<E: Env> ShardCore<E> {
    /// Serves until the control core ends it. Errors are reported there.
    pub async fn run(self, env: E) {
        if let Ok(ToShard::Open(opening, reply)) = env.cross_core(self.inbox.recv()).await {
            let Opening { home, identity, view, http_address } = *opening;
            match Engine::open(env.clone(), home, self.config.engine.clone()).await {
                Err(error) => reply.send(Err(error)),
                Ok(engine) => {
                    reply.send(Ok(()));
                    let dialler = Dialler::new(env.clone(), identity, self.config.queue_bytes_max);
                    let shard = self.assemble(env, engine, Routes::new(dialler, view));
                    self.serve(Rc::new(shard), http_address.ip().is_loopback()).await;
                }
            }
        }
        mail::close(&self.inbox);
    }

    fn assemble(&self, env: E, engine: Engine<E>, routes: Routes<E>) -> Shard<E> {
        let Config { shards, max_clock_skew, queue_bytes_max, .. } = self.config;
        let limits = Limits {
            requests: Budget::new(queue_bytes_max),
            disk_reads: Budget::new(DISK_READS_MAX),
            client_frames: Budget::new(queue_bytes_max / 2),
            peer_frames: Budget::new(queue_bytes_max / 2),
            unsent_bytes_max: queue_bytes_max,
        };
        let (index, control, pace) = (self.index, self.control.clone(), Pace::default());
        let routes = RefCell::new(Rc::new(routes));
        Shard { env, index, shards, max_clock_skew, engine, routes, pace, limits, control }
    }

    async fn serve(&self, shard: Rc<Shard<E>>, http_on_loopback: bool) {
        let env = &shard.env;
        // Clients finish first, since their requests may need this node's other shards.
        let (front, back) = (Tasks::default(), Tasks::default());
        let seats = Budget::new(CLIENT_CONNECTIONS_MAX);
        shard.install(shard.routes().view.clone());

        let closer = loop {
            let (this, engine) = (shard.clone(), shard.engine.clone());
            match env.cross_core(self.inbox.recv()).await {
                Err(_) => break None,
                Ok(ToShard::Close(reply)) => break Some(reply),
                Ok(ToShard::Open(..)) => unreachable!("a shard is opened once"),
                Ok(ToShard::Install(view, reply)) => {
                    shard.install(view);
                    reply.send(());
                }
                Ok(ToShard::Report(reply)) => reply.send(shard.report()),
                Ok(ToShard::Flush(reply)) => {
                    env.spawn(Class::Foreground, async move { reply.send(engine.flush().await) });
                }
                Ok(ToShard::Compact(reply)) => {
                    env.spawn(Class::Foreground, async move { reply.send(engine.compact().await) });
                }
                Ok(ToShard::Serve(Service::Replication, socket)) => {
                    let serving = replication::serve(this, env.attach(socket), back.clone());
                    back.spawn(env, Class::Foreground, serving);
                }
                Ok(ToShard::Serve(service, socket)) => {
                    let Some(seat) = seats.try_take(1) else { continue };
                    let (socket, group) = (env.attach(socket), front.clone());
                    front.spawn(env, Class::Foreground, async move {
                        match service {
                            Service::Http => {
                                http::serve(this, socket, group, http_on_loopback).await
                            }
                            _ => clients::serve(this, socket, group).await,
                        }
                        drop(seat);
                    });
                }
            }
        };

        for tasks in [&front, &back, shard.routes().link_tasks()] {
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

    fn install(&self, view: Arc<View>) {
        let routes = self.routes().advance(view.clone());
        self.routes.replace(Rc::new(routes));
        self.engine.retire_tables(move |table| view.is_dropped(table));
    }

    /// Asks the control core to compare epochs with the other nodes.
    #[cold]
    fn notice_other_epoch(&self) {
        if self.control.is_empty() {
            let _ = self.control.try_send(ToControl::EpochsDiffer);
        }
    }

    fn report(&self) -> NodeReport {
        let stats = self.engine.stats();
        NodeReport {
            epoch: self.epoch(),
            shards: 1,
            holds_data: !self.engine.is_empty(),
            disk_bytes: stats.disk_bytes,
            memtable_bytes: stats.memtable_bytes,
            sstables: stats.sstables,
            log_syncs: stats.log_syncs,
            disk_reads: stats.disk_reads,
            disk_written_bytes: stats.disk_written_bytes,
            warnings: stats.warnings,
        }
    }
}
