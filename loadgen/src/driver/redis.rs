//! One pipelined connection to a Redis-protocol server.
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

use super::resp::{self, Decoded};
use super::{Action, Answer, Driver};
use crate::checker::Ticket;
use crate::value::Value;

pub(crate) struct Redis {
    address: SocketAddr,
    timeout: Duration,
    /// Whether a socket has been asked for.
    dialled: bool,
    /// Why the connection is to be dropped at the next tick.
    trouble: Option<String>,
    actions: VecDeque<Action<()>>,
    /// With their deadlines, oldest first. The first `sent` have left the outbox.
    requests: VecDeque<(Ticket, Duration)>,
    sent: usize,
    outbox: Vec<u8>,
    /// The start of a reply whose end has not arrived.
    inbox: Vec<u8>,
}

impl Redis {
    pub(crate) fn new(address: SocketAddr, timeout: Duration) -> Self {
        Self {
            address,
            timeout,
            dialled: false,
            trouble: None,
            actions: VecDeque::new(),
            requests: VecDeque::new(),
            sent: 0,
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
            match resp::decode(if in_place { bytes } else { &self.inbox })? {
                Decoded::Complete { answer, bytes: length } => {
                    self.sent = self.sent.checked_sub(1).ok_or("it replied to no request")?;
                    end(self.requests.pop_front().expect("it was counted as sent").0, answer);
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

impl Driver for Redis {
    type Link = ();

    fn slot((): ()) -> usize {
        0
    }

    fn submit(&mut self, now: Now, ticket: Ticket, value: Option<Value>, _: Option<Level>) {
        if !mem::replace(&mut self.dialled, true) {
            self.actions.push_back(Action::Connect((), self.address));
        } else if self.outbox.is_empty() {
            self.actions.push_back(Action::Send(()));
        }
        resp::encode(&mut self.outbox, &ticket.key().bytes(), value);
        self.requests.push_back((ticket, now.monotonic + self.timeout));
    }

    fn poll_action(&mut self) -> Option<Action<()>> {
        self.actions.pop_front()
    }

    fn take_unsent(&mut self, _: Now, (): (), out: &mut Vec<u8>) {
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
        for (at, &(ticket, _)) in self.requests.iter().enumerate() {
            end(ticket, if at < self.sent { Answer::Unknown(&why) } else { Answer::Refused(&why) });
        }
        let mut actions = mem::take(&mut self.actions);
        actions.push_back(Action::Close(()));
        *self = Self { actions, ..Self::new(self.address, self.timeout) };
    }

    fn next_timer(&self) -> Option<Duration> {
        self.requests.front().map(|&(_, deadline)| deadline)
    }
}
