//! The client's logic, with no I/O, clock or ambient randomness: the same calls give the same
//! results, but for the keys of TLS. It routes, batches, keeps deadlines, fails over and retries what is safe.
//!
//! # Driving it
//!
//! [`Core::submit`] takes a request and a tag of the driver's choice, which comes back in exactly
//! one completion. After any call, or any batch of calls, the driver does four things:
//!
//! 1. Calls [`Core::tick`] if [`Core::next_timer`] has come. Bytes that have already arrived
//!    should be handed over first, or the driver's own pause looks like a node's silence.
//! 2. Carries out each [`Core::poll_action`], in order.
//! 3. Takes each [`Core::poll_completion`].
//! 4. Waits for its sockets, for new requests or for [`Core::next_timer`].
//!
//! | When | The driver |
//! |---|---|
//! | [`Action::Connect`] | dials the address, with `TCP_NODELAY` |
//! | [`Action::Send`], a dial succeeds, or a full socket has room | writes [`Core::unsent`] and reports it by [`Core::sent`], until it is empty or the socket is full |
//! | bytes arrive, cut anywhere | calls [`Core::receive`] or [`Core::receive_borrowed`] |
//! | a dial, read or write fails, or the stream ends | calls [`Core::closed`] |
//! | [`Action::Close`] | drops the socket or the dial. One follows every `Connect`, after `closed` too |
//!
//! Calls that name a link that is already closed do nothing. Requests are encoded only when
//! `unsent` asks for them, so all that were submitted since the last write leave in one. A core
//! keeps one link to each shard that it uses; for more connections, run more cores.

mod answer;
mod clock;
mod dispatch;
mod hedge;
mod link;
mod liveness;
mod node;
mod operation;
mod prepare;
#[cfg(test)]
mod tests;
mod topology;
mod transport;
mod window;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use ringkv_wire::{Cluster, Epoch, HedgeBudget, Name, Timestamp};
use slab::Slab;

use self::clock::Clock;
use self::link::Link;
pub use self::link::LinkId;
use self::node::Node;
use self::operation::Operation;
use self::topology::Topology;
pub use crate::request::{Output, Request};
use crate::{Credentials, Error, ErrorKind};

/// How long an operation may take, unless its caller says otherwise.
pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(5);
/// The longest timeout that the protocol can carry, about 49 days. Longer ones are cut to it.
pub const TIMEOUT_MAX: Duration = Duration::from_millis(u32::MAX as u64);

pub(crate) const OPERATIONS_MAX_DEFAULT: usize = 8192;
pub(crate) const BYTES_MAX_DEFAULT: usize = 64 << 20;

/// Stands for a timer that is not set.
const NEVER: Duration = Duration::MAX;

/// One reading of the driver's clocks. It may serve for a batch of calls.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Since any fixed moment. It never goes back.
    pub monotonic: Duration,
    /// Used only to stamp writes. It may be wrong, and may jump.
    pub wall: Timestamp,
}

/// What a [`Core`] starts from.
#[derive(Clone, Debug)]
pub struct Config {
    /// The client addresses of any nodes of the cluster.
    pub seeds: Vec<SocketAddr>,
    /// Whose nodes are preferred, and alone serve local levels. By default it is that of the first
    /// seed that is a member's address, or else of the first that answers.
    pub datacenter: Option<Name>,
    /// For a secure cluster.
    pub credentials: Credentials,
    /// With this many operations unfinished, more are refused.
    pub operations_max: usize,
    /// Likewise once their keys and values add up to this.
    pub bytes_max: usize,
    /// Seeds the jitter of back-offs.
    pub random_seed: u64,
}

impl Config {
    /// With no credentials, and the default limits.
    pub fn new(seeds: Vec<SocketAddr>, random_seed: u64) -> Self {
        Self {
            seeds,
            datacenter: None,
            credentials: Credentials::default(),
            operations_max: OPERATIONS_MAX_DEFAULT,
            bytes_max: BYTES_MAX_DEFAULT,
            random_seed,
        }
    }
}

/// What the core needs from its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Dial this address for a new link.
    Connect(LinkId, SocketAddr),
    /// The link has bytes to send. It is not said again until [`Core::unsent`] has come back
    /// empty, and never before the dial's first bytes were taken.
    Send(LinkId),
    /// Drop the link's socket.
    Close(LinkId),
}

/// A client of one cluster. `T` is the driver's tag for an operation.
pub struct Core<T> {
    config: Config,
    topology: Option<Topology>,
    /// As configured, or else as guessed for as long as it has nodes.
    datacenter: Option<Name>,
    /// The highest epoch that any node has spoken of.
    epoch_heard: Epoch,
    /// The cluster's members in their order, then the seeds.
    nodes: Vec<Node>,
    links: Slab<Link>,
    operations: Slab<Operation<T>>,
    operation_bytes: usize,
    actions: VecDeque<Action>,
    completions: VecDeque<(T, Result<Output, Error>)>,
    /// No operation needs attention before this. Finished operations leave it as it is, so one
    /// that succeeds costs no timer work.
    sweep_at: Duration,
    /// A node's health changed, so the next sweep reconsiders every operation.
    stirred: bool,
    /// No link needs attention before this.
    watch_at: Duration,
    hedge_budget: HedgeBudget,
    clock: Clock,
    random: fastrand::Rng,
    /// Tells apart the links and attempts that have held one slot.
    serial: u32,
    key_scratch: Vec<u8>,
    /// Bytes on their way into or out of TLS.
    plain: Vec<u8>,
}

impl<T> Core<T> {
    /// Nothing is dialled until the first request.
    pub fn new(config: Config) -> Self {
        Self {
            topology: None,
            datacenter: None,
            epoch_heard: Epoch(0),
            nodes: config.seeds.iter().map(|&address| Node::new(None, address)).collect(),
            links: Slab::new(),
            operations: Slab::new(),
            operation_bytes: 0,
            actions: VecDeque::new(),
            completions: VecDeque::new(),
            sweep_at: NEVER,
            stirred: false,
            watch_at: NEVER,
            hedge_budget: HedgeBudget::default(),
            clock: Clock::default(),
            random: fastrand::Rng::with_seed(config.random_seed),
            serial: 0,
            key_scratch: Vec::new(),
            plain: Vec::new(),
            config,
        }
    }

    /// Starts an operation that ends within `timeout`. If it is invalid or there is no
    /// [room](Self::has_room), its completion is ready at once.
    pub fn submit(&mut self, now: Now, request: Request<'_>, timeout: Duration, tag: T) {
        let work = match self.has_room() {
            true => self.prepare(now, request),
            false => Err(queue_full()),
        };
        match work {
            Ok(work) => {
                let deadline = now.monotonic + timeout.min(TIMEOUT_MAX);
                self.sweep_at = self.sweep_at.min(deadline);
                self.operation_bytes += work.bytes();
                let key = self.operations.insert(Operation::new(tag, work, request, deadline));
                self.advance(now, key);
            }
            Err(error) => self.completions.push_back((tag, Err(error))),
        }
    }

    /// Whether the queue would take another operation. Completions make room.
    pub fn has_room(&self) -> bool {
        self.operations.len() < self.config.operations_max
            && self.operation_bytes < self.config.bytes_max
    }

    /// The next thing to do to a socket.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The next operation that has ended, with its tag.
    pub fn poll_completion(&mut self) -> Option<(T, Result<Output, Error>)> {
        self.completions.pop_front()
    }

    /// When [`Core::tick`] is next due, on the monotonic clock. It may be in the past.
    pub fn next_timer(&self) -> Option<Duration> {
        Some(self.sweep_at.min(self.watch_at)).filter(|&at| at != NEVER)
    }

    /// Does what is due. It costs next to nothing if called early.
    pub fn tick(&mut self, now: Now) {
        if self.watch_at <= now.monotonic {
            self.watch_links(now);
        }
        if self.sweep_at <= now.monotonic {
            self.sweep_operations(now);
        }
    }

    /// The newest description of the cluster that has been seen.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.topology.as_ref().map(|topology| &*topology.cluster)
    }

    fn finish(&mut self, key: usize, result: Result<Output, Error>) {
        let tag = self.remove(key);
        self.completions.push_back((tag, result));
    }

    fn remove(&mut self, key: usize) -> T {
        let operation = self.operations.remove(key);
        self.operation_bytes -= operation.work.bytes();
        operation.tag
    }

    fn stir(&mut self, now: Now) {
        self.stirred = true;
        self.sweep_at = self.sweep_at.min(now.monotonic);
    }

    fn next_serial(&mut self) -> u32 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// From half of `wait` to all of it, so that clients do not retry in step.
    fn jittered(&mut self, wait: Duration) -> Duration {
        wait * self.random.u32(512..=1024) / 1024
    }
}

pub(crate) fn queue_full() -> Error {
    let message = "the client's queue is full; keep fewer operations in flight or try again later";
    Error::new(ErrorKind::Refused, message)
}
