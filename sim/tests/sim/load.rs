//! One slow party sets neither the latency nor the memory of the rest. Times are virtual.

use allocation_counter::measure;
use futures_util::future::join_all;
use ringkv_env::{PlantedBug, Socket};
use ringkv_wire::message::{Answer, FailureKind, Operation, Stamping};

use ringkv_wire::message::Request;
use ringkv_wire::{Epoch, frame};

use crate::*;

/// A healthy request takes about two milliseconds, and the slow party a second or for ever.
const LATENCY_MAX: Duration = Duration::from_millis(20);
/// A client must first notice that the node which it chose is silent.
const FAILOVER_MAX: Duration = Duration::from_millis(150);
pub(crate) const GET: Operation = Operation::Get { level: None, at_least: Timestamp(0) };
pub(crate) const PUT: Operation = Operation::Write { level: None, stamping: Stamping::Fresh };
const MIB: usize = 1 << 20;

const SLOWDOWNS: [fn(&Testbed<'_>, &Node, &Client); 4] = [
    |_, node, _| node.machine().drive().stall(),
    |_, node, _| node.machine().freeze(),
    |_, node, _| node.power_cut(),
    |bed, node, client| {
        for other in bed.nodes().iter().map(Node::machine).chain([client.machine()]) {
            bed.world.network().set_delay(node.machine(), other, SECOND..=SECOND);
        }
    },
];

/// The longest that any of many puts and gets takes through this coordinator.
async fn worst_latency(bed: &Testbed<'_>, coordinator: &Node) -> Duration {
    let (mut probe, mut worst) = (bed.probe(coordinator).await, Duration::ZERO);
    for number in 0..100 {
        let row = row(coordinator, &format!("key-{}", number % 20), b"value");
        let (row, key) = (row.view().bytes(), row.view().key().bytes());
        for (operation, body, answer) in [(PUT, row, Answer::Done), (GET, key, Answer::Found)] {
            let start = bed.world.now();
            assert_eq!(probe.call(operation, body).await, Ok(answer));
            worst = worst.max(bed.world.now() - start);
        }
        bed.world.sleep(10 * MILLISECOND).await;
    }
    worst
}

#[test]
fn one_slow_replica_does_not_set_the_latency() {
    for slow_down in SLOWDOWNS {
        scenario(4, async |bed| {
            let ([a, _, c], client) = three_nodes(bed).await;
            worst_latency(bed, &a).await;
            slow_down(bed, &c, &client);
            let worst = worst_latency(bed, &a).await;
            assert!(worst < LATENCY_MAX, "{worst:?}");
        });
    }
}

#[test]
fn a_write_that_waits_for_every_replica_is_caught() {
    scenario(2, async |bed| {
        let ([a, _, c], _) = three_nodes(bed).await;
        bed.world.plant(PlantedBug::WaitForEveryReplica);
        bed.world.network().set_delay(c.machine(), a.machine(), 2 * LATENCY_MAX..=2 * LATENCY_MAX);
        assert!(worst_latency(bed, &a).await >= LATENCY_MAX);
    });
}

#[test]
fn a_stalled_disk_does_not_hold_up_what_its_node_coordinates() {
    scenario(8, async |bed| {
        let ([a, ..], _) = three_nodes(bed).await;
        worst_latency(bed, &a).await;
        a.machine().drive().stall();
        let worst = worst_latency(bed, &a).await;
        assert!(worst < LATENCY_MAX, "{worst:?}");
    });
}

#[test]
fn a_client_does_not_wait_for_the_slow_node_that_it_chose() {
    for slow_down in SLOWDOWNS {
        scenario(6, async |bed| {
            let (nodes, client) = three_nodes(bed).await;
            for number in 0..100 {
                if number == 30 {
                    slow_down(bed, bed.world.random().pick(&nodes), &client);
                }
                let (key, start) = (format!("key-{}", number % 20), bed.world.now());
                client.put(&key, "value").await.unwrap();
                assert_holds(client.get(&key).await, "value");
                let took = bed.world.now() - start;
                assert!(took < FAILOVER_MAX, "{took:?}");
            }
        });
    }
}

#[test]
fn a_client_does_not_wait_for_a_coordinator_that_is_cut_off_from_its_peers() {
    let hedged = scenario(10, async |bed| {
        let (nodes, client) = three_nodes(bed).await;
        for _ in 0..10 {
            client.put("k", "value").await.unwrap();
        }
        let machines = nodes.map(|node| node.machine().clone());
        bed.world.network().partition(&machines[..1], &machines[1..]);
        let start = bed.world.now();
        assert_holds(client.get("k").await, "value");
        client.put("k", "next").await.unwrap();
        let took = bed.world.now() - start;
        assert!(took < 2 * FAILOVER_MAX, "{took:?}");
        took > LATENCY_MAX
    });
    assert_reached(hedged);
}

/// One way, so that an answer takes longer than a coordinator waits before it tries a hedge.
const SLOW_LINK: Duration = Duration::from_millis(150);
const GROWTH_OF_CALLS_MAX: f64 = 1.25;

fn delay_answers(bed: &Testbed<'_>, from: &Node, to: &Node, delay: Duration) {
    bed.world.network().set_delay(from.machine(), to.machine(), delay..=delay);
}

/// Offers a get of `key` every two milliseconds, however slow the answers, and gives their latencies.
async fn steady_gets(bed: &Testbed<'_>, coordinator: &Node, key: &str) -> Vec<Duration> {
    let row = &row(coordinator, key, &[]);
    let gets = (0..400).map(async |number| {
        bed.world.sleep(2 * MILLISECOND * number).await;
        let (mut probe, start) = (bed.probe(coordinator).await, bed.world.now());
        assert_eq!(probe.call(GET, row.view().key().bytes()).await, Ok(Answer::Found));
        bed.world.now() - start
    });
    join_all(gets).await
}

/// How many times as much a coordinator asks of the other replicas once they are all slow.
async fn growth_of_calls(bed: &Testbed<'_>) -> f64 {
    let (([a, b, c], client), network) = (three_nodes(bed).await, bed.world.network());
    client.put_with("k", "value", write_at(Level::All)).await.unwrap();
    let sent_bytes = async || {
        steady_gets(bed, &a, "k").await;
        for to in [&b, &c] {
            network.heal(a.machine(), to.machine());
            network.set_delay(a.machine(), to.machine(), MILLISECOND..=MILLISECOND);
        }
        steady_gets(bed, &a, "k").await;
        [&b, &c].map(|to| network.carried_bytes(a.machine(), to.machine())).iter().sum::<u64>()
    };
    let usual = sent_bytes().await;
    [&b, &c].iter().for_each(|from| delay_answers(bed, from, &a, SLOW_LINK));
    sent_bytes().await as f64 / usual as f64
}

#[test]
fn gets_are_not_doubled_when_every_replica_is_slow() {
    scenario(4, async |bed| {
        let growth = growth_of_calls(bed).await;
        assert!(growth < GROWTH_OF_CALLS_MAX, "{growth}");
    });
}

#[test]
fn hedging_with_no_budget_is_caught() {
    scenario(2, async |bed| {
        bed.world.plant(PlantedBug::HedgeWithoutBudget);
        let growth = growth_of_calls(bed).await;
        assert!(growth >= GROWTH_OF_CALLS_MAX, "{growth}");
    });
}

/// Three nodes that hold "k". The first has found both of the others slow, and spent its trials.
async fn nodes_after_an_overload(bed: &Testbed<'_>) -> [Node; 3] {
    let ([a, b, c], client) = three_nodes(bed).await;
    client.put_with("k", "value", write_at(Level::All)).await.unwrap();
    [&b, &c].iter().for_each(|from| delay_answers(bed, from, &a, SLOW_LINK));
    steady_gets(bed, &a, "k").await;
    bed.world.sleep(SECOND).await;
    [&b, &c].iter().for_each(|from| delay_answers(bed, from, &a, 2 * SLOW_LINK));
    [a, b, c]
}

/// The gets go one at a time, so that no backlog shows which replica is slow.
#[test]
fn the_one_replica_that_stays_slow_after_all_were_stops_setting_the_latency() {
    let (near, far) = ((MILLISECOND, LATENCY_MAX), (80 * MILLISECOND, 200 * MILLISECOND));
    for (spare, (delay, worst_max)) in [(1, near), (2, near), (1, far), (2, far)] {
        scenario(4, async |bed| {
            let nodes = nodes_after_an_overload(bed).await;
            delay_answers(bed, &nodes[spare], &nodes[0], delay);
            let (mut probe, row) = (bed.probe(&nodes[0]).await, row(&nodes[0], "k", &[]));
            for number in 0..400 {
                let start = bed.world.now();
                assert_eq!(probe.call(GET, row.view().key().bytes()).await, Ok(Answer::Found));
                let took = bed.world.now() - start;
                assert!(number < 300 || took < worst_max, "get {number} took {took:?}");
            }
        });
    }
}

#[test]
fn a_replica_that_let_a_get_time_out_is_not_chosen_for_the_next() {
    let timed_out = [1, 2].into_iter().flat_map(|spare| {
        scenario(4, async move |bed| {
            let nodes = nodes_after_an_overload(bed).await;
            delay_answers(bed, &nodes[spare], &nodes[0], MILLISECOND);
            let (mut probe, row) = (bed.probe(&nodes[0]).await, row(&nodes[0], "k", &[]));
            let head = Request { epoch: Epoch(0), timeout_ms: 90, operation: GET };
            let frame = frame::pack(&[], &head, row.view().key().bytes());
            let mut is_found = async || {
                probe.socket.send(|out| out.extend_from_slice(&frame));
                probe.receive().await == Ok(Answer::Found)
            };
            let timed_out = !is_found().await;
            // Once its slow answer is in, no backlog speaks against it.
            bed.world.sleep(230 * MILLISECOND).await;
            assert!(is_found().await);
            timed_out
        })
    });
    assert_reached(Vec::from_iter(timed_out));
}

/// Whether the heap of the whole world, drives included, grows by far less than what `load` offers
/// to one node. The cluster must serve at ALL afterwards.
fn is_bounded(load: impl AsyncFn(&Testbed<'_>, [Node; 3]) -> usize + Sync) -> Vec<bool> {
    const GROWTH_BYTES_MAX: u64 = 24 * MIB as u64;
    let few_hints = |config: &mut Config| config.hint_quota_bytes = 2 * MIB as u64;
    for_seeds(2, |seed| {
        let world = World::new(seed);
        let bed = Testbed::new(&world);
        let (nodes, client) = world.block_on(three_nodes_with(&bed, few_hints));
        let mut offered_bytes = 0;
        let growth = measure(|| offered_bytes = world.block_on(load(&bed, nodes))).bytes_max;
        println!("{offered_bytes} bytes were offered, and the heap grew by {growth}");
        assert!(offered_bytes as u64 > 4 * GROWTH_BYTES_MAX);
        world.block_on(async {
            bed.heal().await;
            client.put_with("k", "after", write_at(Level::All)).await.unwrap();
            assert_holds(client.get_with("k", read_at(Level::All)).await, "after");
        });
        growth < GROWTH_BYTES_MAX
    })
}

fn assert_bounded(load: impl AsyncFn(&Testbed<'_>, [Node; 3]) -> usize + Sync) {
    assert!(!is_bounded(load).contains(&false));
}

async fn write_past_a_frozen_replica(bed: &Testbed<'_>, [a, _, c]: [Node; 3]) -> usize {
    let (mut probe, value) = (bed.probe(&a).await, vec![7; MIB / 16]);
    let puts = 1600;
    for number in 0..puts {
        if number == 1 {
            c.machine().freeze();
        }
        let answer = probe.call(PUT, row(&a, "k", &value).view().bytes()).await;
        assert_eq!(answer, Ok(Answer::Done));
    }
    puts * value.len()
}

#[test]
fn queues_stay_bounded_behind_a_frozen_replica() {
    assert_bounded(write_past_a_frozen_replica);
}

#[test]
fn a_queue_with_no_bound_is_caught() {
    let verdicts = is_bounded(async |bed, nodes| {
        bed.world.plant(PlantedBug::UnboundedPeerQueue);
        write_past_a_frozen_replica(bed, nodes).await
    });
    assert!(!verdicts.contains(&true));
}

#[test]
fn overload_is_refused_quickly_and_service_recovers() {
    assert_bounded(async |bed, nodes| {
        nodes.iter().for_each(|node| node.machine().drive().stall());
        let (a, value, puts) = (&nodes[0], vec![7; MIB / 16], 1600);
        let (mut probe, start) = (bed.probe(a).await, bed.world.now());
        for number in 0..puts {
            probe.send(PUT, row(a, &format!("key-{number}"), &value).view().bytes());
            probe.socket.drained(0).await;
        }
        let first = probe.receive().await;
        assert!(matches!(first, Ok(Answer::Failed(it)) if it.kind == FailureKind::Overloaded));
        assert!(bed.world.now() - start < 5 * SECOND);
        puts * value.len()
    });
}

#[test]
fn a_client_that_never_reads_costs_bounded_memory_and_stops_nobody() {
    assert_bounded(async |bed, [a, ..]| {
        let (value, gets) = ("x".repeat(MIB / 32), 2000);
        let (client, row) = (bed.client(), row(&a, "large", &[]));
        client.put("large", &value).await.unwrap();
        let mut probes = join_all([&a; 4].map(|node| bed.probe(node))).await;
        for _ in 0..gets {
            probes.iter_mut().for_each(|probe| probe.send(GET, row.view().key().bytes()));
            bed.world.sleep(MILLISECOND).await;
        }
        assert!(worst_latency(bed, &a).await < LATENCY_MAX);
        assert_holds(client.get("large").await, &value);
        probes.len() * gets * value.len()
    });
}

#[test]
fn frames_that_find_no_room_as_they_arrive_are_refused_and_their_connections_go_on() {
    scenario(2, async |bed| {
        let ([a, ..], _) = three_nodes(bed).await;
        let head = Request { epoch: Epoch(0), timeout_ms: 2000, operation: PUT };
        let frame = frame::pack(&[], &head, row(&a, "k", &vec![7; 60 << 10]).view().bytes());
        let ((most, last), room) =
            (frame.split_at(frame.len() - 1), a.config().queue_bytes_max / 2);
        let mut probes = join_all((0..2 * room / frame.len()).map(|_| bed.probe(&a))).await;
        probes.iter().for_each(|probe| probe.socket.send(|out| out.extend_from_slice(most)));
        bed.world.sleep(SECOND).await;

        let mut held_bytes = 0;
        for probe in &mut probes {
            probe.socket.send(|out| out.extend_from_slice(last));
            match probe.receive().await.unwrap() {
                Answer::Failed(failure) => assert_eq!(failure.kind, FailureKind::Overloaded),
                _ => held_bytes += frame.len(),
            }
            let absent = probe.call(GET, row(&a, "other", &[]).view().key().bytes()).await;
            assert_eq!(absent, Ok(Answer::Absent));
        }
        assert!((1..=room).contains(&held_bytes), "{held_bytes} of {room}");
    });
}
