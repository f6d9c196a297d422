//! Joins, drains and changes of replicas, with data in place and requests under way.

use std::cell::Cell;

use futures_lite::future::zip;
use futures_util::future::join_all;
use ringkv_client::core::Output;
use ringkv_client::{Change, Conflicts, Move, PageOptions, Range, Rows, TableSpec};

use crate::deletes::age;
use crate::*;

const SLOW: Order = Order::Throttle(Some(16 << 10));

async fn wait_for_a_move(bed: &Testbed<'_>, client: &Client) -> Move {
    let look =
        async || client.cluster().await.ok().and_then(|it| it.moving.first().cloned()).ok_or(());
    bed.eventually(30 * SECOND, look).await.unwrap()
}

/// Writes, counts and reads while `change` runs. Not one request may fail.
async fn under_load(bed: &Testbed<'_>, change: impl Future<Output = ()>) {
    let (client, is_over) = (bed.client(), Cell::new(false));
    _ = client
        .call(Request::CreateTable(&TableSpec {
            conflicts: Conflicts::Counter,
            ..TableSpec::new("hits")
        }))
        .await;
    let work = async |worker: usize| {
        let (key, options, mut round) =
            (format!("load{worker}"), WriteOptions { table: "hits", ..Default::default() }, 0);
        client.call(Request::Delete { key: key.as_bytes(), options }).await.unwrap();
        while !is_over.get() {
            round += 1;
            client.put(&key, &round.to_string()).await.unwrap();
            client
                .call(Request::Update {
                    key: key.as_bytes(),
                    change: &Change::Increment(1),
                    options,
                })
                .await
                .unwrap();
            assert_holds(client.get(&key).await, &round.to_string());
            assert_holds(
                client.get_with(&key, GetOptions { table: "hits", ..Default::default() }).await,
                &round.to_string(),
            );
            bed.world.sleep(bed.world.random().duration(Duration::ZERO..=20 * MILLISECOND)).await;
        }
    };
    zip(join_all((0..4).map(work)), async {
        change.await;
        is_over.set(true);
    })
    .await;
}

#[test]
fn a_cluster_grows_from_one_node_to_five_and_shrinks_to_three_without_failing_a_request() {
    scenario(6, async |bed| {
        let (first, client) = (bed.form(1).await.remove(0), bed.client());
        let keys = fill(&client, 60, WriteOptions::default()).await;
        under_load(bed, async {
            let joiners = Vec::from_iter((0..4).map(|_| bed.add_node(Some(&first))));
            join_all(joiners.iter().map(Node::serve)).await.into_iter().for_each(Result::unwrap);
            for leaver in [&first, &joiners[1]] {
                client.order(Order::Drain(leaver.id())).await.unwrap();
            }
            assert_says(client.order(Order::Drain(joiners[0].id())).await, "keeps 3 replicas");
            assert_eq!(settle(bed, &client).await.members.len(), 3);
        })
        .await;
        assert_all_replicas_hold(&client, &keys).await;
        assert_eq!(bed.eventually(SECOND, async || first.exit().ok_or(())).await, Ok(Ok(())));
        assert_says(first.serve().await, "may not return");
    });
}

#[test]
fn writes_during_a_slow_join_are_kept_whether_it_ends_or_is_aborted() {
    scenario(6, async |bed| {
        let ([a, b, _], client) = three_nodes_with(bed, without_hints).await;
        let (keys, joiner) =
            (fill(&client, 100, WriteOptions::default()).await, bed.add_node(Some(&a)));
        client.order(SLOW).await.unwrap();
        under_load(bed, async {
            joiner.start();
            let join = wait_for_a_move(bed, &client).await;
            bed.world.sleep(SECOND).await;
            client.order(Order::Abort(join)).await.unwrap();
            assert_says(joiner.serve().await, "aborted");
            assert_eq!(settle(bed, &client).await.members.len(), 3);
            joiner.serve().await.unwrap();
        })
        .await;
        assert_all_replicas_hold(&client, &keys).await;
        b.power_cut();
        for key in &keys {
            assert_holds(client.get(key).await, &value_of(key));
        }
    });
}

#[test]
fn a_join_keeps_to_its_throttle_and_goes_on_where_it_was_after_a_crash_of_either_side() {
    scenario(4, async |bed| {
        let ([a, ..], client) = three_nodes(bed).await;
        let (keys, joiner) =
            (fill(&client, 400, WriteOptions::default()).await, bed.add_node(Some(&a)));
        joiner.config().shards = 2;
        client.order(Order::Throttle(Some(8 << 10))).await.unwrap();
        joiner.start();
        let progress = async || {
            let report = client.status().await.unwrap().nodes.remove(3).report.unwrap();
            (report.moving.unwrap(), report.streamed_bytes)
        };
        bed.world.sleep(8 * SECOND).await;
        let (before, bytes) = progress().await;
        assert!((96 << 10..160 << 10).contains(&bytes), "{bytes}");
        assert!(before.seconds_left.is_some_and(|left| (5..60).contains(&left)), "{before:?}");

        for node in [&joiner, &a] {
            node.power_cut();
            node.start();
            bed.world.sleep(SECOND).await;
        }
        assert!(progress().await.0.slices_done > before.slices_done * 3 / 4);
        client.order(Order::Throttle(None)).await.unwrap();
        let start = bed.world.now();
        joiner.serve().await.unwrap();
        assert!(bed.world.now() - start < 5 * SECOND);
        settle(bed, &client).await;
        assert_all_replicas_hold(&client, &keys).await;
    });
}

#[test]
fn a_joiner_that_goes_silent_is_aborted_and_starts_afresh_when_it_returns() {
    scenario(3, async |bed| {
        let (first, client) = (bed.form(1).await.remove(0), bed.client());
        let (keys, joiner) =
            (fill(&client, 100, WriteOptions::default()).await, bed.add_node(Some(&first)));
        client.order(SLOW).await.unwrap();
        joiner.start();
        let join = wait_for_a_move(bed, &client).await;
        bed.world.sleep(2 * SECOND).await;
        joiner.power_cut();
        bed.eventually(12 * SECOND, async || client.put("k", "v").await).await.unwrap();
        joiner.serve().await.unwrap();
        assert_ne!(join.joiner(), Some(joiner.id()));
        assert_all_replicas_hold(&client, &keys).await;
    });
}

#[test]
fn of_two_joins_on_opposite_sides_of_a_partition_one_waits() {
    scenario(5, async |bed| {
        let ([a, _, c], client) = three_nodes(bed).await;
        let keys = fill(&client, 40, WriteOptions::default()).await;
        let (d, e) = (bed.add_node(Some(&a)), bed.add_node(Some(&c)));
        let sides = bed
            .nodes()
            .into_iter()
            .partition(|node| [c.address(), e.address()].contains(&node.address()));
        let [minority, majority] = <[Vec<Node>; 2]>::from(sides)
            .map(|side| Vec::from_iter(side.iter().map(|it| it.machine().clone())));
        bed.world.network().partition(&minority, &majority);
        e.start();
        d.serve().await.unwrap();
        assert_eq!(bed.client_of(&[a]).cluster().await.unwrap().members.len(), 4);
        bed.heal().await;
        assert_eq!(settle(bed, &client).await.members.len(), 5);
        assert_all_replicas_hold(&client, &keys).await;
    });
}

#[test]
fn a_drain_under_forced_compactions_loses_no_key_and_released_space_comes_back() {
    scenario(4, async |bed| {
        let (nodes, client) = (bed.form(3).await, bed.client());
        let keys = fill(&client, 600, WriteOptions::default()).await;
        bed.on_every_node(&client, Request::Compact).await;
        let used = || nodes.iter().map(|node| node.machine().drive().used_bytes()).sum::<u64>();
        let (before, joiners) = (used(), [(); 3].map(|()| bed.add_node(Some(&nodes[0]))));
        join_all(joiners.iter().map(Node::serve)).await.into_iter().for_each(Result::unwrap);
        settle(bed, &client).await;
        bed.world.sleep(30 * SECOND).await;
        assert!(used() < before * 3 / 4, "{} of {before}", used());

        client.order(Order::Throttle(Some(64 << 10))).await.unwrap();
        client.order(Order::Drain(joiners[0].id())).await.unwrap();
        while client.settled().await.is_err() {
            bed.on_every_node(&client, Request::Compact).await;
            bed.world.sleep(200 * MILLISECOND).await;
        }
        assert_all_replicas_hold(&client, &keys).await;
    });
}

#[test]
fn a_slice_that_returns_to_a_node_brings_no_deleted_row_back() {
    scenario(5, async |bed| {
        let (a, client) = (bed.form(1).await.remove(0), bed.client());
        client.order(alter("1")).await.unwrap();
        client
            .call(Request::CreateTable(&TableSpec {
                grace: SECOND,
                replicas: 1.into(),
                ..TableSpec::new("brief")
            }))
            .await
            .unwrap();
        let options = WriteOptions { table: "brief", ..Default::default() };
        let keys = fill(&client, 30, options).await;
        let b = bed.add_node(Some(&a));
        b.serve().await.unwrap();
        a.power_cut();
        a.serve().await.unwrap();
        for key in &keys {
            client.call(Request::Delete { key: key.as_bytes(), options }).await.unwrap();
        }
        assert_eq!(age(bed, &client).await, 30);
        client.order(Order::Drain(b.id())).await.unwrap();
        settle(bed, &client).await;
        a.power_cut();
        a.serve().await.unwrap();
        for key in &keys {
            assert_eq!(
                client.get_with(key, GetOptions { table: "brief", ..Default::default() }).await,
                Ok(None)
            );
        }
    });
}

#[test]
fn a_write_that_one_replica_missed_survives_any_change_of_the_replica_count() {
    scenario(5, async |bed| {
        let (nodes, client) = (bed.form_with(5, without_hints).await, bed.client());
        nodes[0].stop().await;
        let keys = fill(&client, 40, WriteOptions::default()).await;
        nodes[0].serve().await.unwrap();
        for count in [1, 5, 2, 3] {
            under_load(bed, async {
                client.order(alter(&count.to_string())).await.unwrap();
                settle(bed, &client).await;
            })
            .await;
            assert_eq!(client.replicas("default", b"k").await.unwrap().len(), count);
            assert_all_replicas_hold(&client, &keys).await;
        }
    });
}

#[test]
fn a_cursor_outlives_a_change_of_its_partition_s_replicas() {
    scenario(3, async |bed| {
        let (a, client) = (bed.form(1).await.remove(0), bed.client());
        client.order(alter("1")).await.unwrap();
        for sort in ["1", "2", "3"] {
            client
                .put_with("p", sort, WriteOptions { sort: sort.as_bytes(), ..Default::default() })
                .await
                .unwrap();
        }
        let (rows, options) = (
            Rows::Partition { key: b"p", range: Range::default() },
            PageOptions { limit: 1, ..Default::default() },
        );
        let Ok(Output::Page(first)) = client.call(Request::Page { rows, options }).await else {
            panic!()
        };
        bed.add_node(Some(&a)).serve().await.unwrap();
        client.order(Order::Drain(a.id())).await.unwrap();
        settle(bed, &client).await;
        let options = PageOptions { cursor: first.cursor.as_ref(), ..Default::default() };
        let Ok(Output::Page(rest)) = client.call(Request::Page { rows, options }).await else {
            panic!()
        };
        assert_eq!(Vec::from_iter(rest.entries.iter().map(|it| it.sort())), [b"2", b"3"]);
    });
}

/// With one replica, a write that follows its slice's comparison has no other way to the next owner.
#[test]
fn a_write_that_overlooks_a_move_is_caught() {
    let lost_writes = |is_planted| {
        scenario(4, async move |bed| {
            let (nodes, client) = (bed.form(3).await, bed.client());
            client.order(alter("1")).await.unwrap();
            settle(bed, &client).await;
            let mut keys = fill(&client, 200, WriteOptions::default()).await;
            if is_planted {
                bed.world.plant(ringkv_env::PlantedBug::IgnoreNextOwners);
            }
            client.order(SLOW).await.unwrap();
            client.order(Order::Drain(nodes[2].id())).await.unwrap();
            while client.settled().await.is_err() {
                let key = format!("during{}", keys.len());
                keys.extend(client.put(&key, "v").await.ok().map(|_| key.clone()));
                bed.world.sleep(10 * MILLISECOND).await;
            }
            let held = join_all(keys.iter().map(|key| client.get(key))).await;
            held.into_iter().filter(|held| held.as_ref().unwrap().is_none()).count()
        })
    };
    assert!(lost_writes(false).iter().all(|&lost| lost == 0));
    assert_reached(lost_writes(true).iter().map(|&lost| lost > 0));
}
