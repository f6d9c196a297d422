//! Who may become a member, and who may speak for one.

use futures_lite::future::{or, zip};
use futures_util::future::join_all;
use ringkv_sim::Probe;
use ringkv_wire::handshake::{Hello, Purpose};

use crate::*;

async fn cluster_of(bed: &Testbed<'_>, node: &Node) -> Cluster {
    bed.probe(node).await.describe().await.unwrap()
}

async fn assert_refused(node: &Node, reason: &str) {
    let error = node.serve().await.unwrap_err();
    assert!(error.contains(reason), "{error}");
}

/// Writes for the first time during a join, while `disturb` does its part within `span`.
fn race_a_join(span: Duration, disturb: impl AsyncFn(&Testbed<'_>) + Sync) {
    scenario(60, async |bed| {
        let random = bed.world.random();
        let nodes = bed.form(random.within(1..=4)).await;
        let (client, joiner) = (bed.client(), bed.add_node(Some(random.pick(&nodes))));
        let first_write = random.duration(Duration::ZERO..=span);
        let write = async |number: usize| {
            bed.world.sleep(first_write + random.duration(Duration::ZERO..=MILLISECOND)).await;
            let key = format!("key-{number}");
            while client.put(&key, "value").await.is_err() {}
            key
        };
        joiner.start();
        let (keys, ()) = zip(join_all((0..4).map(write)), disturb(bed)).await;
        // It gives up on a sponsor that lost power before it had described the cluster.
        if joiner.serve().await.is_err() {
            joiner.serve().await.unwrap();
        }
        let owners = nodes.len() + 1;

        // A write on too few of its present owners shows when one of them is away.
        bed.world.sleep(15 * SECOND).await;
        if owners >= 3 {
            random.pick(&nodes).kill();
        }
        for key in keys {
            assert_holds(client.get(&key).await, "value");
        }
    });
}

#[test]
fn a_join_racing_with_the_first_writes_loses_none_that_was_acknowledged() {
    race_a_join(25 * MILLISECOND, async |_| ());
}

#[test]
fn a_join_under_slow_links_and_power_cuts_loses_no_acknowledged_write() {
    const SPAN: Duration = Duration::from_millis(150);
    race_a_join(SPAN, async |bed| {
        let (nodes, random, network) = (bed.nodes(), bed.world.random(), bed.world.network());
        for _ in 0..4 {
            let [node, other] = [(); 2].map(|()| random.pick(&nodes));
            network.set_delay(node.machine(), other.machine(), Duration::ZERO..=SPAN / 10);
            bed.world.sleep(random.duration(Duration::ZERO..=SPAN / 2)).await;
            if random.one_in(2) {
                other.power_cut();
                other.start();
            }
        }
        network.heal_all();
        for member in &nodes[..nodes.len() - 1] {
            member.serve().await.unwrap();
        }
    });
}

#[test]
fn a_joiner_or_its_sponsor_dying_in_mid_join_blocks_the_cluster_only_briefly() {
    const BLOCKED_MAX: Duration = Duration::from_secs(12);
    scenario(60, async |bed| {
        let (([a, b, _], client), random) = (three_nodes(bed).await, bed.world.random());
        let (joiner, mut probe) = (bed.add_node(Some(&a)), bed.probe(&b).await);
        joiner.start();
        let admitted = async { while probe.describe().await.unwrap().moving.is_empty() {} };
        or(admitted, bed.world.sleep(random.duration(MILLISECOND..=100 * MILLISECOND))).await;
        bed.world.sleep(random.duration(Duration::ZERO..=3 * MILLISECOND)).await;
        let (victim, other) = *random.pick(&[(&a, &joiner), (&joiner, &a)]);
        victim.power_cut();
        // Not both for good: the join may have ended, and a quorum needs one of them.
        if random.one_in(3) {
            other.power_cut();
            other.start();
        }

        let start = bed.world.now();
        while let Err(error) = client.put("k", "value").await {
            assert!(bed.world.now() - start < BLOCKED_MAX, "{error}");
        }
        let waited = bed.world.now() - start;
        assert!(waited < BLOCKED_MAX, "{waited:?}");
        assert_holds(client.get("k").await, "value");
    });
}

#[test]
fn a_wrong_secret_is_refused() {
    scenario(5, async |bed| {
        let founder = &bed.form(1).await[0];
        let joiner = bed.add_node(Some(founder));
        joiner.config().join.as_mut().unwrap().secret = "7".repeat(64).parse().unwrap();
        assert_refused(&joiner, "secret").await;
        assert_eq!(cluster_of(bed, founder).await.members.len(), 1);
    });
}

#[test]
fn an_unreachable_sponsor_never_causes_a_new_cluster() {
    scenario(5, async |bed| {
        let founder = &bed.form(1).await[0];
        let joiner = bed.add_node(Some(founder));
        founder.kill();
        assert_refused(&joiner, "--join").await;
        bed.heal().await;
        assert_eq!(cluster_of(bed, &joiner).await.id, cluster_of(bed, founder).await.id);
    });
}

#[test]
fn two_clusters_do_not_merge() {
    scenario(5, async |bed| {
        let (a, b) = (&bed.form(1).await[0], &bed.form(1).await[0]);
        let before = zip(cluster_of(bed, a), cluster_of(bed, b)).await;
        b.stop().await;
        b.config().join = Some(a.invitation());
        b.serve().await.unwrap();
        for (node, own, other) in [(a, &before.0, &before.1), (b, &before.1, &before.0)] {
            let purpose = Purpose::Control { challenge: [0; 16] };
            let hello = Hello { cluster: Some(own.id), node: None, purpose };
            let (env, address) = (node.machine().core(), other.members[0].peer_address);
            let refusal = Probe::greet(&env, address, &hello).await.err().unwrap();
            assert!(refusal.contains("another cluster"), "{refusal}");
        }
        assert_eq!(zip(cluster_of(bed, a), cluster_of(bed, b)).await, before);

        // A client that was given both addresses keeps to the cluster that it met first.
        let client = bed.client();
        client.put("k", "value").await.unwrap();
        let fails_without = async |node: &Node| {
            node.stop().await;
            let failed = assert_holds_or_fails(client.get("k").await, "value");
            node.serve().await.unwrap();
            failed
        };
        assert_ne!(fails_without(a).await, fails_without(b).await);
    });
}

#[test]
fn a_wiped_node_never_answers_for_its_old_self() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = three_nodes(bed).await;
        c.stop().await;
        client.put("k", "value").await.unwrap();
        a.wipe();
        c.serve().await.unwrap();
        a.config().join = Some(b.invitation());
        assert_refused(&a, "an empty directory is a new node").await;

        a.config().join = None;
        a.serve().await.unwrap();
        b.stop().await;
        assert_eq!(kind(client.get("k").await), Some(ErrorKind::Refused));
        b.serve().await.unwrap();
        assert_holds(client.get("k").await, "value");
    });
}
