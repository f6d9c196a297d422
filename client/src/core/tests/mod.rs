//! The core against scripted nodes, on a virtual clock. The nodes greet and describe by
//! themselves; every other answer is the test's to give.

mod failover;
mod routing;
mod writes;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use ringkv_wire::frame::{self, Decoded};
use ringkv_wire::handshake::{self, Greeting, Hello, Purpose, Welcome};
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::message::{self, Answer, Failure, FailureKind, Operation, Reply, Stamping};
use ringkv_wire::{
    Cluster, ClusterId, KeyRef, Member, NodeId, RowFields, RowRef, Table, TableSpec, Timestamp,
};

use super::{Action, Config, Core, LinkId, Now, Output, Request, TIMEOUT_DEFAULT};
use crate::{Error, ErrorKind, GetOptions, WriteOptions};

const WALL_START: u64 = 1_800_000_000_000_000;
const SHARDS: u16 = 4;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn address(node: usize) -> SocketAddr {
    SocketAddr::from(([10, 0, 0, node as u8], 7400))
}

fn member(node: usize) -> Member {
    let (id, address) = (NodeId(node as u64 + 100), address(node));
    Member::new(id, address, address)
}

fn failed(kind: FailureKind) -> Answer {
    Failure::new(kind, format!("scripted {kind:?}")).into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Running,
    /// Its kernel takes connections and bytes, and nothing more happens.
    Frozen,
    Dead,
}

struct Connection {
    node: usize,
    shard: Option<u16>,
    received: Vec<u8>,
}

/// A request that reached a node.
#[derive(Clone, Debug)]
struct Asked {
    link: LinkId,
    node: usize,
    shard: u16,
    id: u64,
    request: message::Request,
    body: Vec<u8>,
}

impl Asked {
    fn key(&self) -> KeyRef<'_> {
        KeyRef::parse_prefix(&self.body).unwrap()
    }

    fn stamp(&self) -> (Stamping, Timestamp) {
        let Operation::Write { stamping, .. } = self.request.operation else { panic!("{self:?}") };
        (stamping, RowRef::parse(&self.body).unwrap().timestamp())
    }
}

struct Script {
    core: Core<()>,
    time: Duration,
    wall_offset_micros: i64,
    cluster: Cluster,
    modes: Vec<Mode>,
    connections: BTreeMap<LinkId, Connection>,
    asked: VecDeque<Asked>,
    /// Sockets take this many more bytes, all told.
    socket_room: usize,
    dials: Vec<SocketAddr>,
    writes: usize,
    describes: usize,
    refuses_pings: bool,
}

impl Script {
    /// A client that knows only the address of node 0.
    fn cold(nodes: usize) -> Self {
        let mut cluster = Cluster::found(ClusterId(7), member(0));
        cluster.members.extend((1..nodes).map(member));
        Self {
            core: Core::new(Config::new(vec![address(0)], 1)),
            time: Duration::ZERO,
            wall_offset_micros: 0,
            cluster,
            modes: vec![Mode::Running; nodes],
            connections: BTreeMap::new(),
            asked: VecDeque::new(),
            socket_room: usize::MAX,
            dials: Vec::new(),
            writes: 0,
            describes: 0,
            refuses_pings: false,
        }
    }

    /// A client that is connected to the shards that hold the key `k`.
    fn new(nodes: usize) -> Self {
        let mut script = Self::cold(nodes);
        for _ in 0..2 {
            script.get(b"k");
            script.answer_next(Answer::Absent);
            assert_eq!(script.result(), Ok(Output::Absent));
        }
        script
    }

    fn now(&self) -> Now {
        let wall = WALL_START + self.time.as_micros() as u64;
        let wall = Timestamp(wall.saturating_add_signed(self.wall_offset_micros));
        Now { monotonic: self.time, wall }
    }

    fn submit(&mut self, request: Request<'_>) {
        self.core.submit(self.now(), request, TIMEOUT_DEFAULT, ());
        self.pass(Duration::ZERO);
    }

    fn get(&mut self, key: &[u8]) {
        self.submit(Request::Get { key, options: GetOptions::default() });
    }

    fn put(&mut self) {
        self.put_with(WriteOptions::default());
    }

    fn put_with(&mut self, options: WriteOptions<'_>) {
        self.submit(Request::Put { key: b"k", value: b"v", options });
    }

    fn pass(&mut self, time: Duration) {
        let end = self.time + time;
        loop {
            self.exchange();
            let Some(at) = self.core.next_timer().filter(|&at| at <= end) else { break };
            self.time = self.time.max(at);
            self.core.tick(self.now());
        }
        self.time = end;
    }

    fn pass_until(&mut self, reached: impl Fn(&Self) -> bool) {
        while !reached(self) {
            let at = self.core.next_timer().expect("the core waits for nothing");
            self.pass(at.saturating_sub(self.time));
        }
    }

    fn next(&mut self) -> Asked {
        self.pass_until(|script| !script.asked.is_empty() || !script.core.completions.is_empty());
        self.asked.pop_front().unwrap_or_else(|| panic!("it ended as {:?}", self.result()))
    }

    /// The next completion, which must come with no further request to a node.
    fn result(&mut self) -> Result<Output, Error> {
        self.pass_until(|script| !script.core.completions.is_empty());
        assert!(self.asked.is_empty(), "{:?}", self.asked);
        self.core.poll_completion().unwrap().1
    }

    fn error_kind(&mut self) -> ErrorKind {
        self.result().unwrap_err().kind()
    }

    fn answer(&mut self, asked: &Asked, answer: Answer) {
        self.reply(asked.link, asked.id, answer, &[]);
        self.pass(Duration::ZERO);
    }

    fn answer_next(&mut self, answer: Answer) -> Asked {
        let asked = self.next();
        self.answer(&asked, answer);
        asked
    }

    /// Gives this answer to every request until an operation ends. Returns the requests.
    fn answer_all(&mut self, answer: &Answer) -> Vec<Asked> {
        let mut all = Vec::new();
        loop {
            self.pass_until(|s| !s.asked.is_empty() || !s.core.completions.is_empty());
            if self.asked.is_empty() {
                return all;
            }
            all.push(self.answer_next(answer.clone()));
        }
    }

    fn found(&self, asked: &Asked, value: &[u8]) -> Vec<u8> {
        let (table, key) = (asked.key().table(), asked.key().partition());
        let fields = RowFields { table, key, value, timestamp: Timestamp(5), ..Default::default() };
        self.encode(asked.id, Answer::Found, fields.encode().unwrap().view().bytes())
    }

    fn encode(&self, id: u64, answer: Answer, body: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        frame::encode(&mut bytes, id, &Reply { epoch: self.cluster.epoch, answer }, body);
        bytes
    }

    fn reply(&mut self, link: LinkId, id: u64, answer: Answer, body: &[u8]) {
        self.core.receive(self.now(), link, &self.encode(id, answer, body));
    }

    fn create_table(&mut self, name: &str) {
        let id = self.cluster.next_table_id;
        let spec = TableSpec { name: name.into(), ..self.cluster.tables[0].spec.clone() };
        self.cluster.tables.retain(|table| table.spec.name != name);
        self.cluster.tables.push(Table { id, spec });
        self.cluster.next_table_id.0 += 1;
        self.cluster.epoch = self.cluster.epoch.next();
    }

    fn set_mode(&mut self, node: usize, mode: Mode) {
        self.modes[node] = mode;
        self.pass(Duration::ZERO);
    }

    /// Moves bytes both ways until nothing more happens at this instant.
    fn exchange(&mut self) {
        loop {
            while let Some(action) = self.core.poll_action() {
                match action {
                    Action::Connect(link, to) => {
                        self.dials.push(to);
                        let node = (0..self.modes.len()).find(|&node| address(node) == to);
                        let Some(node) = node else {
                            self.core.closed(self.now(), link, "no route to host");
                            continue;
                        };
                        let connection = Connection { node, shard: None, received: Vec::new() };
                        self.connections.insert(link, connection);
                        self.write(link);
                    }
                    Action::Send(link) => self.write(link),
                    Action::Close(link) => _ = self.connections.remove(&link),
                }
            }
            for link in self.connections.keys().copied().collect::<Vec<_>>() {
                match self.modes[self.connections[&link].node] {
                    Mode::Running => self.serve(link),
                    Mode::Frozen => {}
                    Mode::Dead => self.core.closed(self.now(), link, "connection refused"),
                }
            }
            if self.core.actions.is_empty() {
                return;
            }
        }
    }

    fn write(&mut self, link: LinkId) {
        loop {
            let unsent = self.core.unsent(self.now(), link);
            let length = unsent.len().min(self.socket_room);
            if length == 0 {
                return;
            }
            self.connections.get_mut(&link).unwrap().received.extend(&unsent[..length]);
            self.socket_room -= length;
            self.writes += 1;
            self.core.sent(link, length);
        }
    }

    fn serve(&mut self, link: LinkId) {
        let connection = self.connections.get_mut(&link).unwrap();
        let node = connection.node;
        let Some(shard) = connection.shard else { return self.greet(link) };
        let mut received = std::mem::take(&mut connection.received);
        while let Decoded::Complete { frame, bytes } =
            frame::decode::<message::Request>(&received, FRAME_BYTES_MAX).unwrap()
        {
            let (id, request, body) = (frame.id, frame.head, frame.body.to_vec());
            if request.operation == Operation::Describe {
                self.describes += 1;
                let answer = match self.refuses_pings {
                    true => failed(FailureKind::Forbidden),
                    false => Answer::Cluster(Box::new(self.cluster.clone())),
                };
                self.reply(link, id, answer, &[]);
            } else {
                self.asked.push_back(Asked { link, node, shard, id, request, body });
            }
            received.drain(..bytes);
        }
        self.connections.get_mut(&link).unwrap().received = received;
    }

    fn greet(&mut self, link: LinkId) {
        let now = self.now();
        let connection = self.connections.get_mut(&link).unwrap();
        let opening = handshake::decode_opening::<Hello>(&connection.received).unwrap();
        let Decoded::Complete { frame, bytes } = opening else { return };
        assert_eq!(bytes, connection.received.len(), "nothing may follow an unanswered hello");
        let Hello { cluster, node, purpose: Purpose::Client { shard, .. } } = frame.head else {
            panic!("a client's hello has a client's purpose")
        };
        assert!(node.is_none() || cluster.is_some());
        let id = member(connection.node).id;
        assert!(node.is_none_or(|node| node == id));
        let greeting = if cluster.is_none_or(|cluster| cluster == self.cluster.id) {
            let (cluster, epoch) = (self.cluster.id, self.cluster.epoch);
            Greeting::Welcome(Welcome { cluster, node: id, epoch, shards: SHARDS })
        } else {
            Greeting::Refused("this node belongs to another cluster".into())
        };
        connection.shard = Some(shard);
        connection.received.clear();
        let mut out = Vec::new();
        handshake::encode_opening(&mut out, &greeting, &[]);
        self.core.receive(now, link, &out);
    }
}
