//! The cluster's promises, held against the real server and client in virtual time.

mod consistency;
mod copies;
mod crdts;
mod datacenters;
mod deletes;
mod diagnostics;
mod durability;
mod epochs;
mod fuzz;
mod fuzz_http;
mod fuzz_peers;
mod gossip;
mod healing;
mod indexes;
mod joins;
mod load;
mod moves;
mod racks;
mod random_faults;
mod removals;
mod scans;
mod security;

use std::time::Duration;

use ringkv_client::core::Request;
use ringkv_client::{Error, ErrorKind, GetOptions, Level, WriteOptions};
use ringkv_server::Config;
use ringkv_sim::{Client, Node, Testbed, for_seeds, is_replay};
use ringkv_sim_world::World;
use ringkv_wire::{Cluster, Order, Row, RowFields, TableId, Timestamp, Token};

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);
/// The id of the default table.
const TABLE: TableId = TableId(1);

fn scenario<T: Send>(seeds: u64, test: impl AsyncFn(&Testbed<'_>) -> T + Sync) -> Vec<T> {
    for_seeds(seeds, |seed| {
        let world = World::new(seed);
        world.block_on(test(&Testbed::new(&world)))
    })
}

/// Fails a test whose seeds never got to the situation that it is about.
#[track_caller]
fn assert_reached(seeds: impl IntoIterator<Item = bool>) {
    assert!(is_replay() || seeds.into_iter().any(|reached| reached), "no seed got there");
}

async fn three_nodes(bed: &Testbed<'_>) -> ([Node; 3], Client) {
    three_nodes_with(bed, |_| ()).await
}

fn without_hints(config: &mut Config) {
    config.hint_window = Duration::ZERO;
}

/// Cuts `node` off from every other node. Clients still reach it.
fn isolate(bed: &Testbed<'_>, node: &Node) {
    let others = bed.nodes().into_iter().filter(|other| other.id() != node.id());
    let others = Vec::from_iter(others.map(|other| other.machine().clone()));
    bed.world.network().partition(&[node.machine().clone()], &others);
}

/// The key's replicas in the default table, and the other nodes.
async fn owners_and_others(
    bed: &Testbed<'_>,
    client: &Client,
    key: &str,
) -> (Vec<Node>, Vec<Node>) {
    let replicas = client.replicas("default", key.as_bytes()).await.unwrap();
    bed.nodes().into_iter().partition(|node| replicas.contains(&node.id()))
}

/// Waits until each replica holds `value`, with no read that would repair it.
async fn assert_converges(
    bed: &Testbed<'_>,
    client: &Client,
    (table, key): (&str, &str),
    value: Option<&str>,
) {
    let look = async || match client.agreed(table, key.as_bytes(), &[]).await? {
        held if held.as_ref().map(|it| &it.value[..]) == value.map(str::as_bytes) => Ok(()),
        held => Err(format!("{key} is {held:?}")),
    };
    bed.eventually(30 * SECOND, look).await.unwrap();
}

async fn three_nodes_with(bed: &Testbed<'_>, adjust: impl Fn(&mut Config)) -> ([Node; 3], Client) {
    let nodes = bed.form_with(3, adjust).await;
    (std::array::from_fn(|index| nodes[index].clone()), bed.client())
}

/// Waits until no move and no release is left.
async fn settle(bed: &Testbed<'_>, client: &Client) -> Cluster {
    bed.eventually(120 * SECOND, async || client.settled().await).await.unwrap()
}

/// Distinct keys, each with a kilobyte of its own.
async fn fill(client: &Client, count: usize, options: WriteOptions<'_>) -> Vec<String> {
    let keys = Vec::from_iter((0..count).map(|number| format!("key{number}")));
    for key in &keys {
        client.put_with(key, &value_of(key), options).await.unwrap();
    }
    keys
}

fn value_of(key: &str) -> String {
    let noise =
        (0..64_u8).map(|part| format!("{:016x}", Token::of(&[key.as_bytes(), &[part]].concat()).0));
    String::from_iter(noise)
}

/// Each replica's own copy is read, so nothing is repaired.
async fn assert_all_replicas_hold(client: &Client, keys: &[String]) {
    for key in keys {
        let held = client.agreed("default", key.as_bytes(), &[]).await.unwrap();
        assert!(held.is_some_and(|held| held.value == value_of(key)), "{key}");
    }
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, impl ToString>, words: &str) {
    let error = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(error.contains(words), "{error}");
}

fn alter(replicas: &str) -> Order {
    Order::Alter { table: TABLE, replicas: Some(replicas.parse().unwrap()), consistency: None }
}

fn kind<T>(result: Result<T, Error>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn write_at(level: Level) -> WriteOptions<'static> {
    WriteOptions { level: Some(level), ..Default::default() }
}

fn read_at(level: Level) -> GetOptions<'static> {
    GetOptions { level: Some(level), ..Default::default() }
}

/// A row of the default table, stamped with the node's time.
fn row(node: &Node, key: &str, value: &[u8]) -> Row {
    let (key, timestamp) = (key.as_bytes(), Timestamp(node.machine().wall_micros()));
    RowFields { table: TABLE, key, timestamp, value, ..Default::default() }.encode().unwrap()
}

#[track_caller]
fn assert_holds(read: Result<Option<String>, Error>, value: &str) {
    assert_eq!(read, Ok(Some(value.to_owned())));
}

/// Tells whether it was the error.
#[track_caller]
fn assert_holds_or_fails(read: Result<Option<String>, Error>, value: &str) -> bool {
    match read {
        Ok(found) => assert_eq!(found.as_deref(), Some(value)),
        Err(ref error) => {
            assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
            return true;
        }
    }
    false
}
