//! Mutated openings, and mutated calls from a peer that knows the cluster's secret.

use hmac::{Hmac, KeyInit, Mac};
use ringkv_env::{Net, Socket};
use ringkv_sim_world::{SimSocket, fuzz, mutate};
use ringkv_wire::frame::{self, Decoded, Head};
use ringkv_wire::handshake::{Greeting, Hello, PREAMBLE, Purpose, Welcome, decode_opening};
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::message::{Admin, Operation};
use ringkv_wire::peer::{
    Apply, Ballot, ControlReply, ControlRequest, Proof, Proposal, Relay, ReplicaOperation,
    ReplicaReply, ReplicaRequest, Rumours, Scan, Stream, Verdict,
};
use ringkv_wire::repair::{Chunk, Finished, RepairReply, RepairRequest, SafePoint, Scope, Summary};
use ringkv_wire::state::{Change, State, Update};
use ringkv_wire::{ClusterId, Cut, Epoch, Kind, Member, NodeId, Span, TableSpec, Tokens, UnitId};
use sha2::Sha256;

use crate::fuzz::{REQUESTS_PER_KIND, assert_all_serve, batch_of, framed, fuzz_head, payload};
use crate::*;

const CHALLENGE: [u8; 16] = [7; 16];
const CONTROL: Purpose = Purpose::Control { challenge: CHALLENGE };
const BALLOT: Ballot = Ballot { round: 9, proposer: NodeId(2) };
/// A node takes a peer's word on epochs and floors, so each one is sent only a few.
const CONTROL_REQUESTS_PER_NODE: usize = 20;

struct Peer {
    socket: SimSocket,
    inbox: Vec<u8>,
}

fn opening(payload: &[u8]) -> Vec<u8> {
    [&PREAMBLE[..], &framed(payload)].concat()
}

impl Peer {
    /// Gives the node's welcome and its body. Port 0 is its client port, and 1 its peer port.
    async fn greet(
        bed: &Testbed<'_>,
        node: &Node,
        port: u16,
        hello: &[u8],
    ) -> Option<(Self, Welcome, Vec<u8>)> {
        let address = node.machine().address(node.address().port() + port);
        let socket = bed.world.add_machine().core().connect(address).await.ok()?;
        socket.send(|out| out.extend(opening(hello)));
        let mut peer = Self { socket, inbox: Vec::new() };
        match peer.receive::<Greeting>(PREAMBLE.len()).await? {
            (Greeting::Welcome(welcome), body) => Some((peer, welcome, body)),
            (Greeting::Refused(_), _) => None,
        }
    }

    async fn receive<H: Head>(&mut self, skip: usize) -> Option<(H, Vec<u8>)> {
        loop {
            let decoded =
                frame::decode::<H>(self.inbox.get(skip..).unwrap_or_default(), FRAME_BYTES_MAX);
            if let Decoded::Complete { frame, bytes } = decoded.unwrap() {
                let received = (frame.head, frame.body.to_vec());
                self.inbox.drain(..skip + bytes);
                return Some(received);
            }
            self.socket.receive(&mut self.inbox).await.ok().filter(|&bytes| bytes > 0)?;
        }
    }

    async fn call<H: Head>(&mut self, payload: &[u8]) -> Option<H> {
        self.socket.send(|out| out.extend(framed(payload)));
        self.receive::<H>(0).await.map(|(head, _)| head)
    }
}

/// One call on a new connection. `None` if the node closes it, or has exited.
async fn ask<H: Head>(bed: &Testbed<'_>, node: &Node, purpose: Purpose, call: &[u8]) -> Option<H> {
    const DIALLER: u8 = 1;
    let hello = payload(&Hello { cluster: None, node: None, purpose }, &[]);
    let (mut peer, welcome, body) = Peer::greet(bed, node, 1, &hello).await?;
    let ids = [welcome.cluster.0, welcome.node.0].map(u64::to_le_bytes);
    let signed = [&PREAMBLE[..], &[DIALLER], ids.as_flattened(), &CHALLENGE, &body[..16]].concat();
    let secret = hex::decode(node.invitation().secret.to_hex()).unwrap();
    let mac = Hmac::<Sha256>::new_from_slice(&secret).unwrap().chain_update(signed);
    let proof = Proof { signature: mac.finalize().into_bytes().into(), ..Proof::default() };
    peer.call::<Verdict>(&payload(&proof, &[])).await?.0.unwrap();
    peer.call(call).await
}

async fn ask_replica(
    bed: &Testbed<'_>,
    node: &Node,
    row: &Row,
    call: &[u8],
) -> Option<ReplicaReply> {
    let shard = row.view().key().token().slice().shard(node.config().shards);
    ask(bed, node, Purpose::Replication { shard, challenge: CHALLENGE }, call).await
}

async fn lone_node(bed: &Testbed<'_>) -> (Node, Cluster) {
    let node = bed.form(1).await.remove(0);
    let cluster = bed.probe(&node).await.describe().await.unwrap();
    (node, cluster)
}

/// One of each kind that has contents. The epoch that they offer has a join under way.
fn control_requests(bed: &Testbed<'_>, node: &Node, cluster: &Cluster) -> Vec<ControlRequest> {
    let (machine, row) = (bed.world.add_machine(), row(node, "fuzzed", b"value"));
    let joiner = Member::new(BALLOT.proposer, machine.address(7400), machine.address(7401));
    let (epoch, placement_epoch) = (cluster.epoch, cluster.placement_epoch);
    let mut next =
        Cluster { epoch: epoch.next(), placement_epoch: epoch.next(), ..cluster.clone() };
    next.admit(&joiner, None).unwrap();
    next.moving = std::mem::take(&mut next.queued);

    let (key, now) = (row.view().key(), row.view().timestamp());
    let safe_point = SafePoint { at: now, tables_below: cluster.next_table_id };
    let scope = Scope { epoch, tables: vec![TABLE], horizon: safe_point };
    let repair = |request| ControlRequest::Repair(scope.clone(), request);
    vec![
        ControlRequest::Compare(epoch),
        ControlRequest::Learn(next.clone()),
        ControlRequest::Prepare { current: next.clone(), ballot: BALLOT },
        ControlRequest::Accept(Proposal { ballot: BALLOT, next }),
        ControlRequest::Gossip(rumours(joiner.id, epoch, now)),
        ControlRequest::Join { joiner, replaces: None },
        ControlRequest::Close(now),
        repair(RepairRequest::Summarize { spans: vec![Span::partition(key)], level: 0 }),
        repair(RepairRequest::Fetch(vec![key.bytes().into()])),
        repair(RepairRequest::Store(vec![row.view().bytes().into()])),
        ControlRequest::Finished(Finished {
            placement_epoch,
            units: vec![(UnitId(1 << 16), safe_point)],
        }),
        ControlRequest::SafePoint(placement_epoch),
        ControlRequest::Floor(safe_point),
    ]
}

fn rumours(from: NodeId, epoch: Epoch, clock: Timestamp) -> Rumours {
    Rumours {
        from,
        epoch,
        heartbeats: vec![5, 6],
        clock,
        mark: Default::default(),
        has_just_started: true,
        you_are_behind: true,
    }
}

#[test]
fn any_greeting_or_control_reply_is_refused_or_decoded() {
    let welcome = Welcome { cluster: ClusterId(1), node: NodeId(2), epoch: Epoch(3), shards: 4 };
    for greeting in [Greeting::Welcome(welcome), Greeting::Refused("a reason that is long".into())]
    {
        fuzz(&payload(&greeting, &CHALLENGE), |bytes| {
            let whole = opening(bytes);
            let Ok(decoded) = decode_opening::<Greeting>(&whole) else { return false };
            assert!(matches!(decoded, Decoded::Complete { bytes, .. } if bytes == whole.len()));
            true
        });
    }

    let address = "127.0.0.1:1".parse().unwrap();
    let next = Cluster::found(ClusterId(1), Member::new(NodeId(1), address, address));
    let end = Cut::after_token(Token(9));
    let chunks = vec![Chunk { end: end.clone(), hash: 1, timestamp: Timestamp(2), row_bytes: 3 }];
    let summary = Summary { chunks, reached: end, rows: 1, lost: vec![Tokens::ALL] };
    for reply in [
        ControlReply::Admitted(next.clone(), Timestamp(1)),
        ControlReply::Promised(Some(Proposal { ballot: BALLOT, next })),
        ControlReply::Gossip(rumours(NodeId(1), Epoch(1), Timestamp(1))),
        ControlReply::Repair(RepairReply::Summary(summary)),
        ControlReply::Repair(RepairReply::Rows(vec![b"row".into()])),
    ] {
        fuzz_head(&reply, |reply| {
            let packed = frame::pack(&[], &reply, &[]);
            assert_eq!(frame::unpack::<ControlReply>(&packed).unwrap().0, reply);
        });
    }
}

#[test]
fn no_mutated_hello_stops_a_node() {
    scenario(2, async |bed| {
        let ([a, ..], client) = three_nodes(bed).await;
        let token = Some(a.invitation().secret.admin_token());
        let replication = Purpose::Replication { shard: 1, challenge: CHALLENGE };
        for (port, purpose) in
            [(0, Purpose::Client { shard: 1, token }), (1, replication), (1, CONTROL)]
        {
            let valid = payload(&Hello { cluster: None, node: Some(a.id()), purpose }, &[]);
            let mut welcomes = 0;
            for _ in 0..REQUESTS_PER_KIND {
                let hello = mutate(&valid, bed.world.random());
                welcomes += usize::from(Peer::greet(bed, &a, port, &hello).await.is_some());
            }
            assert!((1..REQUESTS_PER_KIND).contains(&welcomes), "{welcomes} were welcomed");
        }
        assert_all_serve(&client).await;
    });
}

#[test]
fn a_mutated_control_request_stops_a_node_only_by_leaving_it_out_of_an_epoch() {
    let has_learnt = scenario(150, async |bed| {
        let ((node, cluster), random) = (lone_node(bed).await, bed.world.random());
        let valid = payload(random.pick(&control_requests(bed, &node, &cluster)), &[]);
        for _ in 0..CONTROL_REQUESTS_PER_NODE {
            ask::<ControlReply>(bed, &node, CONTROL, &mutate(&valid, random)).await;
        }
        bed.world.sleep(5 * SECOND).await;
        if let Some(exit) = node.exit() {
            let error = exit.unwrap_err();
            assert!(error.contains("was aborted") || error.contains("was removed"), "{error}");
            return false;
        }
        let after = bed.probe(&node).await.describe().await.unwrap();
        assert_eq!(after.validate(), Ok(()));
        after.epoch > cluster.epoch
    });
    assert_reached(has_learnt);
}

#[test]
fn an_unusable_epoch_is_neither_learnt_nor_voted_on() {
    scenario(1, async |bed| {
        let (node, cluster) = lone_node(bed).await;
        let sound = Cluster { epoch: cluster.epoch.next(), ..cluster.clone() };
        for next in [
            Cluster { members: Vec::new(), ..sound.clone() },
            Cluster { members: vec![sound.members[0].clone(); 2], ..sound.clone() },
            Cluster { epoch: Epoch(u64::MAX), ..sound.clone() },
            Cluster { next_table_id: TableId(u32::MAX), ..sound.clone() },
        ] {
            for request in [
                ControlRequest::Learn(next.clone()),
                ControlRequest::Prepare { current: next.clone(), ballot: BALLOT },
                ControlRequest::Accept(Proposal { ballot: BALLOT, next }),
            ] {
                let reply = ask::<ControlReply>(bed, &node, CONTROL, &payload(&request, &[])).await;
                assert!(format!("{reply:?}").contains("is unusable"), "{reply:?}");
            }
        }
        assert_eq!(bed.probe(&node).await.describe().await, Ok(cluster));
    });
}

#[test]
fn no_mutated_replica_call_stops_a_node() {
    use ReplicaOperation as Op;
    scenario(2, async |bed| {
        let ([a, b, _], client) = three_nodes(bed).await;
        let (cluster, random) = (settle(bed, &client).await, bed.world.random());
        let row = row(&a, "fuzzed", b"value");
        let (key, whole, batch) = (row.view().key(), row.view().bytes(), batch_of(&row));
        let scan = Scan { table: TABLE, span: Span::partition(key), reverse: true, rows_max: 5 };
        let stream = Stream { tables: vec![TABLE], spans: vec![Tokens::ALL.into()], bytes: 999 };
        let update = Update { change: Change::Increment(1), context: None };
        let read = State::new(Kind::Counter).to_row(key, Timestamp(1)).view().bytes().to_vec();
        let apply = Apply { kind: Kind::Counter, update, read };
        // With the message that is packed after the key, which has a checksum of its own.
        let calls = [
            (Op::Write, whole, None),
            (Op::Write, batch.view().bytes(), None),
            (Op::Mend, whole, None),
            (Op::Hold, whole, None),
            (Op::Read, key.bytes(), None),
            (Op::Check(Timestamp(1)), key.bytes(), None),
            (Op::CheckBatch, batch.view().bytes(), None),
            (Op::Scan, key.bytes(), Some(payload(&scan, &[]))),
            (Op::Stream, key.bytes(), Some(payload(&stream, &[]))),
            (Op::Apply, key.bytes(), Some(payload(&apply, whole))),
        ];
        for (operation, start, packed) in calls {
            let request = ReplicaRequest::new(&cluster, operation);
            let call = |relay, packed: Option<&[u8]>| {
                let rest = packed.map(framed).unwrap_or_default();
                payload(&ReplicaRequest { relay, ..request }, &[start, &rest[..]].concat())
            };
            let reply = ask_replica(bed, &a, &row, &call(Relay::None, packed.as_deref())).await;
            assert!(!matches!(reply, None | Some(ReplicaReply::Failed(_))), "{reply:?}");

            let mut answers = 0;
            for _ in 0..REQUESTS_PER_KIND {
                let relay = *random.pick(&[Relay::None, Relay::Keep(1), Relay::To(b.id())]);
                let bytes = match packed.as_deref().filter(|_| random.one_in(2)) {
                    Some(packed) => call(Relay::None, Some(mutate(packed, random).as_slice())),
                    None => mutate(&call(relay, packed.as_deref()), random),
                };
                answers += usize::from(ask_replica(bed, &a, &row, &bytes).await.is_some());
            }
            assert!((1..REQUESTS_PER_KIND).contains(&answers), "{answers} were answered");
        }
        assert_all_serve(&client).await;
    });
}

#[test]
fn a_stream_of_no_bytes_gives_a_page_and_an_update_of_no_state_is_refused() {
    scenario(1, async |bed| {
        let (node, cluster) = lone_node(bed).await;
        let row = row(&node, "k", b"value");
        let (key, whole) = (row.view().key().bytes(), row.view().bytes());
        let call =
            |operation, body: &[u8]| payload(&ReplicaRequest::new(&cluster, operation), body);
        let write = call(ReplicaOperation::Write, whole);
        assert_eq!(ask_replica(bed, &node, &row, &write).await, Some(ReplicaReply::Stored));

        let stream = Stream { tables: vec![TABLE], spans: vec![Tokens::ALL.into()], bytes: 0 };
        let stream = call(ReplicaOperation::Stream, &frame::pack(key, &stream, &[]));
        let reply = ask_replica(bed, &node, &row, &stream).await;
        assert!(matches!(reply, Some(ReplicaReply::Page { .. })), "{reply:?}");

        let apply = Apply { kind: Kind::Tombstone, update: Update::default(), read: Vec::new() };
        let apply = call(ReplicaOperation::Apply, &frame::pack(key, &apply, whole));
        let reply = ask_replica(bed, &node, &row, &apply).await;
        assert!(matches!(reply, Some(ReplicaReply::Failed(_))), "{reply:?}");
    });
}

#[test]
fn a_state_or_an_update_under_a_false_token_is_refused() {
    scenario(1, async |bed| {
        let (node, cluster) = lone_node(bed).await;
        let row = row(&node, "k", b"value");
        let key = row.view().key();
        let falsified = |row: &Row| {
            let (mut bytes, token) = (row.view().bytes().to_vec(), key.token().0.to_le_bytes());
            let at = bytes.windows(token.len()).position(|it| it == token).unwrap();
            bytes[at] ^= 1;
            bytes
        };
        let state = State::new(Kind::Counter).to_row(key, row.view().timestamp());
        let update = Update { change: Change::Increment(1), context: None };
        let apply = Apply { kind: Kind::Counter, update, read: Vec::new() };
        for (operation, body) in [
            (ReplicaOperation::Write, falsified(&state)),
            (ReplicaOperation::Apply, frame::pack(key.bytes(), &apply, &falsified(&row))),
        ] {
            let call = payload(&ReplicaRequest::new(&cluster, operation), &body);
            let reply = ask_replica(bed, &node, &row, &call).await;
            assert!(format!("{reply:?}").contains("the token is not its key's"), "{reply:?}");
        }
    });
}

#[test]
fn a_promise_of_the_highest_ballot_does_not_stop_a_node() {
    scenario(1, async |bed| {
        let (node, current) = lone_node(bed).await;
        let prepare =
            ControlRequest::Prepare { current, ballot: Ballot { round: !0, proposer: NodeId(0) } };
        let reply = ask(bed, &node, CONTROL, &payload(&prepare, &[])).await;
        assert_eq!(reply, Some(ControlReply::Promised(None)));
        let create = Operation::Admin(Admin::CreateTable(TableSpec::new("t")).into());
        bed.probe(&node).await.call(create, &[]).await.unwrap();
        assert!(bed.probe(&node).await.describe().await.unwrap().table_named("t").is_ok());
    });
}
