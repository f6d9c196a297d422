//! The bytes of a link: requests out, and greetings and answers in.

use std::fmt::Display;
use std::mem;

use ringkv_wire::frame::{self, Decoded};
use ringkv_wire::handshake::{self, Greeting};
use ringkv_wire::limits::{FRAME_BYTES_MAX, SHARDS_MAX};
use ringkv_wire::message::{self, Answer, Reply};
use ringkv_wire::{Epoch, RowRef};

use super::link::{Ping, recycle};
use super::node::{Health, PATIENCE_MAX};
use super::topology::OTHER_CLUSTER;
use super::{Action, Core, LinkId, Now, Output};
use crate::ErrorKind;

/// Encoding stops past this, so that requests behind a full socket can still be withdrawn.
const BATCH_BYTES_MAX: usize = 256 << 10;
/// No attempt has this id, since no operation has so high a key.
const PING_ID: u64 = u64::MAX;

impl<T> Core<T> {
    /// The bytes to write next. Report what the socket took by [`Core::sent`] before any other
    /// call: bytes that were not reported count as never having left. A driver whose writes finish
    /// later copies the bytes and reports them all at once.
    pub fn unsent(&mut self, now: Now, link: LinkId) -> &[u8] {
        if !self.is_open(link) {
            return &[];
        }
        if self.links[link.index].outbox.is_empty() {
            self.fill_outbox(now, link.index);
            self.links[link.index].seal(&mut self.plain);
        }
        let link = &mut self.links[link.index];
        link.announced = !link.outbox.is_empty();
        &link.outbox[link.outbox_sent..]
    }

    /// The first `bytes` of [`Core::unsent`] have left, or may have.
    pub fn sent(&mut self, link: LinkId, bytes: usize) {
        if !self.is_open(link) {
            return;
        }
        let link = &mut self.links[link.index];
        link.outbox_sent += bytes;
        link.stream_sent += bytes as u64;
        assert!(link.outbox_sent <= link.outbox.len(), "more was sent than was handed out");
        if link.outbox_sent == link.outbox.len() {
            link.outbox_sent = 0;
            recycle(&mut link.outbox);
        }
    }

    /// Takes the next bytes of a link's stream.
    pub fn receive(&mut self, now: Now, link: LinkId, bytes: &[u8]) {
        self.take_in(now, link, bytes, &mut |core, tag, row| {
            core.completions.push_back((tag, Ok(Output::Found(row.to_row().into()))));
        });
    }

    /// As [`Core::receive`], but a get that finds a row completes through `found`, with no copy of
    /// the value, and not through [`Core::poll_completion`].
    pub fn receive_borrowed(
        &mut self,
        now: Now,
        link: LinkId,
        bytes: &[u8],
        mut found: impl FnMut(T, RowRef<'_>),
    ) {
        self.take_in(now, link, bytes, &mut |_, tag, row| found(tag, row));
    }

    /// The dial failed or the connection ended. `reason` may appear in errors.
    pub fn closed(&mut self, now: Now, link: LinkId, reason: impl Display) {
        if self.is_open(link) {
            self.fail_link(now, link.index, Health::Down, reason);
        }
    }

    fn is_open(&self, id: LinkId) -> bool {
        self.links.get(id.index).is_some_and(|link| link.id == id)
    }

    fn fill_outbox(&mut self, now: Now, index: usize) {
        let epoch = self.cluster().map_or(Epoch(0), |cluster| cluster.epoch);
        let link = &mut self.links[index];
        if link.welcome.is_none() {
            return;
        }
        if let Ping::Wanted { overdue_at, .. } = link.ping {
            let timeout_ms = PATIENCE_MAX.as_millis() as u32;
            let ping =
                message::Request { epoch, timeout_ms, operation: message::Operation::Describe };
            frame::encode(&mut link.outbox, PING_ID, &ping, &[]);
            link.ping = Ping::Sent { overdue_at };
        }
        let (was_idle, unanswered_before) = (link.is_idle(), link.unanswered);
        let mut shed = Vec::new();
        while link.outbox.len() < BATCH_BYTES_MAX
            && link.window.has_room(link.unanswered)
            && let Some(id) = link.queue.pop_front()
        {
            let Some(operation) = self.operations.get_mut(id.key()) else { continue };
            let Some(at) = operation.attempts.iter().position(|a| a.id == id) else { continue };
            if link.window.sheds(now.monotonic.saturating_sub(operation.attempts[at].started_at)) {
                operation.attempts.remove(at);
                shed.extend(operation.attempts.is_empty().then_some(id.key()));
                continue;
            }
            operation.encode(&mut link.outbox, id, epoch, now.monotonic);
            operation.attempts[at].stream_end = Some(link.stream_sent + link.outbox.len() as u64);
            link.unanswered += 1;
        }
        if link.unanswered > unanswered_before {
            link.last_request_at = now.monotonic;
            if was_idle {
                link.restart_quiet(now.monotonic);
            }
            self.arm(index);
        }
        for key in shed {
            self.operations[key].cause = Some("its node is overloaded; slow down".into());
            self.fail(key, ErrorKind::Refused, "the request was not sent");
        }
    }

    fn take_in(
        &mut self,
        now: Now,
        id: LinkId,
        bytes: &[u8],
        found: &mut impl FnMut(&mut Self, T, RowRef<'_>),
    ) {
        if !self.is_open(id) || bytes.is_empty() {
            return;
        }
        let link = &mut self.links[id.index];
        let Some(tls) = &mut link.tls else { return self.take_frames(now, id, bytes, found) };
        let mut plain = mem::take(&mut self.plain);
        let opened = tls.open(bytes, &mut plain);
        if tls.has_output() && !mem::replace(&mut link.announced, true) {
            self.actions.push_back(Action::Send(id));
        }
        self.take_frames(now, id, &plain, found);
        recycle(&mut plain);
        self.plain = plain;
        if let Err(error) = opened {
            self.closed(now, id, error);
        }
    }

    /// Whole frames are read where they lie. Only one that is cut short is copied.
    fn take_frames(
        &mut self,
        now: Now,
        id: LinkId,
        mut bytes: &[u8],
        found: &mut impl FnMut(&mut Self, T, RowRef<'_>),
    ) {
        let mut inbox = mem::take(&mut self.links[id.index].inbox);
        self.links[id.index].overdue_since = None;
        loop {
            let front = if inbox.is_empty() { bytes } else { &inbox };
            let step = self.take_frame(now, id.index, front, found);
            if !self.is_open(id) {
                return;
            }
            match step {
                Err(reason) => return self.fail_link(now, id.index, Health::Down, reason),
                Ok(Step::Took(length)) if inbox.is_empty() => bytes = &bytes[length..],
                Ok(Step::Took(_)) => recycle(&mut inbox),
                Ok(Step::Needs(_)) if bytes.is_empty() => break,
                Ok(Step::Needs(length)) => {
                    let missing = length - inbox.len();
                    let (part, rest) = bytes.split_at(missing.min(bytes.len()));
                    inbox.reserve(missing);
                    inbox.extend_from_slice(part);
                    bytes = rest;
                }
            }
        }
        let link = &mut self.links[id.index];
        link.inbox = inbox;
        link.restart_quiet(now.monotonic);
        self.arm(id.index);
    }

    fn take_frame(
        &mut self,
        now: Now,
        index: usize,
        buffer: &[u8],
        found: &mut impl FnMut(&mut Self, T, RowRef<'_>),
    ) -> Result<Step, String> {
        if self.links[index].welcome.is_none() {
            return match handshake::decode_opening(buffer).map_err(|error| error.to_string())? {
                Decoded::Incomplete { bytes } => Ok(Step::Needs(bytes)),
                Decoded::Complete { frame, bytes } => {
                    self.take_greeting(now, index, frame.head).map(|()| Step::Took(bytes))
                }
            };
        }
        let (frame, bytes) = match frame::decode::<Reply>(buffer, FRAME_BYTES_MAX) {
            Ok(Decoded::Complete { frame, bytes }) => (frame, bytes),
            Ok(Decoded::Incomplete { bytes }) => return Ok(Step::Needs(bytes)),
            Err(error) => return Err(error.to_string()),
        };
        let Reply { epoch, answer } = frame.head;
        if frame.id == PING_ID {
            self.take_pong(now, index, answer)?;
            return Ok(Step::Took(bytes));
        }
        let link = &mut self.links[index];
        link.unanswered = link.unanswered.saturating_sub(1);
        self.nodes[link.node].failures = 0;
        if !link.queue.is_empty() {
            self.announce(index);
        }
        self.hear_epoch(now, index, epoch);
        self.take_answer(now, index, frame.id, answer, frame.body, found)?;
        Ok(Step::Took(bytes))
    }

    fn take_greeting(&mut self, now: Now, index: usize, greeting: Greeting) -> Result<(), String> {
        let welcome = match greeting {
            Greeting::Welcome(welcome) => welcome,
            Greeting::Refused(reason) => return Err(reason),
        };
        if self.cluster().is_some_and(|cluster| cluster.id != welcome.cluster) {
            return Err(OTHER_CLUSTER.into());
        }
        let link = &mut self.links[index];
        let (node_index, node) = (link.node, &mut self.nodes[link.node]);
        if node.id.is_some_and(|id| id != welcome.node) {
            return Err("another node now has this address".into());
        }
        if !(1..=SHARDS_MAX).contains(&welcome.shards) {
            return Err(format!("it claims to have {} shards", welcome.shards));
        }
        node.record_greeting(now.monotonic.saturating_sub(link.quiet_since));
        let (epoch, shards) = (welcome.epoch, welcome.shards);
        link.welcome = Some(welcome);
        if node.id.is_none() {
            self.ping(now, index);
            return Ok(());
        }
        node.set_shards(shards);
        self.announce(index);
        self.hear_epoch(now, index, epoch);
        self.revive(now, node_index);
        Ok(())
    }

    fn take_pong(&mut self, now: Now, index: usize, answer: Answer) -> Result<(), String> {
        let cluster = match answer {
            Answer::Cluster(cluster) => cluster,
            // What was sent behind the ping gets its own answer. Closing would leave it unknown.
            Answer::Failed(_) if self.links[index].unanswered > 0 => {
                self.links[index].ping = Ping::None;
                return Ok(());
            }
            Answer::Failed(failure) => return Err(failure.message),
            _ => return Err("it answered a ping with something else".into()),
        };
        cluster.validate()?;
        self.links[index].ping = Ping::None;
        self.adopt(now, *cluster);
        match self.links.get(index).map(|link| link.node) {
            Some(node) if self.nodes[node].id.is_none() => self.promote_seed_link(now, index),
            Some(node) => self.revive(now, node),
            None => {}
        }
        Ok(())
    }

    fn hear_epoch(&mut self, now: Now, index: usize, epoch: Epoch) {
        if self.cluster().is_some_and(|cluster| cluster.epoch < epoch) {
            self.epoch_heard = self.epoch_heard.max(epoch);
            self.ping(now, index);
        }
    }
}

/// What became of the front of a buffer, in bytes.
enum Step {
    Took(usize),
    Needs(usize),
}
