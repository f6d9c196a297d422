//! Two datacenters, 50 ms apart.

use ringkv_client::{Change, Conflicts, TableSpec};
use ringkv_sim_world::Machine;

use crate::*;

const ONE_WAY: Duration = Duration::from_millis(25);
/// Far below one crossing.
const NEARBY_MAX: Duration = Duration::from_millis(20);

struct Site {
    nodes: Vec<Node>,
    client: Client,
}

impl Site {
    fn machines(&self) -> Vec<Machine> {
        self.nodes.iter().map(Node::machine).chain([self.client.machine()]).cloned().collect()
    }
}

fn links(from: &Site, to: &Site) -> Vec<(Machine, Machine)> {
    from.machines()
        .into_iter()
        .flat_map(|from| to.machines().into_iter().map(move |to| (from.clone(), to)))
        .collect()
}

fn set_apart(bed: &Testbed<'_>, east: &Site, west: &Site) {
    for (from, to) in [links(east, west), links(west, east)].concat() {
        bed.world.network().set_delay(&from, &to, ONE_WAY..=ONE_WAY);
    }
}

/// The second is added while the first holds data.
async fn two_sites(bed: &Testbed<'_>) -> (Site, Site, Vec<String>) {
    let east = Site { nodes: bed.form(3).await, client: bed.client() };
    let keys = fill(&east.client, 30, WriteOptions::default()).await;
    let nodes = Vec::from_iter((0..3).map(|_| bed.add_node(Some(&east.nodes[0]))));
    let west = Site { client: bed.client_of(&[&nodes[..], &east.nodes].concat()), nodes };
    set_apart(bed, &east, &west);
    for node in &west.nodes {
        node.config().datacenter = "dc2".parse().ok();
        node.serve().await.unwrap();
    }
    assert_says(
        west.client.get_with("key0", read_at(Level::LocalQuorum)).await,
        "no replicas in datacenter dc2",
    );
    assert_holds(west.client.get("key0").await, &value_of("key0"));
    east.client.order(alter("dc1=3,dc2=3")).await.unwrap();
    settle(bed, &east.client).await;
    (east, west, keys)
}

/// Every kind of request, each of which must stay on its own side.
async fn assert_is_local(bed: &Testbed<'_>, client: &Client, key: &str) {
    let (write, read) = (write_at(Level::LocalQuorum), read_at(Level::LocalQuorum));
    let (counted, indexed) =
        (WriteOptions { table: "hits", ..write }, WriteOptions { index: &[("by", b"x")], ..write });
    let requests = [
        Request::Put { key: key.as_bytes(), value: b"v", options: indexed },
        Request::Get { key: key.as_bytes(), options: read },
        Request::Get { key: key.as_bytes(), options: read_at(Level::LocalOne) },
        Request::Update { key: key.as_bytes(), change: &Change::Increment(1), options: counted },
        Request::Delete { key: key.as_bytes(), options: counted },
    ];
    for request in requests {
        let start = bed.world.now();
        client.call(request).await.unwrap();
        assert!(
            bed.world.now() - start < NEARBY_MAX,
            "{request:?} took {:?}",
            bed.world.now() - start
        );
    }
}

#[test]
fn local_quorum_never_waits_for_the_other_datacenter_and_outlives_a_cut() {
    scenario(4, async |bed| {
        let (east, west, keys) = two_sites(bed).await;
        assert_all_replicas_hold(&east.client, &keys).await;
        east.client
            .call(Request::CreateTable(&TableSpec {
                conflicts: Conflicts::Counter,
                ..TableSpec::new("hits")
            }))
            .await
            .unwrap();
        let work = async |prefix: &str| {
            for (number, site) in (0..40).zip([&east, &west].into_iter().cycle()) {
                assert_is_local(bed, &site.client, &format!("{prefix}{number}")).await;
                bed.world.sleep(400 * MILLISECOND).await;
            }
        };
        work("joined").await;
        let start = bed.world.now();
        east.client.put_with("k", "v", write_at(Level::EachQuorum)).await.unwrap();
        assert!(bed.world.now() - start >= 2 * ONE_WAY);
        assert_holds(west.client.get_with("k", read_at(Level::LocalQuorum)).await, "v");

        bed.world.network().partition(&east.machines(), &west.machines());
        work("cut").await;
        for level in [Level::Quorum, Level::EachQuorum] {
            assert_eq!(
                kind(east.client.put_with("k", "w", write_at(level)).await),
                Some(ErrorKind::Refused)
            );
        }
        bed.world.network().heal_all();
        for number in 0..40 {
            assert_converges(bed, &east.client, ("default", &format!("cut{number}")), Some("v"))
                .await;
        }
    });
}

#[test]
fn a_value_crosses_to_the_other_datacenter_once() {
    scenario(3, async |bed| {
        let (east, west, keys) = two_sites(bed).await;
        let crossed = || {
            links(&east, &west)
                .iter()
                .map(|(from, to)| bed.world.network().carried_bytes(from, to))
                .sum::<u64>()
        };
        let (value, levels) = (
            "v".repeat(4000),
            [Level::All, Level::LocalQuorum, Level::Quorum, Level::EachQuorum, Level::All],
        );
        for (round, level) in levels.into_iter().enumerate() {
            let before = crossed();
            for key in &keys {
                east.client.put_with(key, &value, write_at(level)).await.unwrap();
            }
            bed.world.sleep(SECOND).await;
            let times = (crossed() - before) as f64 / (keys.len() * value.len()) as f64;
            // The first round opens the links, which takes longer than a write is patient.
            assert!(round == 0 || (1.0..1.5).contains(&times), "{level}: {times}");
            for key in &keys {
                west.client.agreed("default", key.as_bytes(), &[]).await.unwrap();
            }
        }
    });
}

#[test]
fn a_dead_or_frozen_relay_fails_no_write() {
    scenario(4, async |bed| {
        let (east, west, keys) = two_sites(bed).await;
        let relay = &west.nodes[0];
        if bed.world.random().one_in(2) {
            relay.machine().freeze()
        } else {
            relay.kill()
        }
        for key in &keys {
            east.client.put_with(key, "new", write_at(Level::EachQuorum)).await.unwrap();
            assert_holds(west.client.get_with(key, read_at(Level::LocalQuorum)).await, "new");
        }
    });
}

#[test]
fn a_datacenter_is_given_up_with_every_write_that_was_made_there() {
    scenario(3, async |bed| {
        let (east, west, _) = two_sites(bed).await;
        assert_says(east.client.order(Order::Drain(west.nodes[0].id())).await, "keeps 3 replicas");
        bed.world.network().partition(&east.machines(), &west.machines());
        let keys = fill(&west.client, 50, write_at(Level::LocalQuorum)).await;
        bed.world.network().heal_all();
        bed.eventually(20 * SECOND, async || east.client.order(alter("dc1=3")).await)
            .await
            .unwrap();
        settle(bed, &east.client).await;
        for node in &west.nodes {
            east.client.order(Order::Drain(node.id())).await.unwrap();
        }
        assert_eq!(settle(bed, &east.client).await.members.len(), 3);
        for key in &keys {
            assert_holds(east.client.get(key).await, &value_of(key));
        }
    });
}

#[test]
fn no_table_is_moved_to_or_made_in_a_datacenter_that_is_going_away() {
    scenario(3, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        let keys = fill(&client, 50, WriteOptions::default()).await;
        let [dying, leaving] = ["dying", "leaving"].map(|name| {
            let node = bed.add_node(Some(&nodes[0]));
            node.config().datacenter = name.parse().ok();
            node
        });
        dying.serve().await.unwrap();
        leaving.serve().await.unwrap();
        let guesser = bed.client_of(std::slice::from_ref(&leaving));
        guesser.put("k", "v").await.unwrap();
        client.order(Order::Throttle(Some(1024))).await.unwrap();
        client.order(alter("dying=1")).await.unwrap();
        client.order(Order::Drain(leaving.id())).await.unwrap();
        let doomed =
            TableSpec { replicas: "leaving=1".parse().unwrap(), ..TableSpec::new("doomed") };
        assert_says(client.call(Request::CreateTable(&doomed)).await, "no member that is staying");

        bed.world.sleep(SECOND).await;
        dying.power_cut();
        client.order(Order::Remove { node: dying.id(), force: false }).await.unwrap();
        assert_eq!(settle(bed, &client).await.members.len(), 3);
        assert_all_replicas_hold(&client, &keys).await;
        assert_holds(guesser.get("k").await, "v");
    });
}
