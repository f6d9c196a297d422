//! TCP between machines.
//!
//! `connection` moves the bytes, `socket` implements the traits, and this file holds the links and
//! the controls for tests.

mod connection;
mod socket;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::rc::{Rc, Weak};
use std::time::Duration;

use ringkv_env::Signal;
pub use socket::{Detached, SimListener, SimSocket};

use self::connection::Connection;
use self::socket::Backlog;
use crate::Machine;
use crate::executor::Executor;

const DELAY_DEFAULT: RangeInclusive<Duration> =
    Duration::from_micros(20)..=Duration::from_micros(300);
const FIRST_IP: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

/// The test's handle on the links. Each control acts on one direction, `from` to `to`.
#[derive(Clone)]
pub struct Network(Rc<Shared>);

struct Shared {
    executor: Rc<Executor>,
    state: RefCell<State>,
    /// Notified when a link or a machine comes back.
    mended: Signal,
}

#[derive(Default)]
struct State {
    powered: Vec<bool>,
    /// Only those that a test has touched.
    links: BTreeMap<(Host, Host), Link>,
    listeners: BTreeMap<(Host, u16), Rc<Backlog>>,
    connections: Vec<Weak<Connection>>,
    detached: BTreeMap<u64, SimSocket>,
    detachments: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Host(u32);

/// Whether the peer of a lost socket is told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loss {
    Announced,
    Silent,
}

#[derive(Default)]
struct Link {
    flow: Flow,
    delay: Option<RangeInclusive<Duration>>,
    flips_due: usize,
    carried_bytes: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Flow {
    #[default]
    Open,
    Stalled,
    Cut,
}

impl Host {
    pub(crate) fn ip(self) -> IpAddr {
        Ipv4Addr::from_bits(FIRST_IP.to_bits() + self.0).into()
    }
}

impl Network {
    pub(crate) fn new(executor: Rc<Executor>) -> Self {
        Self(Rc::new(Shared { executor, state: RefCell::default(), mended: Signal::default() }))
    }

    /// Nothing gets through, and connects hang. Connections that lose bytes are reset on healing.
    pub fn cut(&self, from: &Machine, to: &Machine) {
        self.change(from, to, |link| link.flow = Flow::Cut);
    }

    /// Cuts both directions between every machine of one side and every machine of the other.
    pub fn partition(&self, side: &[Machine], other_side: &[Machine]) {
        for (one, other) in side.iter().flat_map(|one| other_side.iter().map(move |it| (one, it))) {
            self.cut(one, other);
            self.cut(other, one);
        }
    }

    /// Holds bytes and connects back, and delivers them all on healing.
    pub fn stall(&self, from: &Machine, to: &Machine) {
        self.change(from, to, |link| link.flow = Flow::Stalled);
    }

    pub fn set_delay(&self, from: &Machine, to: &Machine, delay: RangeInclusive<Duration>) {
        self.change(from, to, |link| link.delay = Some(delay));
    }

    /// Flips one bit of the next bytes that are sent.
    pub fn flip_bit(&self, from: &Machine, to: &Machine) {
        self.change(from, to, |link| link.flips_due += 1);
    }

    /// Breaks all connections between the two. Each loses a suffix of what was on its way.
    pub fn reset(&self, one: &Machine, other: &Machine) {
        let hosts = [one.0.host, other.0.host];
        for connection in self.connections() {
            if connection.hosts == hosts || connection.hosts == [hosts[1], hosts[0]] {
                connection.reset();
            }
        }
    }

    pub fn heal(&self, from: &Machine, to: &Machine) {
        self.0.state.borrow_mut().links.remove(&(from.0.host, to.0.host));
        self.deliver_held();
    }

    pub fn heal_all(&self) {
        self.0.state.borrow_mut().links.clear();
        self.deliver_held();
    }

    /// Since a test first touched the link, or last healed it.
    pub fn carried_bytes(&self, from: &Machine, to: &Machine) -> u64 {
        self.0
            .state
            .borrow()
            .links
            .get(&(from.0.host, to.0.host))
            .map_or(0, |link| link.carried_bytes)
    }

    fn count(&self, from: Host, to: Host, bytes: u64) {
        self.0
            .state
            .borrow_mut()
            .links
            .entry((from, to))
            .and_modify(|link| link.carried_bytes += bytes);
    }

    fn change(&self, from: &Machine, to: &Machine, change: impl FnOnce(&mut Link)) {
        change(self.0.state.borrow_mut().links.entry((from.0.host, to.0.host)).or_default());
    }

    fn deliver_held(&self) {
        for connection in self.connections() {
            connection.deliver(0);
            connection.deliver(1);
        }
        self.0.mended.notify();
    }

    fn connections(&self) -> Vec<Rc<Connection>> {
        self.0.state.borrow().connections.iter().filter_map(Weak::upgrade).collect()
    }

    fn register(&self, connection: &Rc<Connection>) {
        let connections = &mut self.0.state.borrow_mut().connections;
        if connections.len() == connections.capacity() {
            connections.retain(|connection| connection.strong_count() > 0);
            connections.reserve(connections.len());
        }
        connections.push(Rc::downgrade(connection));
    }

    /// What happens to bytes now. Those for a machine without power are sent again until it is on.
    fn flow(&self, from: Host, to: Host) -> Flow {
        let state = self.0.state.borrow();
        match state.links.get(&(from, to)).map_or(Flow::Open, |link| link.flow) {
            Flow::Open if !state.powered[to.0 as usize] => Flow::Stalled,
            flow => flow,
        }
    }

    /// When something sent now would arrive.
    fn arrival(&self, from: Host, to: Host) -> Duration {
        let delay = self.0.state.borrow().links.get(&(from, to)).and_then(|it| it.delay.clone());
        self.0.executor.now() + self.0.executor.random.duration(delay.unwrap_or(DELAY_DEFAULT))
    }

    fn take_flip(&self, from: Host, to: Host) -> bool {
        let mut state = self.0.state.borrow_mut();
        let link = state.links.get_mut(&(from, to)).filter(|link| link.flips_due > 0);
        link.map(|link| link.flips_due -= 1).is_some()
    }

    fn resolve(&self, ip: IpAddr, local: Host) -> Option<Host> {
        if ip.is_loopback() || ip.is_unspecified() {
            return Some(local);
        }
        (0..self.0.state.borrow().powered.len() as u32).map(Host).find(|host| host.ip() == ip)
    }

    pub(crate) fn add_host(&self) -> Host {
        let mut state = self.0.state.borrow_mut();
        state.powered.push(true);
        Host(state.powered.len() as u32 - 1)
    }

    pub(crate) fn set_power(&self, host: Host, on: bool) {
        let was_on = replace(&mut self.0.state.borrow_mut().powered[host.0 as usize], on);
        if on && !was_on {
            self.deliver_held();
        }
    }

    pub(crate) fn end_process(&self, host: Host, loss: Loss) {
        for connection in self.connections() {
            for side in (0..2).filter(|&side| connection.hosts[side] == host) {
                connection.abort(side, loss);
            }
        }
        let mut listeners = take(&mut self.0.state.borrow_mut().listeners);
        listeners.retain(|&(owner, _), _| owner != host);
        self.0.state.borrow_mut().listeners = listeners;
    }

    /// Drops the sockets that the network holds, which hold the network in turn.
    pub(crate) fn close(&self) {
        let mut state = self.0.state.borrow_mut();
        let held = (take(&mut state.listeners), take(&mut state.detached));
        drop(state);
        drop(held);
    }
}
