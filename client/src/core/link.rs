//! One connection to one shard: its buffers, and the signs of life on it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use ringkv_tls::Session;
use ringkv_wire::handshake::{self, Hello, Welcome};

use super::NEVER;
use super::node::PATIENCE_MAX;
use super::operation::AttemptId;
use super::window::Window;

/// A silent link is closed after this long. Until then its answers are still welcome.
const SILENCE_MAX: Duration = Duration::from_secs(5);
/// Likewise for one that was never greeted, where nothing is lost by dialling again.
const GREETING_SILENCE_MAX: Duration = Duration::from_secs(2);
/// A ping waits behind the bytes sent before it. They are allowed to move at 50 MB/s.
const NANOS_PER_BYTE: u64 = 20;
/// A buffer that a large value stretched past this is given back.
const BUFFER_BYTES_KEPT_MAX: usize = 1 << 20;

/// Names a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId {
    pub(super) index: usize,
    pub(super) serial: u32,
}

impl LinkId {
    /// A small number, fit to index a `Vec`. It is used again only after the link's `Close`.
    pub fn index(self) -> usize {
        self.index
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ping {
    None,
    /// Not yet encoded. If that lasts, the socket is full.
    Wanted {
        overdue_at: Duration,
        stream_sent: u64,
    },
    Sent {
        overdue_at: Duration,
    },
}

/// What continued silence on a link leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Alarm {
    Ping,
    Overdue,
    Close,
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) id: LinkId,
    /// An index into the core's nodes.
    pub(super) node: usize,
    pub(super) address: SocketAddr,
    pub(super) tls: Option<Session>,
    pub(super) welcome: Option<Welcome>,

    /// Attempts that are not encoded yet. Those that were withdrawn are skipped.
    pub(super) queue: VecDeque<AttemptId>,
    pub(super) outbox: Vec<u8>,
    /// How much of `outbox` has left.
    pub(super) outbox_sent: usize,
    /// How much of the whole stream has left.
    pub(super) stream_sent: u64,
    /// The driver knows that there is something to send.
    pub(super) announced: bool,
    /// The start of a frame whose end has not arrived.
    pub(super) inbox: Vec<u8>,

    /// Requests that are encoded and not answered, the ping aside.
    pub(super) unanswered: usize,
    pub(super) window: Window,
    pub(super) ping: Ping,
    /// When bytes last came, or the link last stopped being idle.
    pub(super) quiet_since: Duration,
    /// `stream_sent` at that time.
    pub(super) quiet_stream_sent: u64,
    pub(super) last_request_at: Duration,
    pub(super) overdue_since: Option<Duration>,
}

impl Link {
    pub(super) fn new(
        id: LinkId,
        node: usize,
        address: SocketAddr,
        hello: &Hello,
        tls: Option<Session>,
        now: Duration,
    ) -> Self {
        let mut outbox = Vec::new();
        handshake::encode_opening(&mut outbox, hello, &[]);
        let mut link = Self {
            tls,
            id,
            node,
            address,
            welcome: None,
            queue: VecDeque::new(),
            outbox,
            outbox_sent: 0,
            stream_sent: 0,
            announced: true,
            inbox: Vec::new(),
            unanswered: 0,
            window: Window::default(),
            ping: Ping::None,
            quiet_since: now,
            quiet_stream_sent: 0,
            last_request_at: now,
            overdue_since: None,
        };
        link.seal(&mut Vec::new());
        link
    }

    /// Encrypts a newly filled outbox. That makes it longer, so a request may count as sent a
    /// little early, which is the safe side.
    pub(super) fn seal(&mut self, plain: &mut Vec<u8>) {
        if let Some(tls) = &mut self.tls {
            std::mem::swap(plain, &mut self.outbox);
            tls.seal(plain, &mut self.outbox);
            recycle(plain);
        }
    }

    pub(super) fn load(&self) -> usize {
        self.queue.len() + self.unanswered
    }

    pub(super) fn is_idle(&self) -> bool {
        self.welcome.is_some() && self.unanswered == 0 && self.ping == Ping::None
    }

    pub(super) fn restart_quiet(&mut self, now: Duration) {
        self.quiet_since = now;
        self.quiet_stream_sent = self.stream_sent;
        self.overdue_since = None;
    }

    /// How long the bytes that went out since the last sign of life may take to be read.
    pub(super) fn backlog_allowance(&self) -> Duration {
        let unsent = (self.outbox.len() - self.outbox_sent) as u64;
        Duration::from_nanos((self.stream_sent - self.quiet_stream_sent + unsent) * NANOS_PER_BYTE)
    }

    /// Whether the ping is held up by a full socket that the node is still reading from.
    pub(super) fn is_draining(&self) -> bool {
        matches!(self.ping, Ping::Wanted { stream_sent, .. } if stream_sent < self.stream_sent)
    }

    /// Slow answers alone never raise more than a ping: a node that is busy still answers that.
    pub(super) fn next_alarm(&self, patience: Duration) -> (Duration, Alarm) {
        let overdue_at = self.quiet_since + 2 * patience;
        match (self.overdue_since, &self.welcome, self.ping) {
            (Some(since), None, _) => (since + GREETING_SILENCE_MAX, Alarm::Close),
            (Some(since), Some(_), _) => (since + SILENCE_MAX, Alarm::Close),
            (None, None, _) => (overdue_at, Alarm::Overdue),
            (None, _, Ping::Wanted { overdue_at: at, .. } | Ping::Sent { overdue_at: at }) => {
                (overdue_at.max(at), Alarm::Overdue)
            }
            (None, _, Ping::None) if self.unanswered == 0 => (NEVER, Alarm::Ping),
            (None, _, Ping::None) => {
                // Pings thin out during a long job, such as a compaction.
                let waited = self.quiet_since.saturating_sub(self.last_request_at);
                (self.quiet_since + waited.clamp(patience, PATIENCE_MAX), Alarm::Ping)
            }
        }
    }
}

pub(super) fn recycle(buffer: &mut Vec<u8>) {
    buffer.clear();
    if buffer.capacity() > BUFFER_BYTES_KEPT_MAX {
        *buffer = Vec::new();
    }
}
