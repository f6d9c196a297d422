//! Failures are found soon, pauses convict nobody, and news spreads in O(log n) rounds.

use ringkv_client::Health::{self, Down, Healthy, Rejoining, Suspected};
use ringkv_server::gossip::{Gossip, ROUND};
use ringkv_sim_world::Random;
use ringkv_wire::message::{Admin, Answer, Operation};
use ringkv_wire::peer::ControlRequest;
use ringkv_wire::{Cluster, ClusterId, Member, NodeId, frame};

use crate::*;

/// Each node's health, in the order of `bed.nodes()`, as `observer` sees it.
async fn seen_by(bed: &Testbed<'_>, observer: &Node) -> Vec<Health> {
    let status = bed.probe(observer).await.call(Operation::Admin(Admin::Status.into()), &[]).await;
    let Ok(Answer::Status(status)) = status else { panic!("{status:?}") };
    let health = |node: &Node| status.nodes.iter().find(|it| it.id == node.id()).unwrap().health;
    bed.nodes().iter().map(health).collect()
}

async fn assert_all_healthy_within(bed: &Testbed<'_>, time: Duration) {
    bed.world.sleep(time).await;
    for node in bed.nodes() {
        assert!(seen_by(bed, &node).await.iter().all(|&health| health == Healthy));
    }
}

#[test]
fn a_dead_node_is_down_everywhere_within_ten_seconds_and_comes_back_through_rejoining() {
    scenario(10, async |bed| {
        let nodes = bed.form(5).await;
        assert_all_healthy_within(bed, bed.world.random().duration(SECOND..=3 * SECOND)).await;
        nodes[0].power_cut();
        bed.world.sleep(3 * SECOND).await;
        assert_eq!(seen_by(bed, &nodes[1]).await[0], Suspected);
        bed.world.sleep(4 * SECOND).await;
        for node in &nodes[1..] {
            assert_eq!(seen_by(bed, node).await, [Down, Healthy, Healthy, Healthy, Healthy]);
        }
        // Its clock plays no part.
        nodes[0].machine().set_clock_skew(2 * 365 * 86_400_000_000);
        nodes[0].serve().await.unwrap();
        bed.world.sleep(ROUND + 50 * MILLISECOND).await;
        assert_eq!(seen_by(bed, &nodes[1]).await[0], Rejoining);
        assert_all_healthy_within(bed, 4 * SECOND).await;
        nodes[0].kill();
        nodes[0].machine().set_clock_skew(0);
        nodes[0].serve().await.unwrap();
        assert_all_healthy_within(bed, 5 * SECOND).await;
    });
}

#[test]
fn a_short_pause_convicts_nobody_and_nor_does_the_node_that_paused() {
    scenario(10, async |bed| {
        let ([a, ..], _) = three_nodes(bed).await;
        bed.world.sleep(bed.world.random().duration(SECOND..=3 * SECOND)).await;
        a.machine().freeze();
        bed.world.sleep(SECOND).await;
        a.machine().resume();
        assert_all_healthy_within(bed, Duration::ZERO).await;

        a.machine().freeze();
        bed.world.sleep(30 * SECOND).await;
        a.machine().resume();
        assert_eq!(seen_by(bed, &a).await[1..], [Healthy; 2]);
        assert_all_healthy_within(bed, 5 * SECOND).await;
    });
}

#[test]
fn a_cut_between_two_nodes_convicts_neither_and_a_deaf_node_recovers() {
    scenario(10, async |bed| {
        let ([a, b, c], client) = three_nodes(bed).await;
        bed.world.network().cut(b.machine(), a.machine());
        assert_all_healthy_within(bed, 30 * SECOND).await;
        bed.world.network().cut(c.machine(), a.machine());
        bed.world.sleep(30 * SECOND).await;
        assert_eq!(seen_by(bed, &b).await, [Down, Healthy, Healthy]);
        client.put("k", "v").await.unwrap();
        bed.heal().await;
        assert_all_healthy_within(bed, 10 * SECOND).await;
        assert_converges(bed, &client, ("default", "k"), Some("v")).await;
    });
}

/// The protocol alone, so that hundreds of nodes fit. One message in twenty is lost.
struct Crowd {
    nodes: Vec<Gossip>,
    random: Random,
    now: Duration,
    bytes: usize,
    dead: Option<usize>,
}

impl Crowd {
    fn new(count: u64) -> Self {
        let address = "127.0.0.1:1".parse().unwrap();
        let member = |id| Member::new(NodeId(id), address, address);
        let mut cluster = Cluster::found(ClusterId(1), member(0));
        cluster.members.extend((1..count).map(member));
        let nodes = (0..count).map(|id| Gossip::new(NodeId(id), &cluster, false, Duration::ZERO));
        Self {
            nodes: nodes.collect(),
            random: Random::new(count),
            now: Duration::ZERO,
            bytes: 0,
            dead: None,
        }
    }

    /// All speak before any listens, so news travels at most there and back in a round.
    fn round(&mut self) {
        self.now += ROUND;
        let alive = (0..self.nodes.len()).filter(|&at| Some(at) != self.dead);
        let choose = |at: usize| {
            let peers = self.nodes[at].round(self.now, |_| false, || self.random.bits());
            peers.into_iter().map(move |peer| (at, peer.0 as usize))
        };
        let mut pairs: Vec<_> = alive.flat_map(choose).collect();
        for _there_and_back in 0..2 {
            pairs.retain(|&(_, to)| Some(to) != self.dead && !self.random.one_in(20));
            let say = |&(from, to): &(usize, usize)| {
                self.nodes[from].rumours_for(
                    NodeId(to as u64),
                    self.now,
                    Timestamp(0),
                    Default::default(),
                )
            };
            for (rumours, (from, to)) in
                Vec::from_iter(pairs.iter().map(say)).into_iter().zip(&mut pairs)
            {
                self.nodes[*to].absorb(&rumours, self.now);
                let mut encoded = Vec::new();
                frame::encode(&mut encoded, 0, &ControlRequest::Gossip(rumours), &[]);
                self.bytes += encoded.len();
                std::mem::swap(from, to);
            }
        }
    }

    /// Until all the others hold the first node to be in a `wanted` state.
    fn rounds_until(&mut self, wanted: impl Fn(Health) -> bool) -> u32 {
        let all_agree = |crowd: &Self| {
            crowd.nodes[1..].iter().all(|it| wanted(it.health(NodeId(0), crowd.now)))
        };
        (1..100)
            .find(|_| {
                self.round();
                all_agree(self)
            })
            .unwrap()
    }
}

#[test]
fn news_reaches_every_node_in_logarithmic_time() {
    for count in [60, 600] {
        let mut crowd = Crowd::new(count);
        (0..20).for_each(|_| crowd.round());
        let bytes_per_second = crowd.bytes as f64 / count as f64 / crowd.now.as_secs_f64();
        crowd.dead = Some(0);
        let to_down = crowd.rounds_until(|health| health == Down);
        crowd.dead = None;
        let to_spread = crowd.rounds_until(|health| health < Suspected);
        println!(
            "{count} nodes: news in {to_spread} rounds, DOWN in {to_down}, {bytes_per_second:.0} B/s sent by each"
        );
        assert!(to_spread <= count.ilog2() && ROUND * to_down <= 10 * SECOND);
        let convicted = |node: &Gossip| node.healths(crowd.now).skip(1).any(|it| it.1 == Down);
        assert!(!crowd.nodes.iter().any(convicted));
    }
}
