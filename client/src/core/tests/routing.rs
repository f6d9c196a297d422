//! Finding the cluster, its tables and the right shard; batching; limits.

use ringkv_wire::limits::VALUE_BYTES_MAX;
use ringkv_wire::{Ring, Token};

use super::*;

#[test]
fn requests_go_to_the_owning_shard_of_a_replica_and_spread_over_all() {
    let mut script = Script::cold(6);
    let ring = Ring::new(&script.cluster);
    let mut served = [0; 6];
    for (round, number) in (0..2).flat_map(|round| (0..600_u32).map(move |n| (round, n))) {
        script.get(&number.to_le_bytes());
        let asked = script.next();
        script.pass(Duration::from_micros(100));
        script.answer(&asked, Answer::Absent);
        script.result().unwrap();
        let slice = Token::of(&number.to_le_bytes()).slice();
        assert!(ring.replicas(slice, &"dc1=3".parse().unwrap()).contains(&(asked.node as u16)));
        if round == 1 {
            assert_eq!(asked.shard, slice.shard(SHARDS));
            served[asked.node] += 1;
        }
    }
    assert!(served.iter().all(|&count| count > 50), "{served:?}");
    assert_eq!(script.dials.len(), 6 * usize::from(SHARDS));
}

#[test]
fn a_slow_replica_gets_few_requests() {
    let mut script = Script::new(3);
    let mut slow = 0;
    for _ in 0..3000 {
        script.get(b"k");
        let asked = script.next();
        slow += usize::from(asked.node == 1);
        script.pass(if asked.node == 1 { ms(50) } else { Duration::from_micros(200) });
        script.answer(&asked, Answer::Absent);
        script.result().unwrap();
    }
    assert!((1..30).contains(&slow), "{slow}");
}

#[test]
fn requests_submitted_together_leave_in_one_write() {
    let mut script = Script::new(1);
    script.writes = 0;
    for _ in 0..100 {
        let request = Request::Get { key: b"k", options: Default::default() };
        script.core.submit(script.now(), request, TIMEOUT_DEFAULT, ());
    }
    script.exchange();
    assert_eq!((script.writes, script.asked.len()), (1, 100));
}

#[test]
fn replies_may_be_cut_anywhere_and_come_in_any_order() {
    for piece_bytes in [1, 7, 13, 90, 1000] {
        let mut script = Script::new(1);
        let asked = [(); 3].map(|()| {
            script.get(b"k");
            script.next()
        });
        let stream = [2, 0, 1].map(|at| script.found(&asked[at], &[at as u8; 9])).concat();
        let mut values = Vec::new();
        for piece in stream.chunks(piece_bytes) {
            let found = |(), row: RowRef<'_>| values.push(row.value().to_vec());
            script.core.receive_borrowed(script.now(), asked[0].link, piece, found);
        }
        assert_eq!(values, [[2; 9], [0; 9], [1; 9]]);
    }
}

#[test]
fn a_damaged_reply_or_another_keys_row_is_never_a_value() {
    for damaged in [true, false] {
        let mut script = Script::new(3);
        script.get(b"k");
        let mut asked = script.next();
        *asked.body.last_mut().unwrap() ^= u8::from(!damaged);
        let mut reply = script.found(&asked, b"wrong");
        reply[40] ^= u8::from(damaged);
        script.core.receive(script.now(), asked.link, &reply);
        assert_ne!(script.answer_next(Answer::Absent).node, asked.node);
        assert_eq!(script.result(), Ok(Output::Absent));
    }
}

#[test]
fn a_lone_node_is_reached_at_its_seed_address_whatever_it_advertises() {
    let mut script = Script::cold(1);
    script.cluster.members[0].address = address(99);
    for _restart in 0..2 {
        for key in [b"a", b"b", b"c", b"d"] {
            script.get(key);
            script.answer_next(Answer::Absent);
            script.result().unwrap();
        }
        script.set_mode(0, Mode::Dead);
        script.get(b"a");
        assert_eq!(script.error_kind(), ErrorKind::Refused);
        script.set_mode(0, Mode::Running);
    }
    assert!(script.dials.iter().all(|&to| to == address(0)));
}

#[test]
fn a_wiped_node_that_founded_another_cluster_never_answers() {
    let mut script = Script::new(1);
    script.set_mode(0, Mode::Dead);
    script.cluster.id = ClusterId(8);
    script.set_mode(0, Mode::Running);
    script.get(b"k");
    assert!(script.result().unwrap_err().to_string().contains("another cluster"));
}

#[test]
fn a_higher_epoch_in_a_reply_brings_new_members_into_use_and_retires_old_ones() {
    let mut script = Script::new(2);
    script.get(b"k");
    let asked = script.next();
    script.modes.push(Mode::Running);
    script.cluster.members = vec![member(2), member(asked.node)];
    script.cluster.epoch = script.cluster.epoch.next();
    script.answer(&asked, Answer::Absent);
    assert_eq!(script.core.cluster(), Some(&script.cluster));
    assert!(script.connections.values().all(|connection| connection.node == asked.node));

    (0..20).for_each(|_| script.get(b"k"));
    assert!(script.asked.iter().any(|asked| asked.node == 2));
    assert!(script.asked.iter().all(|asked| asked.request.epoch == script.cluster.epoch));
}

#[test]
fn an_unknown_table_name_is_looked_up_once_more_before_it_is_invalid() {
    let request =
        Request::Get { key: b"k", options: GetOptions { table: "t", ..Default::default() } };
    let mut script = Script::new(3);
    script.describes = 0;
    script.submit(request);
    let error = script.result().unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("table create"));
    assert_eq!(script.describes, 1);

    script.create_table("t");
    script.submit(request);
    let asked = script.next();
    assert_eq!(asked.key().table(), script.cluster.table_named("t").unwrap().id);

    script.cluster.tables.pop();
    script.cluster.epoch = script.cluster.epoch.next();
    script.answer(&asked, failed(FailureKind::UnknownTable));
    assert_eq!(script.error_kind(), ErrorKind::Invalid);
}

#[test]
fn a_get_from_one_replica_names_it() {
    let mut script = Script::new(3);
    let replica = member(2).id;
    let options = GetOptions { replica: Some(replica), ..Default::default() };
    script.submit(Request::Get { key: b"k", options });
    let asked = script.next();
    assert_eq!((asked.node, asked.request.operation), (2, Operation::GetFrom { replica }));
}

#[test]
fn bad_input_is_invalid_before_anything_is_dialled() {
    let mut script = Script::cold(1);
    let value = vec![0; VALUE_BYTES_MAX + 1];
    for request in [
        Request::Get { key: b"", options: Default::default() },
        Request::Put { key: b"k", value: &value, options: Default::default() },
        Request::Locate { key: &value, table: "default" },
        Request::CreateTable(&TableSpec::new("no spaces")),
    ] {
        script.submit(request);
        assert_eq!(script.error_kind(), ErrorKind::Invalid);
    }
    assert!(script.dials.is_empty());
}

#[test]
fn a_full_queue_refuses_at_once_and_recovers() {
    for (operations_max, bytes_max) in [(2, 1000), (1000, 70)] {
        let mut script = Script::new(1);
        script.core.config = Config { operations_max, bytes_max, ..script.core.config.clone() };
        let held = [(); 2].map(|()| {
            script.put();
            script.next()
        });
        let start = script.time;
        script.put();
        assert_eq!((script.error_kind(), script.time), (ErrorKind::Refused, start));
        script.answer(&held[0], Answer::Done);
        assert!(script.core.has_room());
    }
}

#[test]
fn an_idle_client_sets_no_timer() {
    let mut script = Script::new(3);
    script.pass(TIMEOUT_DEFAULT);
    assert_eq!(script.core.next_timer(), None);
}

#[test]
fn a_nodes_text_cannot_drive_a_terminal() {
    let mut script = Script::new(1);
    script.get(b"k");
    script.answer_next(Failure::new(FailureKind::Invalid, "a\x1b[2J\nb").into());
    assert_eq!(script.result().unwrap_err().to_string(), r"a\u{1b}[2J\nb");
}
