//! Replicas get what they missed, with no client reads and no operator.

use futures_util::future::join_all;
use ringkv_client::RepairTally;
use ringkv_client::core::Output;
use ringkv_engine::Options;

use crate::*;

const ROW: (&str, &str) = ("default", "k");

async fn fill(client: &Client, keys: impl Iterator<Item = usize>, value: &str) {
    for keys in Vec::from_iter(keys).chunks(200) {
        let sort = |key: usize| if key % 2 == 1 { key.to_string() } else { String::new() };
        let put = async |&key: &usize| {
            // Half of the rows are in one partition.
            let (name, sort) =
                (if key % 2 == 1 { "wide".into() } else { key.to_string() }, sort(key));
            let options = WriteOptions { sort: sort.as_bytes(), ..Default::default() };
            client.put_with(&name, value, options).await.unwrap();
        };
        join_all(keys.iter().map(put)).await;
    }
}

async fn repair(bed: &Testbed<'_>, client: &Client) -> RepairTally {
    let mut sum = RepairTally::default();
    for output in bed.on_every_node(client, Request::Repair).await {
        let Output::Repaired(tally) = output else { panic!("{output:?}") };
        sum += *tally;
    }
    sum
}

#[test]
fn hints_alone_bring_a_node_what_it_missed_though_their_holders_restart() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = three_nodes(bed).await;
        c.stop().await;
        fill(&client, 0..300, "v").await;
        bed.world.sleep(10 * SECOND).await;
        client.put("k", "last").await.unwrap();
        for holder in [a, b] {
            assert!(holder.stop().await);
        }
        bed.heal().await;
        assert_converges(bed, &client, ROW, Some("last")).await;
        bed.world.sleep(5 * SECOND).await;
        assert_eq!(client.total(|it| it.hint_bytes + it.repair.rows_compared).await, 0);
        let tally = repair(bed, &client).await;
        assert_eq!((tally.rows_compared, tally.rows_sent), (3 * 301, 0));
    });
}

#[test]
fn hints_keep_up_with_the_log_on_disks_that_are_slow_to_sync() {
    scenario(2, async |bed| {
        let roomy = |it: &mut Config| (it.shards, it.engine) = (1, Options::with_memory(256 << 20));
        let ([a, b, c], client) = three_nodes_with(bed, roomy).await;
        c.stop().await;
        bed.world.sleep(10 * SECOND).await;
        for holder in [a, b] {
            holder.machine().drive().set_latency(2 * MILLISECOND..=2 * MILLISECOND);
        }
        let value = "v".repeat(10_000);
        let write = async |writer: usize| {
            for key in 0..20 {
                client.put(&format!("{writer}-{key}"), &value).await.unwrap();
            }
        };
        join_all((0..100).map(write)).await;
        bed.world.sleep(SECOND).await;
        let kept = client.total(|it| it.hint_bytes).await;
        assert!(kept > 2000 * 10_000, "{kept}");
    });
}

#[test]
fn repair_takes_over_when_hints_are_off_lapse_or_fill_their_quota() {
    let settings: [fn(&mut Config); 3] =
        [without_hints, |it| it.hint_window = SECOND, |it| it.hint_quota_bytes = 3000];
    for setting in settings {
        scenario(5, async |bed| {
            let ([a, b, c], client) = three_nodes_with(bed, setting).await;
            c.stop().await;
            fill(&client, 0..300, "v").await;
            client.put("k", "last").await.unwrap();
            bed.world.sleep(10 * SECOND).await;
            assert!(client.total(|it| it.hint_bytes).await < 30_000);
            [a, b].iter().for_each(Node::kill);
            bed.heal().await;
            assert_converges(bed, &bed.client(), ROW, Some("last")).await;
        });
    }
}

#[test]
fn a_refused_write_leaves_no_hint() {
    scenario(5, async |bed| {
        let ([_, _, c], client) = three_nodes(bed).await;
        c.stop().await;
        assert_eq!(
            kind(client.put_with("k", "v", write_at(Level::All)).await),
            Some(ErrorKind::Refused)
        );
        bed.heal().await;
        bed.world.sleep(10 * SECOND).await;
        assert_converges(bed, &client, ROW, None).await;
    });
}

#[test]
fn a_sloppy_write_reaches_all_owners_though_its_holders_lose_power() {
    scenario(20, async |bed| {
        bed.form_with(5, without_hints).await;
        let client = bed.client();
        client.put_with("k", "old", write_at(Level::All)).await.unwrap();
        let (owners, others) = owners_and_others(bed, &client, "k").await;
        let machines = |nodes: &[Node]| Vec::from_iter(nodes.iter().map(|it| it.machine().clone()));
        let rest =
            [machines(&owners[2..]), machines(&others), vec![client.machine().clone()]].concat();
        bed.world.network().partition(&machines(&owners[..2]), &rest);
        bed.world.sleep(*bed.world.random().pick(&[MILLISECOND, 10 * SECOND])).await;

        // An empty stand-in must not answer for an owner.
        assert_eq!(
            kind(client.get_with("k", read_at(Level::SloppyQuorum)).await),
            Some(ErrorKind::Refused)
        );
        assert!(client.put("k", "strict").await.is_err());
        let put =
            Request::Put { key: b"k", value: b"sloppy", options: write_at(Level::SloppyQuorum) };
        assert!(matches!(client.call(put).await, Ok(Output::Written(receipt)) if receipt.sloppy));

        // The one owner that has it is lost, and the stand-ins have only their disks.
        owners[2].power_cut();
        others.iter().for_each(Node::power_cut);
        bed.world.network().heal_all();
        others.iter().for_each(Node::start);
        bed.world.sleep(20 * SECOND).await;
        assert_holds(client.get("k").await, "sloppy");
        bed.heal().await;
        assert_converges(bed, &client, ROW, Some("sloppy")).await;
    });
}

#[test]
fn a_node_that_has_heard_no_peer_stands_in_for_a_lone_owner() {
    scenario(3, async |bed| {
        bed.form(2).await;
        let client = bed.client();
        let spec = ringkv_wire::TableSpec {
            replicas: "1".parse().unwrap(),
            ..ringkv_wire::TableSpec::new("lone")
        };
        client.call(Request::CreateTable(&spec)).await.unwrap();
        let owner = client.replicas("lone", b"k").await.unwrap()[0];
        for node in bed.nodes() {
            node.stop().await;
        }
        bed.nodes().iter().find(|node| node.id() != owner).unwrap().serve().await.unwrap();
        bed.world.sleep(10 * SECOND).await;
        let options = WriteOptions { table: "lone", ..write_at(Level::SloppyQuorum) };
        client.put_with("k", "v", options).await.unwrap();
    });
}

#[test]
fn a_stand_in_with_a_full_quota_is_not_counted() {
    scenario(3, async |bed| {
        bed.form_with(5, |config| config.hint_quota_bytes = 0).await;
        let client = bed.client();
        for owner in &owners_and_others(bed, &client, "k").await.0[..2] {
            owner.stop().await;
        }
        let error = client.put_with("k", "v", write_at(Level::SloppyQuorum)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unknown, "{error}");
    });
}

#[test]
fn repair_follows_the_drift_and_not_the_files_or_the_size_of_a_partition() {
    const ROWS: u64 = 40_000;
    scenario(2, async |bed| {
        let roomy = |config: &mut Config| {
            (config.engine, config.hint_window) = (Options::with_memory(16 << 20), Duration::ZERO)
        };
        let ([a, b, c], client) = three_nodes_with(bed, roomy).await;
        let value = "v".repeat(200);
        fill(&client, 0..ROWS as usize, &value).await;
        client.call(Request::Compact(a.id())).await.unwrap();
        bed.world.sleep(10 * SECOND).await;
        let alike = repair(bed, &client).await;
        assert_eq!((alike.rows_compared, alike.rows_sent), (3 * ROWS, 0));

        let before = client.total(|it| it.repair.bytes_sent).await;
        let sent_before = client.total(|it| it.repair.rows_sent).await;
        b.stop().await;
        fill(&client, [77, 20_001, 31_000].into_iter(), "new").await;
        bed.heal().await;
        bed.world.sleep(20 * SECOND).await;
        assert_eq!(client.total(|it| it.repair.rows_sent).await - sent_before, 3);
        let bytes = client.total(|it| it.repair.bytes_sent).await - before;
        assert!(bytes < ROWS * 200 / 100, "{bytes}");
        c.stop().await;
        assert_eq!(repair(bed, &client).await.rows_sent, 0);
    });
}

#[test]
fn routine_repairs_keep_to_their_window_and_cover_each_row_once_an_interval() {
    scenario(2, async |bed| {
        // The world begins at 08:00 UTC.
        let nodes = bed.form_with(4, |config| {
            config.repair_interval = 60 * SECOND;
            config.repair_window = "08:02-09:00".parse().ok();
        });
        let (_nodes, client) = (nodes.await, bed.client());
        fill(&client, 0..100, "v").await;
        bed.world.sleep(115 * SECOND).await;
        assert_eq!(client.total(|it| it.repair.rows_compared).await, 0);
        bed.world.sleep(35 * SECOND).await;
        let first = client.total(|it| it.repair.rows_compared).await;
        assert!(first >= 300);
        bed.world.sleep(60 * SECOND).await;
        assert_eq!(client.total(|it| it.repair.rows_compared).await - first, 300);
    });
}
