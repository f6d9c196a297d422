//! Mutated bytes under good checksums, so that the decoders and the logic behind them are reached.

use bytes::Bytes;
use ringkv_env::{Socket, sealed};
use ringkv_sim_world::{fuzz, mutate};
use ringkv_wire::frame::{self, HEADER_BYTES, Head};
use ringkv_wire::message::{Answer, Operation, Query, Reply, Request, Target};
use ringkv_wire::peer::{ReplicaOperation, ReplicaRequest, Scan};
use ringkv_wire::state::{Change, Update};
use ringkv_wire::{Cut, Epoch, Row, RowFields, Span, Tokens, decode_rows, encode_rows};

use crate::load::{GET, PUT};
use crate::*;

pub(crate) const REQUESTS_PER_KIND: usize = 300;

pub(crate) fn payload(head: &impl Head, body: &[u8]) -> Vec<u8> {
    frame::pack(&[], head, body).split_off(HEADER_BYTES)
}

pub(crate) fn framed(payload: &[u8]) -> Vec<u8> {
    let words = [payload.len() as u32, crc32c::crc32c(payload), !(payload.len() as u32)];
    [words.map(u32::to_le_bytes).as_flattened(), payload].concat()
}

pub(crate) fn fuzz_head<H: Head>(head: &H, use_it: impl Fn(H)) {
    fuzz(&payload(head, b"body"), |bytes| {
        frame::unpack(&framed(bytes)).map(|(head, _)| use_it(head)).is_ok()
    });
}

pub(crate) fn batch_of(row: &Row) -> Row {
    let (key, timestamp) = (row.view().key(), row.view().timestamp());
    let fields =
        RowFields { table: key.table(), key: key.partition(), timestamp, ..RowFields::default() };
    let rows = [b"a", b"b"]
        .map(|sort| RowFields { sort, terms: &[(b"name", b"term")], ..fields }.encode().unwrap());
    fields.encode_batch(&rows).unwrap()
}

pub(crate) async fn assert_all_serve(client: &Client) {
    client.put_with("k", "after", write_at(Level::All)).await.unwrap();
    assert_holds(client.get_with("k", read_at(Level::All)).await, "after");
}

#[test]
fn any_sealed_file_is_refused_or_gives_the_payload_after_its_header() {
    let format = sealed::Format { magic: *b"RKVTEST\0", version: 1 };
    fuzz(b"RKVTEST\0\x01\0\0\0\x07\0\0\0payload\0\0\0\0", |covered| {
        let file = [&crc32c::crc32c(covered).to_le_bytes()[..], covered].concat();
        sealed::decode(format, &file).inspect(|it| assert!(covered[16..].starts_with(it))).is_ok()
    });
}

#[test]
fn any_cursor_scan_or_list_of_rows_is_refused_or_usable() {
    let row = RowFields { key: b"k", sort: b"s", ..RowFields::default() }.encode().unwrap();
    let (key, cursor) = (row.view().key(), Cut::after_key(row.view().key()));
    fuzz_head(&cursor, |cut| {
        assert_eq!(cut.to_string().parse(), Ok(cut.clone()));
        _ = Span::partition(key).rest(Some(cut), false).map(|span| span.tokens());
    });
    fuzz(cursor.to_string().as_bytes(), |text| {
        String::from_utf8_lossy(text).parse::<Cut>().is_ok()
    });
    let scan = Scan { table: key.table(), span: Span::partition(key), reverse: true, rows_max: 1 };
    fuzz_head(&scan, |scan| _ = (scan.span.contains(key), scan.span.overlap(&Tokens::ALL.into())));
    fuzz(&encode_rows([&batch_of(&row), &row].into_iter()), |bytes| {
        let Ok(rows) = decode_rows(&Bytes::copy_from_slice(bytes)) else { return false };
        assert_eq!(encode_rows(rows.iter()), bytes);
        rows.iter().all(|row| !row.view().unbatched().is_empty())
    });
}

#[test]
fn any_reply_or_call_between_replicas_is_refused_or_decoded() {
    let world = World::new(0);
    let bed = Testbed::new(&world);
    let cluster = world.block_on(async {
        let ([a, ..], _) = three_nodes(&bed).await;
        bed.probe(&a).await.describe().await.unwrap()
    });
    fuzz_head(&ReplicaRequest::new(&cluster, ReplicaOperation::Read), drop);
    fuzz_head(&Reply { epoch: Epoch(1), answer: Answer::Cluster(cluster.into()) }, drop);
}

#[test]
fn no_mutated_request_stops_a_node() {
    scenario(4, async |bed| {
        let ([a, ..], client) = three_nodes(bed).await;
        let row = row(&a, "fuzzed", b"value");
        let key = row.view().key();
        let query = |target| {
            let cursor = Some(Cut::after_key(key));
            Operation::Query { level: None, query: Query { target, limit: 5, cursor }.into() }
        };
        let update = Update { change: Change::Increment(1), context: None }.into();
        let batch = batch_of(&row);
        let requests = [
            (GET, key.bytes()),
            (PUT, row.view().bytes()),
            (PUT, batch.view().bytes()),
            (Operation::Update { level: None, update }, row.view().bytes()),
            (query(Target::Partition { to: Some(b"z".into()), reverse: true }), key.bytes()),
            (query(Target::Term { name: "name".into(), term: b"term".into() }), key.bytes()),
            (query(Target::Tokens(Tokens::ALL)), key.bytes()),
        ];
        for (operation, body) in requests {
            let valid = payload(&Request { epoch: Epoch(0), timeout_ms: 1000, operation }, body);
            let mut answers = 0;
            for _ in 0..REQUESTS_PER_KIND {
                let (mut probe, bytes) = (bed.probe(&a).await, mutate(&valid, bed.world.random()));
                probe.socket.send(|out| out.extend(framed(&bytes)));
                answers += usize::from(probe.receive().await.is_ok());
            }
            assert!((1..REQUESTS_PER_KIND).contains(&answers), "{answers} were answered");
        }
        assert_all_serve(&client).await;
    });
}
