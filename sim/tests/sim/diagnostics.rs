//! What `top` and `slow` make of planted faults, and rows from a backup.

use futures_util::future::join_all;
use ringkv_client::core::Output;
use ringkv_client::{PageOptions, Rows};
use ringkv_wire::vitals::{RequestKind, Stage, Vitals};

use super::*;

const PLANTED: Duration = Duration::from_millis(20);

async fn vitals(client: &Client, node: &Node) -> Vitals {
    let Ok(Output::Vitals(vitals)) = client.call(Request::Vitals(node.id())).await else {
        panic!()
    };
    *vitals
}

/// What each node finds while it is written to at ALL, one time in `hot_every` on one key.
async fn findings(bed: &Testbed<'_>, nodes: &[Node], hot_every: usize) -> Vec<(String, Vitals)> {
    let client = &bed.client();
    let before = join_all(nodes.iter().map(|node| vitals(client, node))).await;
    let write = async |worker: usize| {
        for number in 1..=30 {
            let key =
                if number % hot_every == 0 { "hot".into() } else { format!("{worker}/{number}") };
            let sort = &[worker as u8];
            client
                .put_with(&key, "v", WriteOptions { sort, ..write_at(Level::All) })
                .await
                .unwrap();
        }
    };
    join_all((0..64).map(write)).await;
    let after = join_all(nodes.iter().map(|node| vitals(client, node))).await;
    let during = after.into_iter().zip(&before).map(|(now, was)| now.since(was));
    during.map(|vitals| (vitals.findings().join("\n"), vitals)).collect()
}

async fn quick_nodes(bed: &Testbed<'_>) -> [Node; 3] {
    let (nodes, _) = three_nodes(bed).await;
    for node in &nodes {
        node.machine().drive().set_latency(MILLISECOND / 20..=MILLISECOND / 10);
    }
    nodes
}

#[test]
fn a_slow_disk_is_named_and_so_is_the_stage_that_waits_for_it() {
    scenario(3, async |bed| {
        let nodes = quick_nodes(bed).await;
        assert!(findings(bed, &nodes, 99).await.iter().all(|(found, _)| found.is_empty()));
        nodes[1].machine().drive().set_latency(PLANTED..=PLANTED);
        let seen = findings(bed, &nodes, 99).await;
        assert_eq!(
            Vec::from_iter(seen.iter().map(|it| it.0.contains("slow disk"))),
            [false, true, false]
        );
        let slowest =
            seen[1].1.shards.iter().flat_map(|it| &it.slowest).max_by_key(|it| it.took()).unwrap();
        assert!(
            slowest.kind == RequestKind::Write
                && slowest.stages[Stage::LogSync as usize] >= PLANTED / 2,
            "{slowest:?}"
        );
    });
}

#[test]
fn a_slow_peer_is_named_by_the_others() {
    scenario(3, async |bed| {
        let nodes = quick_nodes(bed).await;
        let [a, b, slow] = &nodes;
        for other in [a, b] {
            bed.world.network().set_delay(slow.machine(), other.machine(), PLANTED..=PLANTED);
        }
        for (found, vitals) in &findings(bed, &nodes, 99).await[..2] {
            assert!(
                found.starts_with(&format!("slow peer: {} ", slow.address()))
                    && !found.contains('\n'),
                "{found}"
            );
            let slowest =
                vitals.shards.iter().flat_map(|it| &it.slowest).max_by_key(|it| it.took()).unwrap();
            assert!(
                slowest.peer == Some(slow.address())
                    && slowest.stages[Stage::Peers as usize] >= PLANTED / 2,
                "{slowest:?}"
            );
        }
    });
}

#[test]
fn a_hot_key_is_named() {
    scenario(3, async |bed| {
        let nodes = quick_nodes(bed).await;
        let found = String::from_iter(findings(bed, &nodes, 2).await.into_iter().map(|it| it.0));
        assert!(found.contains("hot key: \"hot\"") && !found.contains('/'), "{found}");
    });
}

#[test]
fn gets_of_one_cold_key_share_their_disk_reads() {
    scenario(3, async |bed| {
        let (node, client) = (bed.form(1).await.remove(0), bed.client());
        client.put("k", "v").await.unwrap();
        client.call(Request::Flush(node.id())).await.unwrap();
        node.power_cut();
        node.serve().await.unwrap();
        bed.world.sleep(10 * SECOND).await;
        let before = vitals(&client, &node).await;
        join_all((0..100).map(|_| client.get("k")))
            .await
            .into_iter()
            .for_each(|got| assert_holds(got, "v"));
        let reads =
            vitals(&client, &node).await.since(&before).summed(|it| &it.engine.disk_reads).count();
        assert!((1..=4).contains(&reads), "{reads}");
    });
}

#[test]
fn a_restored_row_from_below_the_purge_floor_reaches_every_replica_and_keeps_its_index() {
    scenario(4, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        let repair_all = async || {
            for node in &nodes {
                client.call(Request::Repair(node.id())).await.unwrap();
                client.call(Request::Compact(node.id())).await.unwrap();
            }
        };
        bed.world.sleep(5 * SECOND).await;
        repair_all().await;
        let old = WriteOptions { timestamp: Some(Timestamp(7)), ..Default::default() };
        assert_says(client.put_with("k", "v", old).await, "older than the table's grace");

        let fields = RowFields {
            key: b"k",
            value: b"v",
            timestamp: Timestamp(7),
            terms: &[(b"by", b"x")],
            ..Default::default()
        };
        client
            .call(Request::Restore { table: "default", row: &fields.encode().unwrap() })
            .await
            .unwrap();
        repair_all().await;
        assert_eq!(
            client.agreed("default", b"k", &[]).await.unwrap().unwrap().timestamp,
            Timestamp(7)
        );
        let lookup = Request::Page {
            rows: Rows::Term { name: "by", term: b"x" },
            options: PageOptions::default(),
        };
        assert!(
            matches!(client.call(lookup).await, Ok(Output::Page(page)) if page.entries.len() == 1)
        );
    });
}

#[test]
fn a_node_that_pauses_is_named_and_its_few_requests_make_no_hot_key() {
    scenario(3, async |bed| {
        let (nodes, client) = (quick_nodes(bed).await, bed.client());
        let before = join_all(nodes.iter().map(|node| vitals(&client, node))).await;
        nodes[1].machine().freeze();
        bed.world.sleep(11 * SECOND).await;
        bed.heal().await;
        bed.probe(&nodes[1])
            .await
            .call(load::GET, row(&nodes[1], "k", b"").view().key().bytes())
            .await
            .unwrap();
        for (index, (node, was)) in nodes.iter().zip(&before).enumerate() {
            let found = vitals(&client, node).await.since(was).findings().concat();
            assert!(
                found.contains("pauses") == (index == 1) && !found.contains("hot key"),
                "{found}"
            );
        }
    });
}
