//! An in-memory server of each protocol, with a planted fault.
#![expect(clippy::disallowed_methods, reason = "it serves real sockets")]

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ringkv_wire::frame::{self, Decoded, Head};
use ringkv_wire::handshake::{self, Greeting, Hello, PREAMBLE, Welcome};
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::message::{Answer, Failure, FailureKind, Operation, Reply, Request};
use ringkv_wire::{Cluster, ClusterId, KeyRef, Member, NodeId, RowFields, RowRef};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Protocol {
    Ringkv,
    Http,
    Redis,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Fault {
    #[default]
    None,
    /// Every third value read has its last bit flipped.
    FlipsBits,
    /// Reads return the version before the latest.
    LagsBehind,
    /// Writes to keys that end in 7 are acknowledged and dropped.
    DropsWrites,
    /// Writes are refused, and applied all the same.
    LiesAboutRefusals,
    /// WAITAOF fails, as on a server without a log.
    CannotSync,
    /// From this request on, connections are closed.
    DiesAt(u64),
    /// From this request on, nothing is read or answered.
    FreezesAt(u64),
}

#[derive(Default)]
pub(crate) struct Store {
    pub(crate) fault: Fault,
    /// How many answers the fault has spoiled.
    pub(crate) planted: u64,
    pub(crate) connections: u32,
    /// How many SETs came before each WAITAOF, and its words.
    pub(crate) barriers: Vec<(u32, String)>,
    requests: u64,
    latest: BTreeMap<Vec<u8>, Vec<u8>>,
    previous: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub(crate) struct Mock {
    pub(crate) target: String,
    pub(crate) store: Arc<Mutex<Store>>,
}

impl Store {
    fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        let mut value = self.latest.get(key)?.clone();
        match (self.fault, self.previous.get(key)) {
            (Fault::FlipsBits, _) if self.requests.is_multiple_of(3) => *value.last_mut()? ^= 1,
            (Fault::LagsBehind, Some(previous)) => value.clone_from(previous),
            _ => return Some(value),
        }
        self.planted += 1;
        Some(value)
    }

    /// Whether to acknowledge it.
    fn put(&mut self, key: &[u8], value: &[u8]) -> bool {
        if !(self.fault == Fault::DropsWrites && key.ends_with(b"7")) {
            let previous = self.latest.insert(key.to_vec(), value.to_vec());
            self.previous.extend(previous.map(|previous| (key.to_vec(), previous)));
        }
        self.fault != Fault::LiesAboutRefusals
    }
}

impl Mock {
    pub(crate) fn start(protocol: Protocol, fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let store = Arc::new(Mutex::new(Store { fault, ..Store::default() }));
        let shared = store.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                stream.set_nodelay(true).unwrap();
                shared.lock().unwrap().connections += 1;
                let connection =
                    Connection { stream: BufReader::new(stream), store: shared.clone() };
                thread::spawn(move || match protocol {
                    Protocol::Ringkv => connection.serve_ringkv(address),
                    Protocol::Http => connection.serve_http(),
                    Protocol::Redis => connection.serve_redis(),
                });
            }
        });
        Self { target: format!("{protocol:?}://{address}").to_lowercase(), store }
    }
}

struct Connection {
    stream: BufReader<TcpStream>,
    store: Arc<Mutex<Store>>,
}

impl Connection {
    fn admit(&self) -> io::Result<()> {
        let mut store = self.store.lock().unwrap();
        store.requests += 1;
        match store.fault {
            Fault::DiesAt(at) if store.requests >= at => Err(io::Error::other("dead")),
            Fault::FreezesAt(at) if store.requests >= at => {
                drop(store);
                loop {
                    thread::park();
                }
            }
            _ => Ok(()),
        }
    }

    fn read(&mut self, bytes: usize) -> io::Result<Vec<u8>> {
        let mut buffer = vec![0; bytes];
        self.stream.read_exact(&mut buffer).map(|()| buffer)
    }

    fn redis_count(&mut self) -> io::Result<usize> {
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        line.trim_matches(['*', '$', '\r', '\n']).parse().map_err(io::Error::other)
    }

    fn serve_http(mut self) -> io::Result<()> {
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if self.stream.read_line(&mut head)? == 0 {
                    return Ok(());
                }
            }
            let key =
                head.split([' ', '?']).nth(1).unwrap().strip_prefix("/kv/").unwrap().as_bytes();
            let length = head.split_once("Content-Length: ").map(|(_, rest)| rest.trim().parse());
            let value = length.map(|bytes| self.read(bytes.unwrap())).transpose()?;
            self.admit()?;
            let mut store = self.store.lock().unwrap();
            let (status, body) = match value {
                Some(value) if store.put(key, &value) => (204, vec![]),
                Some(_) => (503, b"\x1b[2Jno".to_vec()),
                None => store.get(key).map_or((404, vec![]), |value| (200, value)),
            };
            drop(store);
            let head = format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n", body.len());
            self.stream.get_mut().write_all(&[head.as_bytes(), &body].concat())?;
        }
    }

    fn serve_redis(mut self) -> io::Result<()> {
        let mut sets = 0;
        loop {
            let mut words = Vec::new();
            for _ in 0..self.redis_count()? {
                let bytes = self.redis_count()?;
                words.push(self.read(bytes)?);
                assert_eq!(self.read(2)?, b"\r\n");
            }
            self.admit()?;
            let mut store = self.store.lock().unwrap();
            sets += u32::from(words[0] == b"SET");
            let reply = match &words[..] {
                [_, _, _, _] if store.fault == Fault::CannotSync => b"-MISCONF no log\r\n".to_vec(),
                [_, _, _, _] => {
                    let command = String::from_utf8(words.join(&b' ')).unwrap();
                    store.barriers.push((std::mem::take(&mut sets), command));
                    b"*2\r\n:1\r\n:1\r\n".to_vec()
                }
                [wait, ..] if wait == b"WAIT" => b":1\r\n".to_vec(),
                [_, key, value] if store.put(key, value) => b"+OK\r\n".to_vec(),
                [_, _, _] => b"-READONLY \x1b[2Jno\r\n".to_vec(),
                words => store.get(&words[1]).map_or(b"$-1\r\n".to_vec(), |value| {
                    [format!("${}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat()
                }),
            };
            drop(store);
            self.stream.get_mut().write_all(&reply)?;
        }
    }

    fn frame<H: Head>(&mut self) -> io::Result<(u64, H, Vec<u8>)> {
        let mut buffer = Vec::new();
        loop {
            match frame::decode(&buffer, FRAME_BYTES_MAX).unwrap() {
                Decoded::Complete { frame, .. } => {
                    return Ok((frame.id, frame.head, frame.body.to_vec()));
                }
                Decoded::Incomplete { bytes } => buffer.extend(self.read(bytes - buffer.len())?),
            }
        }
    }

    fn serve_ringkv(mut self, address: SocketAddr) -> io::Result<()> {
        let node = NodeId(1);
        let member = Member::new(node, address, address);
        let cluster = Cluster::found(ClusterId(1), member);
        let epoch = cluster.epoch;
        assert_eq!(self.read(PREAMBLE.len())?, PREAMBLE);
        self.frame::<Hello>()?;
        let mut out = Vec::new();
        let welcome = Welcome { cluster: cluster.id, node, epoch, shards: 1 };
        handshake::encode_opening(&mut out, &Greeting::Welcome(welcome), &[]);
        loop {
            self.stream.get_mut().write_all(&out)?;
            out.clear();
            let (id, request, body) = self.frame::<Request>()?;
            self.admit()?;
            let (answer, body) = match request.operation {
                Operation::Get { .. } => self.ringkv_get(KeyRef::parse_prefix(&body).unwrap()),
                Operation::Write { .. } => (self.ringkv_put(RowRef::parse(&body).unwrap()), vec![]),
                _ => (Answer::Cluster(Box::new(cluster.clone())), vec![]),
            };
            frame::encode(&mut out, id, &Reply { epoch, answer }, &body);
        }
    }

    fn ringkv_get(&self, key: KeyRef<'_>) -> (Answer, Vec<u8>) {
        let (table, key) = (key.table(), key.partition());
        let Some(value) = &self.store.lock().unwrap().get(key) else {
            return (Answer::Absent, vec![]);
        };
        let row = RowFields { table, key, value, ..Default::default() }.encode().unwrap();
        (Answer::Found, row.view().bytes().to_vec())
    }

    fn ringkv_put(&self, row: RowRef<'_>) -> Answer {
        match self.store.lock().unwrap().put(row.key().partition(), row.value()) {
            true => Answer::Done,
            false => Failure::new(FailureKind::Invalid, "\x1b[2Jno").into(),
        }
    }
}
