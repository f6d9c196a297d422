//! The answer to a write is never false, and reads never go back.

use futures_lite::future::zip;
use ringkv_client::core::Output;
use ringkv_client::{ErrorKind, Level, WriteOptions};
use ringkv_sim::Path;
use ringkv_wire::Timestamp;
use ringkv_wire::message::{Answer, FailureKind, Operation, Stamping};

use crate::*;

/// The caller's own timestamps count from here, a little before the world begins.
const EARLY: u64 = 1_799_999_000_000_000;

fn stamped(micros: u64, level: Level) -> WriteOptions<'static> {
    WriteOptions { timestamp: Some(Timestamp(micros)), ..write_at(level) }
}

#[test]
fn a_write_whose_answer_is_lost_is_unknown() {
    scenario(10, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        client.put("k", "old").await.unwrap();
        nodes.iter().for_each(|node| bed.world.network().cut(node.machine(), client.machine()));
        assert_eq!(kind(client.put("k", "new").await), Some(ErrorKind::Unknown));
        assert_holds(bed.client().get("k").await, "new");
    });
}

#[test]
fn a_write_whose_replicas_cannot_acknowledge_is_unknown() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = three_nodes(bed).await;
        let mut probe = bed.probe(&a).await;
        let write = |level| Operation::Write { level: Some(level), stamping: Stamping::Raised };
        let warm_up = probe.call(write(Level::All), row(&a, "k", b"old").view().bytes()).await;
        assert_eq!(warm_up, Ok(Answer::Done));

        [b, c].iter().for_each(|node| bed.world.network().cut(node.machine(), a.machine()));
        let answer = probe.call(write(Level::Quorum), row(&a, "k", b"new").view().bytes()).await;
        assert!(matches!(answer, Ok(Answer::Failed(it)) if it.kind == FailureKind::Unknown));
        a.kill();
        assert_holds(client.get("k").await, "new");
    });
}

#[test]
fn a_write_without_a_quorum_is_refused_and_never_read() {
    scenario(10, async |bed| {
        let ([_, b, c], client) = three_nodes(bed).await;
        [b, c].iter().for_each(Node::kill);
        assert_eq!(kind(client.put("k", "refused").await), Some(ErrorKind::Refused));
        bed.heal().await;
        assert_eq!(client.get_with("k", read_at(Level::All)).await, Ok(None));
    });
}

/// Leaves "v2" on the first node alone and "v1" on the others, with the third down.
async fn diverge(bed: &Testbed<'_>, options: WriteOptions<'_>) -> ([Node; 3], Client) {
    let ([a, b, c], client) = three_nodes_with(bed, without_hints).await;
    client.put_with("k", "v1", stamped(EARLY + 1, Level::All)).await.unwrap();
    zip(b.stop(), c.stop()).await;
    client.put_with("k", "v2", options).await.unwrap();
    b.serve().await.unwrap();
    ([a, b, c], client)
}

#[test]
fn quorum_reads_never_go_backwards() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = diverge(bed, write_at(Level::One)).await;
        assert_holds(client.get("k").await, "v2");
        [&a, &b].into_iter().for_each(Node::power_cut);
        assert_eq!(zip(b.serve(), c.serve()).await, (Ok(()), Ok(())));
        assert_holds(client.get("k").await, "v2");
    });
}

#[test]
fn superseded_means_that_the_winner_is_synced_on_a_quorum() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = diverge(bed, stamped(EARLY + 20, Level::One)).await;
        let late = client.put_with("k", "late", stamped(EARLY + 10, Level::Quorum)).await;
        assert_eq!(kind(late), Some(ErrorKind::Superseded));
        [&a, &b].into_iter().for_each(Node::power_cut);
        assert_eq!(zip(b.serve(), c.serve()).await, (Ok(()), Ok(())));
        assert_holds(client.get("k").await, "v2");

        client.put_with("k", "v3", stamped(EARLY + 21, Level::Quorum)).await.unwrap();
        assert_holds(client.get("k").await, "v3");
    });
}

#[test]
fn a_future_timestamp_cannot_freeze_a_key() {
    scenario(5, async |bed| {
        let (_, client) = three_nodes(bed).await;
        let nanoseconds = client.machine().wall_micros() * 1000;
        let error = client.put_with("k", "x", stamped(nanoseconds, Level::All)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(["microseconds", "5s"].iter().all(|it| error.to_string().contains(it)), "{error}");
        assert_eq!(client.get("k").await, Ok(None));

        let a_year_ahead = bed.client();
        a_year_ahead.machine().set_clock_skew(365 * 86_400_000_000);
        a_year_ahead.put("k", "ahead").await.unwrap();
        assert!(bed.paths.count(Path::ClockCorrection) > 0);
        let now = client.machine().wall_micros();
        client.put_with("k", "now", stamped(now, Level::Quorum)).await.unwrap();
        assert_holds(client.get("k").await, "now");
    });
}

#[test]
fn a_client_whose_clock_is_behind_still_overwrites() {
    scenario(5, async |bed| {
        let ((_, ahead), behind) = (three_nodes(bed).await, bed.client());
        ahead.machine().set_clock_skew(4_000_000);
        behind.machine().set_clock_skew(-4_000_000);
        ahead.put("k", "first").await.unwrap();
        behind.put("k", "second").await.unwrap();
        assert_holds(ahead.get("k").await, "second");
    });
}

#[test]
fn a_check_sees_a_newer_version_in_a_file_behind_an_older_one_in_memory() {
    scenario(5, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        let older = row(&nodes[0], "k", b"older");
        let ahead = client.machine().wall_micros() + 4_000_000;
        client.put_with("k", "newer", stamped(ahead, Level::All)).await.unwrap();
        for node in &nodes {
            client.call(Request::Flush(node.id())).await.unwrap();
            node.stop().await;
            node.serve().await.unwrap();
        }
        let unchecked = Operation::Write { level: Some(Level::All), stamping: Stamping::Raised };
        let mut probe = bed.probe(&nodes[0]).await;
        assert_eq!(probe.call(unchecked, older.view().bytes()).await, Ok(Answer::Done));

        client.put("k", "last").await.unwrap();
        assert_holds(client.get("k").await, "last");
    });
}

#[test]
fn a_retry_never_brings_back_a_value_that_was_read_and_replaced() {
    scenario(10, async |bed| {
        let ((nodes, unlucky), other) = (three_nodes(bed).await, bed.client());
        unlucky.put("k", "v0").await.unwrap();
        nodes.iter().for_each(|node| bed.world.network().cut(node.machine(), unlucky.machine()));
        let meanwhile = async {
            bed.world.sleep(100 * MILLISECOND).await;
            assert_holds(other.get("k").await, "v1");
            other.put("k", "v2").await.unwrap();
            bed.heal().await;
        };
        assert_eq!(kind(zip(unlucky.put("k", "v1"), meanwhile).await.0), Some(ErrorKind::Unknown));
        assert_holds(other.get_with("k", read_at(Level::All)).await, "v2");
    });
}

#[test]
fn a_retry_is_checked_again_and_so_is_never_done_beneath_an_earlier_write() {
    scenario(10, async |bed| {
        let ((nodes, behind), ahead) = (three_nodes(bed).await, bed.client());
        ahead.machine().set_clock_skew(4_000_000);
        ahead.put("k", "first").await.unwrap();
        assert_holds(behind.get("k").await, "first");
        nodes.iter().for_each(|node| bed.world.network().cut(behind.machine(), node.machine()));
        let heal = async {
            bed.world.sleep(100 * MILLISECOND).await;
            bed.heal().await;
        };
        assert_eq!(kind(zip(behind.put("k", "second"), heal).await.0), Some(ErrorKind::Unknown));
        assert!(bed.paths.count(Path::Retry) > 0);
    });
}

#[test]
fn a_minimum_timestamp_gives_read_your_writes_at_one() {
    scenario(10, async |bed| {
        let ([a, b, _], client) = diverge(bed, write_at(Level::One)).await;
        let written = client.call(Request::Get {
            key: b"k",
            options: GetOptions { replica: Some(a.id()), ..Default::default() },
        });
        let Ok(Output::Found(written)) = written.await else { panic!("the first node has it") };
        let (mut probe, key) = (bed.probe(&b).await, row(&b, "k", b""));
        let get = |at_least| Operation::Get { level: Some(Level::One), at_least };
        assert_eq!(
            probe.call(get(written.timestamp), key.view().key().bytes()).await,
            Ok(Answer::Found)
        );
        let later = probe.call(get(written.timestamp.next()), key.view().key().bytes()).await;
        assert!(matches!(later, Ok(Answer::Failed(it)) if it.kind == FailureKind::Unavailable));
        a.kill();
        assert_holds(client.get_with("k", read_at(Level::One)).await, "v2");
    });
}

#[test]
fn a_node_a_year_ahead_neither_stamps_nor_expires_nor_closes() {
    scenario(5, async |bed| {
        let ([a, b, _], client) = three_nodes(bed).await;
        let timestamp = Timestamp(b.machine().wall_micros());
        let expiry = Some(Timestamp(timestamp.0 + 3_600_000_000));
        let session =
            RowFields { table: TABLE, key: b"session", timestamp, expiry, ..Default::default() }
                .encode()
                .unwrap();
        let write = Operation::Write { level: Some(Level::All), stamping: Stamping::Fresh };
        assert_eq!(
            bed.probe(&b).await.call(write.clone(), session.view().bytes()).await,
            Ok(Answer::Done)
        );
        bed.world.sleep(2 * SECOND).await;

        a.machine().set_clock_skew(365 * 86_400_000_000);
        let (mut probe, get) =
            (bed.probe(&a).await, Operation::Get { level: None, at_least: timestamp });
        for answer in [
            probe.call(write, row(&a, "k", b"ahead").view().bytes()).await,
            probe.call(get, session.view().key().bytes()).await,
        ] {
            assert!(matches!(answer, Ok(Answer::Failed(it)) if it.message.contains("clock")));
        }
        assert!(client.status().await.unwrap().warnings.concat().contains("set the clocks right"));
        for job in [Request::Repair, Request::Compact] {
            assert_eq!(bed.on_every_node(&client, job).await.len(), 3);
        }
        a.machine().set_clock_skew(0);
        client.put_with("k", "past", stamped(EARLY, Level::All)).await.unwrap();
        assert_holds(client.get_with("session", read_at(Level::All)).await, "");
    });
}

#[test]
fn no_stamp_is_so_high_that_a_later_put_is_done_and_yet_loses() {
    scenario(2, async |bed| {
        let ([a, ..], client) = three_nodes(bed).await;
        let write = Operation::Write { level: None, stamping: Stamping::Raised };
        let highest =
            ringkv_wire::Row::tombstone(row(&a, "k", b"").view().key(), Timestamp(u64::MAX));
        let answer = bed.probe(&a).await.call(write, highest.view().bytes()).await;
        assert!(matches!(answer, Ok(Answer::Failed(it)) if it.kind == FailureKind::Invalid));
        client.put("k", "v").await.unwrap();
        assert_holds(client.get("k").await, "v");
    });
}

#[test]
fn a_sole_replica_checks_a_write_from_a_slow_clock_too() {
    scenario(5, async |bed| {
        bed.form_with(1, |_| ()).await;
        let (fast, slow) = (bed.client(), bed.client());
        slow.machine().set_clock_skew(-2_000_000);
        fast.put("k", "first").await.unwrap();
        slow.put("k", "second").await.unwrap();
        assert_holds(fast.get("k").await, "second");
    });
}

#[test]
fn the_first_node_up_expires_nothing_by_a_clock_that_it_has_not_checked() {
    scenario(5, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        let options = WriteOptions { ttl: Some(3600 * SECOND), ..write_at(Level::All) };
        client.put_with("session", "v", options).await.unwrap();
        nodes.iter().for_each(Node::power_cut);
        nodes[0].machine().set_clock_skew(365 * 86_400_000_000);
        nodes[0].serve().await.unwrap();
        bed.world.sleep(3 * SECOND).await;

        nodes.iter().for_each(Node::start);
        let (mut probe, key) = (bed.probe(&nodes[0]).await, row(&nodes[0], "session", b""));
        for _ in 0..1000 {
            let answer = probe.call(load::GET, key.view().key().bytes()).await;
            assert!(matches!(answer, Ok(Answer::Failed(_))), "{answer:?}");
            bed.world.sleep(MILLISECOND).await;
        }
    });
}
