//! The blocking API.
//!
//! It has no thread of its own. One of the callers that are waiting polls the sockets for all of
//! them, and hands that job on when its own result comes. A lone caller's get is so one write, one
//! poll and one read, all on its own thread. After a pause there is one more poll, before the
//! write.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::Duration;

use mio::{Events, Poll, Registry, Token, Waker};
use slab::Slab;

use crate::core::{Core, Now, Output, Request, TIMEOUT_DEFAULT, queue_full};
use crate::sockets::{READ_BUFFER_BYTES, Sockets};
use crate::system::{self, Clocks};
use crate::{ConnectOptions, Error, ErrorKind};

/// Sockets that went unwatched for longer than this are looked at before they are written to. A
/// write to a connection that has died would turn a sure refusal into an unknown outcome.
const UNWATCHED_MAX: Duration = Duration::from_millis(1);
/// How often a caller that may give up is asked whether it does.
const ASK_PERIOD: Duration = Duration::from_millis(50);
const EVENTS_MAX: usize = 256;
const WAKER_TOKEN: Token = Token(usize::MAX);
const POISONED: &str = "another caller panicked inside the client";

/// A client whose calls block. Clones share their connections, and any number of threads may call
/// at once. It needs no async runtime and does not mind one.
///
/// ```
/// # let Ok(address) = std::env::var("RINGKV_TEST_ADDR") else { return Ok(()) };
/// let client = ringkv_client::blocking::Client::connect(&address)?;
/// let receipt = client.put("farewell", "goodbye")?;
/// let entry = client.get("farewell")?.expect("a done write is read back");
/// assert_eq!((&entry.value[..], entry.timestamp), (&b"goodbye"[..], receipt.timestamp));
/// # Ok::<(), ringkv_client::Error>(())
/// ```
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    timeout: Option<Duration>,
}

struct Shared {
    clocks: Clocks,
    registry: Registry,
    /// Interrupts the caller that polls.
    waker: Waker,
    room: Condvar,
    state: Mutex<State>,
}

struct State {
    /// Its tags are keys of `calls`.
    core: Core<usize>,
    sockets: Sockets,
    buffer: Box<[u8]>,
    calls: Slab<Call>,
    /// `None` while a caller is polling with it.
    poller: Option<(Poll, Events)>,
    /// When that caller will wake by itself.
    polling_until: Duration,
    polled_at: Duration,
    waiting_for_room: usize,
    parked: usize,
}

struct Call {
    /// Set while its caller is parked.
    parked: Option<Thread>,
    result: Option<Result<Output, Error>>,
    /// Its caller has given up, so nobody will take the result.
    is_abandoned: bool,
}

/// A caller's say in whether its waits go on.
#[derive(Default)]
struct Patience<'a> {
    /// With the time at which it is next asked.
    keep_waiting: Option<(&'a mut dyn FnMut() -> bool, Duration)>,
    has_ended: bool,
}

impl Patience<'_> {
    fn ask_at(&self) -> Duration {
        self.keep_waiting.as_ref().map_or(Duration::MAX, |(_, at)| *at)
    }
}

type Guard<'a> = MutexGuard<'a, State>;

impl Client {
    /// As [`new`](Self::new), but with `options` in place of the environment.
    pub fn with_options(addresses: &str, options: ConnectOptions) -> Result<Self, Error> {
        let core = Core::new(system::config(addresses, options)?);
        let failed =
            |error| Error::new(ErrorKind::Refused, format!("cannot poll sockets: {error}"));
        let poll = Poll::new().map_err(failed)?;
        let registry = poll.registry().try_clone().map_err(failed)?;
        let waker = Waker::new(&registry, WAKER_TOKEN).map_err(failed)?;
        let state = Mutex::new(State {
            core,
            sockets: Sockets::default(),
            buffer: vec![0; READ_BUFFER_BYTES].into(),
            calls: Slab::new(),
            poller: Some((poll, Events::with_capacity(EVENTS_MAX))),
            polling_until: Duration::ZERO,
            polled_at: Duration::ZERO,
            waiting_for_room: 0,
            parked: 0,
        });
        let shared =
            Shared { clocks: Clocks::start(), registry, waker, room: Condvar::new(), state };
        Ok(Self { shared: Arc::new(shared), timeout: None })
    }

    crate::operations::operations!();

    /// As [`run_all`](Self::run_all), but asks `keep_waiting` every 50 ms, and gives `None` once it
    /// says no. The requests may then still take effect. It may use the client itself.
    pub fn run_all_while(
        &self,
        requests: &[Request<'_>],
        mut keep_waiting: impl FnMut() -> bool,
    ) -> Option<Vec<Result<Output, Error>>> {
        let ask_at = self.shared.clocks.now().monotonic + ASK_PERIOD;
        let mut patience =
            Patience { keep_waiting: Some((&mut keep_waiting, ask_at)), has_ended: false };
        let timeout = self.timeout.unwrap_or(TIMEOUT_DEFAULT);
        let results = self.shared.call_all(requests, timeout, &mut patience);
        (!patience.has_ended).then_some(results)
    }

    fn call(&self, request: Request<'_>, timeout: Duration) -> Result<Output, Error> {
        let patience = &mut Patience::default();
        let (state, call) = self.shared.start(request, timeout, patience)?;
        self.shared.wait(state, call, patience)
    }

    fn call_all(&self, requests: &[Request<'_>], timeout: Duration) -> Vec<Result<Output, Error>> {
        self.shared.call_all(requests, timeout, &mut Patience::default())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

impl Shared {
    fn lock(&self) -> Guard<'_> {
        self.state.lock().expect(POISONED)
    }

    fn call_all(
        &self,
        requests: &[Request<'_>],
        timeout: Duration,
        patience: &mut Patience<'_>,
    ) -> Vec<Result<Output, Error>> {
        let (mut rest, mut results) = (requests.iter().copied(), Vec::new());
        let deadline = self.clocks.now().monotonic.saturating_add(timeout);
        while !patience.has_ended
            && let Some(first) = rest.next()
        {
            let timeout = deadline.saturating_sub(self.clocks.now().monotonic);
            if timeout.is_zero() && !results.is_empty() {
                results.push(Err(queue_full()));
                continue;
            }
            let (mut state, call) = match self.start(first, timeout, patience) {
                Ok(started) => started,
                Err(error) => {
                    results.push(Err(error));
                    continue;
                }
            };
            // All that fit leave together.
            let (now, mut calls) = (self.clocks.now(), vec![call]);
            while state.core.has_room()
                && let Some(request) = rest.next()
            {
                calls.push(state.submit(now, request, timeout));
            }
            self.act(&mut state, now);
            drop(state);
            results.extend(calls.into_iter().map(|call| self.wait(self.lock(), call, patience)));
        }
        results
    }

    fn start(
        &self,
        request: Request<'_>,
        mut timeout: Duration,
        patience: &mut Patience<'_>,
    ) -> Result<(Guard<'_>, usize), Error> {
        let mut state = self.lock();
        let mut now = self.clocks.now();
        if state.poller.is_some() && now.monotonic > state.polled_at + UNWATCHED_MAX {
            state = self.poll(state, now, now.monotonic);
        }
        let deadline = now.monotonic.saturating_add(timeout);
        while !state.core.has_room() {
            let until = deadline.min(now.monotonic + ASK_PERIOD);
            if state.poller.is_some() {
                // Nobody else need be waiting: abandoned calls take up room too.
                state = self.poll(state, now, until);
            } else {
                state.waiting_for_room += 1;
                state = self.room.wait_timeout(state, until - now.monotonic).expect(POISONED).0;
                state.waiting_for_room -= 1;
            }
            state = self.ask(state, patience);
            now = self.clocks.now();
            timeout = deadline.saturating_sub(now.monotonic);
            if timeout.is_zero() || patience.has_ended {
                state.hand_on();
                return Err(queue_full());
            }
        }
        // Other callers may have given the core a later time while the lock was away.
        now.monotonic = now.monotonic.max(state.polled_at);
        let call = state.submit(now, request, timeout);
        self.act(&mut state, now);
        Ok((state, call))
    }

    fn wait<'a>(
        &'a self,
        mut state: Guard<'a>,
        call: usize,
        patience: &mut Patience<'_>,
    ) -> Result<Output, Error> {
        loop {
            if let Some(result) = state.calls[call].result.take() {
                state.calls.remove(call);
                state.hand_on();
                return result;
            }
            if patience.has_ended {
                state.calls[call].is_abandoned = true;
                state.hand_on();
                return Err(Error::new(ErrorKind::Unknown, "the caller stopped waiting"));
            }
            let now = self.clocks.now();
            if state.poller.is_some() {
                state = self.poll(state, now, patience.ask_at());
            } else {
                state.calls[call].parked = Some(thread::current());
                state.parked += 1;
                drop(state);
                thread::park_timeout(patience.ask_at().saturating_sub(now.monotonic));
                state = self.lock();
                state.calls[call].parked = None;
                state.parked -= 1;
            }
            state = self.ask(state, patience);
        }
    }

    /// Asks if it is time to. The answer may take long, so others get the lock and the polling.
    fn ask<'a>(&'a self, mut state: Guard<'a>, patience: &mut Patience<'_>) -> Guard<'a> {
        let Some((keep_waiting, at)) = &mut patience.keep_waiting else { return state };
        if self.clocks.now().monotonic < *at {
            return state;
        }
        state.hand_on();
        drop(state);
        patience.has_ended = !keep_waiting();
        *at = self.clocks.now().monotonic + ASK_PERIOD;
        self.lock()
    }

    /// Waits for the sockets without the lock, no longer than the core's timer, and then serves them.
    fn poll<'a>(&'a self, mut state: Guard<'a>, now: Now, until: Duration) -> Guard<'a> {
        let (mut poll, mut events) = state.poller.take().expect("nobody else is polling");
        let until = state.core.next_timer().map_or(until, |at| at.min(until));
        state.polling_until = until;
        drop(state);
        // Only a signal makes it fail, and then the caller's loop comes back here.
        _ = poll.poll(&mut events, Some(until.saturating_sub(now.monotonic)));

        let mut guard = self.lock();
        let state = &mut *guard;
        let now = self.clocks.now();
        for event in events.iter().filter(|event| event.token() != WAKER_TOKEN) {
            state.sockets.ready(&mut state.core, now, event, &mut state.buffer);
        }
        state.poller = Some((poll, events));
        state.polled_at = now.monotonic;
        state.core.tick(now);
        self.act(state, now);
        guard
    }

    fn act(&self, state: &mut State, now: Now) {
        state.sockets.act(&mut state.core, now, &self.registry);
        while let Some((call, result)) = state.core.poll_completion() {
            if state.calls[call].is_abandoned {
                state.calls.remove(call);
                continue;
            }
            state.calls[call].result = Some(result);
            state.calls[call].parked.take().inspect(|thread| thread.unpark());
        }
        if state.waiting_for_room > 0 && state.core.has_room() {
            self.room.notify_all();
        }
        if state.poller.is_none()
            && let Some(at) = state.core.next_timer().filter(|&at| at < state.polling_until)
        {
            state.polling_until = at;
            self.waker.wake().expect("the poll is alive");
        }
    }
}

impl State {
    fn submit(&mut self, now: Now, request: Request<'_>, timeout: Duration) -> usize {
        let call = self.calls.insert(Call { parked: None, result: None, is_abandoned: false });
        self.core.submit(now, request, timeout, call);
        call
    }

    /// Wakes a parked caller to take over the polling, if nobody has it.
    fn hand_on(&mut self) {
        if self.parked > 0
            && self.poller.is_some()
            && let Some(thread) = self.calls.iter_mut().find_map(|(_, call)| call.parked.take())
        {
            thread.unpark();
        }
    }
}
