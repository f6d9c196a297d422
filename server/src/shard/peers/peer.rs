//! One member as a shard sees it: a link to each of its shards, dialled when first needed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Class, Env};
use ringkv_wire::message::Failure;
use ringkv_wire::peer::ReplicaRequest;
use ringkv_wire::status::Health;
use ringkv_wire::{Histogram, Member, Slice};

use super::Dialler;
use super::link::Link;
use crate::error::{overloaded, unavailable, unknown};
use crate::shard::outcome::Caller;
use crate::transport::{Channel, Connection, TransportError, dial_peer};

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// After a failed dial, calls are declined for this long without another.
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// How long a replica that was too slow for a read stays the last choice.
const SHUN: Duration = Duration::from_millis(250);
/// What a queued call costs beside its body.
const QUEUED_CALL_BYTES: usize = 256;

pub(in crate::shard) struct Peer<E: Env> {
    dialler: Rc<Dialler<E>>,
    member: Member,
    pub(super) health: Cell<Health>,
    /// From its last handshake. A restart may change it.
    shards: Cell<u16>,
    slots: RefCell<BTreeMap<u16, Slot<Channel<E>>>>,
    /// Why the last dial failed, and when the next may start.
    unreachable: RefCell<Option<(Failure, Duration)>>,
    shunned_until: Cell<Duration>,
    pub(super) call_times: RefCell<Histogram>,
}

enum Slot<S> {
    Dialling { queued: Vec<QueuedCall>, bytes: usize },
    Open(Rc<Link<S>>),
}

struct QueuedCall {
    slice: Slice,
    request: ReplicaRequest,
    body: Box<[u8]>,
    caller: Caller,
}

impl<E: Env> Peer<E> {
    pub(super) fn new(dialler: Rc<Dialler<E>>, member: Member) -> Rc<Self> {
        let (slots, unreachable, shunned_until, call_times) = Default::default();
        let (health, shards) = (Cell::new(Health::Healthy), Cell::new(1));
        Rc::new(Self {
            dialler,
            member,
            health,
            shards,
            slots,
            unreachable,
            shunned_until,
            call_times,
        })
    }

    pub(super) fn leads_to(&self, member: &Member) -> bool {
        (self.member.id, self.member.peer_address) == (member.id, member.peer_address)
    }

    #[inline]
    pub(in crate::shard) fn health(&self) -> Health {
        self.health.get()
    }

    /// Its health, or at best SUSPECTED if this shard has lately found it unreachable or slow.
    pub(in crate::shard) fn standing(&self, now: Duration) -> Health {
        match now < self.shunned_until.get() || self.unreachable.borrow().is_some() {
            true => self.health().max(Health::Suspected),
            false => self.health(),
        }
    }

    pub(in crate::shard) fn shun(&self, now: Duration) {
        self.shunned_until.set(now + SHUN);
    }

    /// How many calls the shard that holds `slice` has yet to answer.
    pub(in crate::shard) fn backlog(&self, slice: Slice) -> usize {
        match self.slots.borrow().get(&slice.shard(self.shards.get())) {
            None => 0,
            Some(Slot::Dialling { queued, .. }) => queued.len(),
            Some(Slot::Open(link)) => link.open_calls(),
        }
    }

    /// The caller is always answered, and with `Unknown` only if the request may have left.
    #[inline]
    pub(in crate::shard) fn call(
        self: &Rc<Self>,
        slice: Slice,
        request: ReplicaRequest,
        body: &[u8],
        caller: Caller,
    ) {
        let Dialler { env, tasks, link_bytes_max, .. } = &*self.dialler;
        let shard = slice.shard(self.shards.get());
        let mut slots = self.slots.borrow_mut();
        if !slots.contains_key(&shard) {
            if let Some((failure, redial_at)) = &*self.unreachable.borrow()
                && env.now() < *redial_at
            {
                return caller.answer(failure.clone());
            }
            tasks.spawn(env, Class::Foreground, self.clone().run_link(shard));
        }
        match slots.entry(shard).or_insert(Slot::Dialling { queued: Vec::new(), bytes: 0 }) {
            Slot::Open(link) => link.call(env, request, body, caller, *link_bytes_max),
            Slot::Dialling { bytes, .. } if *bytes > *link_bytes_max => {
                caller.answer(overloaded("requests are waiting for a peer"));
            }
            Slot::Dialling { queued, bytes } => {
                *bytes += QUEUED_CALL_BYTES + body.len();
                queued.push(QueuedCall { slice, request, body: body.into(), caller });
            }
        }
    }

    async fn run_link(self: Rc<Self>, shard: u16) {
        let Dialler { env, identity, tasks, .. } = &*self.dialler;
        let address = self.member.address;
        let dial = dial_peer(env, identity, &self.member, Some(shard));
        let dialled = tasks.unless_stopped(env.before(env.now() + DIAL_TIMEOUT, dial)).await;
        let Some(Slot::Dialling { queued, .. }) = self.slots.borrow_mut().remove(&shard) else {
            unreachable!("only this task changes its slot");
        };

        let (Connection { socket, reader }, welcome) = match dialled.flatten() {
            Some(Ok(dialled)) => dialled,
            failed => {
                let cause = failed.and_then(Result::err).unwrap_or(TransportError::TimedOut);
                let failure = unavailable(format!("{address} is unreachable: {cause}"));
                let redial_at = env.now() + REDIAL_PAUSE;
                if self.unreachable.replace(Some((failure.clone(), redial_at))).is_none() {
                    tracing::warn!("{failure}");
                }
                return queued.into_iter().for_each(|call| call.caller.answer(failure.clone()));
            }
        };
        if self.unreachable.take().is_some() {
            tracing::info!("{address} is reachable again");
        }

        let link = Rc::new(Link::new(socket));
        self.shards.set(welcome.shards.max(1));
        self.slots.borrow_mut().insert(shard, Slot::Open(link.clone()));
        // They are routed afresh, since the number of shards may be news.
        for QueuedCall { slice, request, body, caller } in queued {
            self.call(slice, request, &body, caller);
        }

        let cause = tasks.unless_stopped(link.run(env, reader, &self.call_times)).await;
        let cause = cause.unwrap_or(TransportError::Closed);
        self.slots.borrow_mut().remove(&shard);
        link.close(&unknown(format!("the link to {address} broke: {cause}")));
    }
}
