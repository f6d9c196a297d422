//! The async and blocking Rust APIs.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use ringkv_client::limits::VALUE_BYTES_MAX;
use ringkv_client::{
    Client, ErrorKind, GetOptions, Level, TableSpec, Timestamp, WriteOptions, blocking,
};
use tokio::task::JoinSet;

use crate::harness::{Cluster, PATIENCE, Signal, eventually, fresh_address};

async fn connect(cluster: &Cluster) -> Client {
    Client::connect(&cluster.addresses()).await.unwrap().with_timeout(PATIENCE)
}

#[test]
fn rows_are_told_apart_by_table_and_sort_key() {
    let cluster = Cluster::with_shards(&[2, 1, 3]);
    let (client, other) = (cluster.client(), cluster.client());
    client.create_table(&TableSpec::new("t")).unwrap();
    let places = [("default", ""), ("default", "s"), ("t", ""), ("t", "s")];
    let read = |table, sort: &str| {
        other.get_with("k", GetOptions { table, sort: sort.as_bytes(), ..Default::default() })
    };
    for (table, sort) in places {
        assert_eq!(read(table, sort), Ok(None));
        let options = WriteOptions { table, sort: sort.as_bytes(), ..Default::default() };
        let timestamp = client.put_with("k", format!("{table}/{sort}"), options).unwrap().timestamp;
        assert_eq!(read(table, sort).unwrap().unwrap().timestamp, timestamp);
    }
    client.delete("k").unwrap();
    assert_eq!(other.get("k"), Ok(None));
    for (table, sort) in &places[1..] {
        assert_eq!(read(table, sort).unwrap().unwrap().value, format!("{table}/{sort}"));
    }
}

#[test]
fn a_client_follows_a_table_name_that_another_dropped_and_made_again() {
    let cluster = Cluster::start(3);
    let (client, admin) = (cluster.client(), cluster.client());
    let put = || client.put_with("k", "v", WriteOptions { table: "t", ..Default::default() });
    let get = || client.get_with("k", GetOptions { table: "t", ..Default::default() });
    admin.create_table(&TableSpec::new("t")).unwrap();
    put().unwrap();
    admin.drop_table("t").unwrap();
    admin.create_table(&TableSpec::new("t")).unwrap();
    assert_eq!(get(), Ok(None));
    admin.drop_table("t").unwrap();
    assert_eq!(put().unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(admin.tables().unwrap().len(), 1);
}

#[test]
fn a_write_wins_over_a_timestamp_from_the_future_and_an_old_one_is_superseded() {
    let cluster = Cluster::start(3);
    let client = cluster.client();
    let soon = SystemTime::UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(4);
    let at = |micros| WriteOptions { timestamp: Some(Timestamp(micros)), ..Default::default() };
    let ahead = client.put_with("k", "ahead", at(soon.as_micros() as u64)).unwrap();
    assert!(client.put("k", "later").unwrap().timestamp > ahead.timestamp);
    assert_eq!(client.put_with("k", "old", at(1)).unwrap_err().kind(), ErrorKind::Superseded);
    assert_eq!(client.put_with("k", "far", at(u64::MAX)).unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(client.get("k").unwrap().unwrap().value, "later");
}

#[test]
fn threads_that_share_a_client_lose_nothing_when_a_node_is_frozen_or_killed() {
    const THREADS: usize = 8;
    let cluster = Cluster::start(3);
    let client = cluster.client();
    let (rounds, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let workers = (0..THREADS).map(|thread| {
            let (client, rounds, stop) = (&client, &rounds, &stop);
            scope.spawn(move || {
                for number in (0_u64..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    let (key, value) = (format!("{thread}/{}", number % 50), number.to_string());
                    client.put(&key, &value).unwrap();
                    assert_eq!(client.get(&key).unwrap().unwrap().value, value);
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
            })
        });
        let workers: Vec<_> = workers.collect();
        for signal in [Signal::CONT, Signal::STOP, Signal::CONT, Signal::KILL] {
            cluster.nodes[0].signal(signal);
            let goal = rounds.load(Ordering::Relaxed) + 50 * THREADS;
            eventually("the work goes on", || {
                let failed = workers.iter().any(|worker| worker.is_finished());
                (failed || rounds.load(Ordering::Relaxed) >= goal).then_some(())
            });
        }
        stop.store(true, Ordering::Relaxed);
    });
}

#[test]
fn an_idle_client_notices_that_its_node_went_and_that_it_came_back() {
    let mut cluster = Cluster::start(1);
    let client = cluster.client();
    client.put("k", "kept").unwrap();
    cluster.nodes[0].kill();
    // The kernel closes a dead node's sockets a moment later, when it has torn down its io_uring.
    eventually("the port is closed", || blocking::Client::connect(&cluster.addresses()).err());
    assert_eq!(client.put("k", "lost").unwrap_err().kind(), ErrorKind::Refused);
    cluster.nodes[0].start();
    assert_eq!(client.get("k").unwrap().unwrap().value, "kept");
}

#[test]
fn without_a_quorum_only_level_one_is_served() {
    let mut cluster = Cluster::start(3);
    let client = cluster.client();
    let all = WriteOptions { level: Some(Level::All), ..Default::default() };
    client.put_with("k", "kept", all).unwrap();
    cluster.nodes.truncate(1);
    assert_eq!(client.get("k").unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(client.put("k", "lost").unwrap_err().kind(), ErrorKind::Refused);
    let one = GetOptions { level: Some(Level::One), ..Default::default() };
    assert_eq!(client.get_with("k", one).unwrap().unwrap().value, "kept");
}

#[tokio::test(flavor = "multi_thread")]
async fn more_tasks_than_the_queue_holds_wait_their_turn() {
    let cluster = Cluster::start(1);
    let client = connect(&cluster).await;
    for key in 0..10_u8 {
        client.put([key], [key; 100]).await.unwrap();
    }
    let mut tasks = JoinSet::new();
    for key in (0..10_u8).cycle().take(30_000) {
        let client = client.clone();
        tasks.spawn(async move {
            assert_eq!(client.get([key]).await.unwrap().unwrap().value, [key; 100][..]);
        });
    }
    tasks.join_all().await;
}

#[tokio::test]
async fn values_at_the_limit_travel_both_ways_at_once() {
    let cluster = Cluster::start(3);
    let client = connect(&cluster).await;
    let mut tasks = JoinSet::new();
    for key in 0..4_u8 {
        let client = client.clone();
        tasks.spawn(async move {
            let value: Vec<u8> = (0..VALUE_BYTES_MAX).map(|at| (at % 251) as u8 ^ key).collect();
            client.put([key], &value).await.unwrap();
            assert!(client.get([key]).await.unwrap().unwrap().value == value);
        });
    }
    tasks.join_all().await;
}

#[tokio::test]
async fn async_reads_survive_a_frozen_and_then_killed_node() {
    let cluster = Cluster::start(3);
    let client = connect(&cluster).await;
    for signal in [Signal::CONT, Signal::STOP, Signal::KILL] {
        cluster.nodes[1].signal(signal);
        let mut tasks = JoinSet::new();
        for key in 0..200_u8 {
            let (client, value) = (client.clone(), format!("{key} {signal:?}"));
            tasks.spawn(async move {
                client.put([key], &value).await.unwrap();
                assert_eq!(client.get([key]).await.unwrap().unwrap().value, value);
            });
        }
        tasks.join_all().await;
    }
    let outcomes = client.flush().await.unwrap();
    let skipped = outcomes.iter().filter(|outcome| outcome.result.is_err());
    assert_eq!(skipped.map(|o| o.node.address).collect::<Vec<_>>(), [cluster.nodes[1].address]);
}

#[tokio::test]
async fn a_dropped_or_timed_out_call_leaves_the_client_in_step() {
    let cluster = Cluster::start(1);
    let client = connect(&cluster).await;
    client.put("a", "1").await.unwrap();
    client.put("b", "2").await.unwrap();
    cluster.nodes[0].signal(Signal::STOP);
    let brief = Duration::from_millis(50);
    // The signal takes effect a moment after it is sent.
    while tokio::time::timeout(brief, client.get("a")).await.is_ok() {}
    let error = client.with_timeout(brief).get("a").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    cluster.nodes[0].signal(Signal::CONT);
    assert_eq!(client.get("b").await.unwrap().unwrap().value, "2");
}

#[test]
fn a_client_that_outlives_its_runtime_refuses_and_does_not_hang() {
    let cluster = Cluster::start(1);
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let client = runtime().block_on(connect(&cluster));
    let error = runtime().block_on(client.put("k", "v")).unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("runtime"));
}

#[tokio::test]
async fn the_blocking_client_works_inside_a_runtime() {
    let cluster = Cluster::start(1);
    cluster.client().put("k", "v").unwrap();
    assert_eq!(connect(&cluster).await.get("k").await.unwrap().unwrap().value, "v");
}

#[tokio::test]
async fn connecting_to_nothing_names_the_address() {
    let address = fresh_address().to_string();
    let asynchronous = Client::connect(&address).await.unwrap_err();
    for error in [asynchronous, blocking::Client::connect(&address).unwrap_err()] {
        assert!(error.is_unreachable() && error.to_string().contains(&address), "{error}");
    }
    assert_eq!(Client::connect("no-port").await.unwrap_err().kind(), ErrorKind::Invalid);
}
