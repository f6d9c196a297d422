//! Nodes that die for good, or come back elsewhere.

use ringkv_client::Ownership;

use crate::*;

fn remove(node: &Node, force: bool) -> Order {
    Order::Remove { node: node.id(), force }
}

fn replacing(node: &Node, old: &Node, sponsor: &Node) {
    let replaces = Some(old.address().to_string());
    node.config().join = Some(ringkv_server::Join { replaces, ..sponsor.invitation() });
}

#[test]
fn a_dead_node_is_removed_and_may_not_return() {
    scenario(5, async |bed| {
        let (nodes, client) = (bed.form(4).await, bed.client());
        let keys = fill(&client, 40, WriteOptions::default()).await;
        assert_says(client.order(remove(&nodes[3], false)).await, "ringkv node drain");
        nodes[3].power_cut();
        client.order(remove(&nodes[3], false)).await.unwrap();
        assert_eq!(settle(bed, &client).await.members.len(), 3);
        assert_all_replicas_hold(&client, &keys).await;
        for _ in 0..2 {
            assert_says(nodes[3].serve().await, "was removed");
        }
    });
}

#[test]
fn a_wiped_node_takes_its_old_place_only_with_every_surviving_write() {
    scenario(6, async |bed| {
        let ([a, b, c], client) = three_nodes_with(bed, without_hints).await;
        c.stop().await;
        let keys = fill(&client, 60, WriteOptions::default()).await;
        client.order(Order::Throttle(Some(16 << 10))).await.unwrap();
        a.wipe();
        c.serve().await.unwrap();
        a.config().join = Some(b.invitation());
        assert_says(a.serve().await, &format!("--replace {}", a.id()));

        // The first attempt is cut short, and loses its disk too.
        replacing(&a, &a, &b);
        a.start();
        bed.world.sleep(2 * SECOND).await;
        a.wipe();
        a.serve().await.unwrap();
        assert_eq!(settle(bed, &client).await.members.len(), 3);
        b.power_cut();
        for key in &keys {
            assert_holds(client.get(key).await, &value_of(key));
        }
    });
}

#[test]
fn a_move_that_waits_for_a_dead_node_says_so_and_ends_once_it_is_removed() {
    scenario(4, async |bed| {
        let (nodes, client) = (bed.form(5).await, bed.client());
        let keys = fill(&client, 40, WriteOptions::default()).await;
        nodes[0].power_cut();
        client.order(Order::Drain(nodes[1].id())).await.unwrap();
        bed.world.sleep(20 * SECOND).await;
        let status = client.status().await.unwrap();
        assert!(
            status
                .nodes
                .iter()
                .any(|it| it.id == nodes[0].id() && it.is_awaited && it.report.is_none())
        );
        assert_eq!(status.cluster.member(nodes[1].id()).unwrap().ownership, Ownership::Draining);
        // A client with an idle link to the dead node might send it there, and not know the outcome.
        bed.client_of(&nodes[1..2])
            .call(Request::CreateTable(&ringkv_client::TableSpec::new("meanwhile")))
            .await
            .unwrap();
        client.order(remove(&nodes[0], false)).await.unwrap();
        assert_eq!(settle(bed, &client).await.members.len(), 3);
        assert_all_replicas_hold(&client, &keys).await;
    });
}

#[test]
fn only_force_recovers_from_a_lost_majority() {
    scenario(4, async |bed| {
        let ([a, b, c], client) = three_nodes(bed).await;
        let keys = fill(&client, 20, write_at(Level::All)).await;
        [&b, &c].into_iter().for_each(Node::power_cut);
        let admin = bed.client_of(std::slice::from_ref(&a));
        assert_says(admin.order(remove(&b, false)).await, "needs 2 of the 3 members");
        admin.order(remove(&b, true)).await.unwrap();
        assert_says(admin.order(remove(&c, false)).await, "--force");
        admin.order(remove(&c, true)).await.unwrap();
        assert_eq!(settle(bed, &admin).await.members.len(), 1);
        assert_all_replicas_hold(&client, &keys).await;
        client.put("k", "v").await.unwrap();
        assert_says(b.serve().await, "was removed");
    });
}

#[test]
fn a_sloppy_write_reaches_its_owners_of_today_with_no_client_traffic() {
    scenario(8, async |bed| {
        let (_, client) = (bed.form(5).await, bed.client());
        let (owners, holders) = owners_and_others(bed, &client, "k").await;
        owners[..2].iter().for_each(Node::power_cut);
        client.put_with("k", "v", write_at(Level::SloppyQuorum)).await.unwrap();
        holders.iter().for_each(Node::power_cut);
        holders.iter().for_each(Node::start);

        let heir = bed.add_node(None);
        replacing(&heir, &owners[0], &owners[2]);
        heir.start();
        bed.world.sleep(5 * SECOND).await;
        client.order(Order::Drain(holders[0].id())).await.unwrap();
        owners[1].start();
        assert_eq!(settle(bed, &client).await.members.len(), 4);
        assert_converges(bed, &client, ("default", "k"), Some("v")).await;
        bed.eventually(30 * SECOND, async || {
            (client.total(|it| it.hint_bytes).await == 0).then_some(()).ok_or(())
        })
        .await
        .unwrap();
    });
}

#[test]
fn members_move_to_new_addresses_and_clients_follow() {
    scenario(5, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        let keys = fill(&client, 10, WriteOptions::default()).await;
        for node in &nodes {
            bed.world.sleep(100 * MILLISECOND).await;
            node.stop().await;
            node.change_address();
            node.serve().await.unwrap();
            bed.eventually(10 * SECOND, async || {
                client.put_with("k", "v", write_at(Level::All)).await
            })
            .await
            .unwrap();
        }
        assert_all_replicas_hold(&client, &keys).await;

        let copy = bed.add_node(None);
        copy.machine().drive().restore(&nodes[0].machine().drive().image());
        assert_says(copy.serve().await, "is a copy");
    });
}

/// Flips a bit in the node's largest table, and has it found.
async fn damage(bed: &Testbed<'_>, client: &Client, node: &Node) {
    client.call(Request::Compact(node.id())).await.unwrap();
    let (drive, is_table) = (node.machine().drive(), |path: &std::path::Path| {
        path.extension().is_some_and(|it| it == "sst")
    });
    let (path, _) =
        drive.files().into_iter().filter(|it| is_table(&it.0)).max_by_key(|it| it.1).unwrap();
    drive.flip_bit(path, 40, 1);
    node.stop().await;
    node.serve().await.unwrap();
    bed.world.sleep(2 * SECOND).await;
}

async fn assert_waits_for_damage(bed: &Testbed<'_>, client: &Client) {
    bed.world.sleep(30 * SECOND).await;
    assert_says(client.settled().await, "--accept-loss");
}

#[test]
fn a_removal_that_meets_damage_waits_until_the_loss_is_accepted() {
    scenario(3, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        let keys = fill(&client, 60, write_at(Level::All)).await;
        nodes[2].power_cut();
        damage(bed, &client, &nodes[1]).await;
        let heir = bed.add_node(None);
        replacing(&heir, &nodes[2], &nodes[0]);
        heir.start();
        assert_waits_for_damage(bed, &client).await;
        client.call_within(60 * SECOND, Request::AcceptLoss(nodes[1].id())).await.unwrap();
        settle(bed, &client).await;
        assert_all_replicas_hold(&client, &keys).await;
    });
}

#[test]
fn a_lone_damaged_node_is_joined_only_once_its_loss_is_accepted() {
    scenario(3, async |bed| {
        let (node, client) = (bed.form(1).await.remove(0), bed.client());
        let keys = fill(&client, 60, WriteOptions::default()).await;
        damage(bed, &client, &node).await;
        bed.add_node(Some(&node)).start();
        assert_waits_for_damage(bed, &client).await;
        for key in &keys {
            assert_holds_or_fails(client.get(key).await, &value_of(key));
        }
        client.call_within(60 * SECOND, Request::AcceptLoss(node.id())).await.unwrap();
        settle(bed, &client).await;
        let mut left = 0;
        for key in &keys {
            left +=
                usize::from(client.get(key).await.unwrap().is_some_and(|it| it == value_of(key)));
        }
        assert!((50..60).contains(&left), "{left}");
    });
}

#[test]
fn a_dead_node_is_not_drained() {
    scenario(2, async |bed| {
        let (nodes, client) = (bed.form(4).await, bed.client());
        nodes[3].kill();
        bed.world.sleep(20 * SECOND).await;
        assert_says(client.order(Order::Drain(nodes[3].id())).await, "node remove");
    });
}
