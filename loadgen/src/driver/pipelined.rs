//! One pipelined connection of a protocol without request ids: Redis's, or HTTP.
//!
//! Replies come in order, so any trouble, a timeout included, fails all that is in flight and
//! drops the connection. The next request dials again. Nothing is retried.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;
use std::{io, mem};

use ringkv_client::Level;
use ringkv_client::core::Now;

use super::{Action, Driver};
use crate::answer::Answer;
use crate::checker::Ticket;
use crate::value::{KEY_BYTES, Value};

pub(crate) trait Codec: Clone {
    /// A put if there is a value, and otherwise a get.
    fn encode(
        &self,
        out: &mut Vec<u8>,
        key: &[u8; KEY_BYTES],
        value: Option<Value>,
        level: Option<Level>,
    );

    fn decode(buffer: &[u8]) -> Result<Decoded<'_>, &'static str>;

    /// Requests that follow each batch with writes in it. Those are done once the last of these is.
    fn barrier(&self) -> &[Vec<u8>] {
        &[]
    }
}

/// What a reply is owed to.
#[derive(Clone, Copy)]
enum Owed {
    Request(Ticket),
    Barrier { is_last: bool },
}

/// What the front of a buffer holds.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decoded<'a> {
    Complete {
        answer: Answer<'a>,
        bytes: usize,
    },
    /// The buffer must hold `bytes` in all before more can be said.
    Incomplete {
        bytes: usize,
    },
}

pub(crate) struct Pipelined<C> {
    codec: C,
    address: SocketAddr,
    timeout: Duration,
    /// Whether a socket has been asked for.
    dialled: bool,
    /// Why the connection is to be dropped at the next tick.
    trouble: Option<String>,
    actions: VecDeque<Action<()>>,
    /// With their deadlines, oldest first. The first `sent` have left the outbox.
    requests: VecDeque<(Owed, Duration)>,
    sent: usize,
    /// Writes that were acknowledged, and wait for the barrier behind them.
    held: Vec<(Ticket, Duration)>,
    outbox_has_writes: bool,
    outbox: Vec<u8>,
    /// The start of a reply whose end has not arrived.
    inbox: Vec<u8>,
}

impl<C: Codec> Pipelined<C> {
    pub(crate) fn new(codec: C, address: SocketAddr, timeout: Duration) -> Self {
        Self {
            codec,
            address,
            timeout,
            dialled: false,
            trouble: None,
            actions: VecDeque::new(),
            requests: VecDeque::new(),
            sent: 0,
            held: Vec::new(),
            outbox_has_writes: false,
            outbox: Vec::new(),
            inbox: Vec::new(),
        }
    }

    fn fail(&mut self, why: impl Display) {
        self.trouble.get_or_insert_with(|| format!("{}: {why}", self.address));
    }

    /// Whole replies are read where they lie. Only one that is cut short is copied.
    fn take_replies(
        &mut self,
        mut bytes: &[u8],
        mut end: impl FnMut(Ticket, Answer<'_>),
    ) -> Result<(), &'static str> {
        loop {
            let in_place = self.inbox.is_empty();
            match C::decode(if in_place { bytes } else { &self.inbox })? {
                Decoded::Complete { answer, bytes: length } => {
                    self.sent = self.sent.checked_sub(1).ok_or("it replied to no request")?;
                    match self.requests.pop_front().expect("it was counted as sent") {
                        (Owed::Request(ticket), deadline)
                            if !self.codec.barrier().is_empty() && answer == Answer::Done =>
                        {
                            self.held.push((ticket, deadline));
                        }
                        (Owed::Request(ticket), _) => end(ticket, answer),
                        (Owed::Barrier { is_last: false }, _) => {}
                        (Owed::Barrier { is_last: true }, _) => {
                            // The writes have been applied, whatever became of their barrier.
                            let answer = match answer {
                                Answer::Refused(why) => Answer::Unknown(why),
                                other => other,
                            };
                            self.held.drain(..).for_each(|(ticket, _)| end(ticket, answer));
                        }
                    }
                    bytes = &bytes[if in_place { length } else { 0 }..];
                    self.inbox.clear();
                }
                Decoded::Incomplete { .. } if bytes.is_empty() => return Ok(()),
                Decoded::Incomplete { bytes: length } => {
                    let (part, rest) = bytes.split_at(bytes.len().min(length - self.inbox.len()));
                    self.inbox.extend_from_slice(part);
                    bytes = rest;
                }
            }
        }
    }
}

impl<C: Codec> Driver for Pipelined<C> {
    type Link = ();

    fn slot((): ()) -> usize {
        0
    }

    fn submit(&mut self, now: Now, ticket: Ticket, value: Option<Value>, level: Option<Level>) {
        if !mem::replace(&mut self.dialled, true) {
            self.actions.push_back(Action::Connect((), self.address));
        } else if self.outbox.is_empty() {
            self.actions.push_back(Action::Send(()));
        }
        self.outbox_has_writes |= value.is_some();
        self.codec.encode(&mut self.outbox, &ticket.key().bytes(), value, level);
        self.requests.push_back((Owed::Request(ticket), now.monotonic + self.timeout));
    }

    fn poll_action(&mut self) -> Option<Action<()>> {
        self.actions.pop_front()
    }

    fn take_unsent(&mut self, now: Now, (): (), out: &mut Vec<u8>) {
        let barrier =
            if mem::take(&mut self.outbox_has_writes) { self.codec.barrier() } else { &[] };
        for (at, request) in barrier.iter().enumerate() {
            self.outbox.extend_from_slice(request);
            let owed = Owed::Barrier { is_last: at + 1 == barrier.len() };
            self.requests.push_back((owed, now.monotonic + self.timeout));
        }
        mem::swap(out, &mut self.outbox);
        self.sent = self.requests.len();
    }

    fn receive(&mut self, _: Now, (): (), bytes: &[u8], end: impl FnMut(Ticket, Answer<'_>)) {
        if let Err(why) = self.take_replies(bytes, end) {
            self.fail(why);
        }
    }

    fn failed(&mut self, _: Now, (): (), error: io::Error) {
        self.fail(error);
    }

    fn tick(&mut self, now: Now, mut end: impl FnMut(Ticket, Answer<'_>)) {
        if self.next_timer().is_some_and(|deadline| deadline <= now.monotonic) {
            self.fail("no reply came within --timeout");
        }
        let Some(why) = self.trouble.take() else { return };
        self.held.iter().for_each(|&(ticket, _)| end(ticket, Answer::Unknown(&why)));
        for (at, &(owed, _)) in self.requests.iter().enumerate() {
            let Owed::Request(ticket) = owed else { continue };
            end(ticket, if at < self.sent { Answer::Unknown(&why) } else { Answer::Refused(&why) });
        }
        let mut actions = mem::take(&mut self.actions);
        actions.push_back(Action::Close(()));
        *self = Self { actions, ..Self::new(self.codec.clone(), self.address, self.timeout) };
    }

    fn next_timer(&self) -> Option<Duration> {
        let held = self.held.first().map(|&(_, deadline)| deadline);
        held.or(self.requests.front().map(|&(_, deadline)| deadline))
    }
}
