//! Bad bytes on the client and peer ports close that connection, and no other.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use ringkv_wire::frame::{self, Decoded, HEADER_BYTES, Head};
use ringkv_wire::handshake::{Greeting, Hello, PREAMBLE, Purpose, decode_opening, encode_opening};
use ringkv_wire::limits::{FRAME_BYTES_MAX, VALUE_BYTES_MAX};
use ringkv_wire::message::{Answer, FailureKind, Operation, Reply, Request, Stamping};
use ringkv_wire::peer::{ControlRequest, Mark, Proof, Verdict};
use ringkv_wire::{Epoch, RowFields, TableId};

use crate::harness::{Cluster, PATIENCE};

fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn read_one<H, E: std::fmt::Debug>(
    stream: &mut TcpStream,
    decode: impl Fn(&[u8]) -> Result<Decoded<'_, H>, E>,
) -> H {
    let mut buffer = Vec::new();
    loop {
        let have = buffer.len();
        match decode(&buffer).unwrap() {
            Decoded::Complete { frame, .. } => return frame.head,
            Decoded::Incomplete { bytes } => buffer.resize(bytes, 0),
        }
        stream.read_exact(&mut buffer[have..]).unwrap();
    }
}

fn greet(address: SocketAddr, purpose: Purpose) -> (TcpStream, Greeting) {
    let (mut stream, mut hello) = (connect(address), Vec::new());
    encode_opening(&mut hello, &Hello { cluster: None, node: None, purpose }, &[]);
    stream.write_all(&hello).unwrap();
    let greeting = read_one(&mut stream, decode_opening);
    (stream, greeting)
}

fn session(cluster: &Cluster) -> TcpStream {
    greet(cluster.nodes[0].address, Purpose::Client { shard: 0, token: None }).0
}

fn encoded(head: &impl Head, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(&mut bytes, 1, head, body);
    bytes
}

fn request(operation: Operation, body: &[u8]) -> Vec<u8> {
    encoded(&Request { epoch: Epoch(1), timeout_ms: 60_000, operation }, body)
}

fn call(stream: &mut TcpStream, request: &[u8]) -> Answer {
    stream.write_all(request).unwrap();
    read_one::<Reply, _>(stream, |bytes| frame::decode(bytes, FRAME_BYTES_MAX)).answer
}

/// What arrives before the node closes the connection.
fn until_closed(mut stream: TcpStream) -> Vec<u8> {
    let mut rest = Vec::new();
    if let Err(error) = stream.read_to_end(&mut rest) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    rest
}

#[test]
fn a_bad_frame_closes_its_connection_alone() {
    let cluster = Cluster::start(1);
    let mut bystander = session(&cluster);
    let good = request(Operation::Describe, &[]);
    let flipped = |at: usize| {
        let mut bytes = good.clone();
        bytes[at] ^= 1;
        bytes
    };
    let oversized = request(Operation::Describe, &vec![0; FRAME_BYTES_MAX]);
    let cases = [
        ("corrupt length", flipped(1)),
        ("corrupt payload", flipped(HEADER_BYTES + 2)),
        ("oversized", oversized[..HEADER_BYTES].to_vec()),
        ("another message", encoded(&Verdict(Ok(Mark { run: !0, count: !0 })), &[])),
        ("truncated", good[..good.len() - 1].to_vec()),
    ];
    for (name, bytes) in cases {
        let mut stream = session(&cluster);
        stream.write_all(&bytes).unwrap();
        if name == "truncated" {
            stream.shutdown(Shutdown::Write).unwrap();
        }
        assert_eq!(until_closed(stream), b"", "{name}");
        assert!(matches!(call(&mut bystander, &good), Answer::Cluster(_)), "{name}");
    }
}

#[test]
fn another_version_or_protocol_is_told_this_version_and_closed() {
    let cluster = Cluster::start(1);
    for port in [0, 1] {
        for opening in [&b"ringkv\x01\x00"[..], b"GET / HTTP/1.1\r\n\r\n"] {
            let mut stream = connect(cluster.nodes[0].port_above(port));
            stream.write_all(opening).unwrap();
            assert!(until_closed(stream).starts_with(&PREAMBLE));
        }
    }
    cluster.client().put("still", "serving").unwrap();
}

#[test]
fn the_peer_port_serves_nobody_without_the_secret() {
    let cluster = Cluster::start(1);
    let peer_port = cluster.nodes[0].port_above(1);
    let (_, greeting) = greet(peer_port, Purpose::Client { shard: 0, token: None });
    assert!(matches!(greeting, Greeting::Refused(why) if why.contains("peer port")));

    let (mut stream, _) = greet(peer_port, Purpose::Control { challenge: [1; 16] });
    stream
        .write_all(
            &[encoded(&Proof::default(), &[]), encoded(&ControlRequest::Report, &[])].concat(),
        )
        .unwrap();
    let verdict = read_one(&mut stream, |bytes| frame::decode(bytes, FRAME_BYTES_MAX));
    assert!(matches!(verdict, Verdict(Err(why)) if why.contains("secret")));
    assert_eq!(until_closed(stream), b"");
}

#[test]
fn a_bad_row_in_a_good_frame_is_refused_by_name() {
    let cluster = Cluster::start(1);
    let mut stream = session(&cluster);
    let row = RowFields { table: TableId(1), key: b"k", ..Default::default() }.encode().unwrap();
    let row = row.view().bytes();
    let cases = [
        ("4 MiB", [row, &vec![0; VALUE_BYTES_MAX + 1]].concat()),
        ("token", [&[!row[0]], &row[1..]].concat()),
        ("cut short", row[..row.len() - 1].to_vec()),
    ];
    for (cause, body) in cases {
        let write = Operation::Write { level: None, stamping: Stamping::Caller };
        let Answer::Failed(failure) = call(&mut stream, &request(write, &body)) else {
            panic!("{cause} was accepted");
        };
        assert_eq!(failure.kind, FailureKind::Invalid);
        assert!(failure.message.contains(cause), "{failure}");
    }
}
