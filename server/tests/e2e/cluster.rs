//! Replication and durability across processes.

use ringkv_client::blocking::Client;
use ringkv_client::limits::VALUE_BYTES_MAX;
use ringkv_client::{ErrorKind, GetOptions, Health, Level, NodeId, WriteOptions};

use crate::harness::{Cluster, Node, Signal, eventually};

/// Sizes from empty to the limit, with contents that differ from row to row.
fn rows() -> impl Iterator<Item = (String, Vec<u8>)> {
    let sizes = (0..200).map(|index| index * index).chain([1 << 20, VALUE_BYTES_MAX]);
    sizes.map(|size| {
        (format!("row/{size}"), (0..size).map(|at| (at * at / 7 + size) as u8).collect())
    })
}

fn id_of(client: &Client, node: &Node) -> Option<NodeId> {
    Some(client.cluster().unwrap().member_named(&node.address.to_string()).unwrap().id)
}

fn store_rows(client: &Client) {
    for (key, value) in rows() {
        client.put(&key, value).unwrap();
    }
    client.put("gone", "soon").unwrap();
    client.delete("gone").unwrap();
}

fn assert_rows(client: &Client) {
    for (key, value) in rows() {
        assert!(client.get(&key).unwrap().unwrap().value == value, "{key}");
    }
    assert!(client.get("gone").unwrap().is_none());
}

#[test]
fn rows_survive_the_loss_of_one_node_and_then_of_all() {
    let mut cluster = Cluster::with_shards(&[1, 2, 3]);
    store_rows(&cluster.client());
    cluster.nodes[0].kill();
    assert_rows(&cluster.client());

    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.nodes.iter_mut().for_each(Node::start);
    assert_rows(&cluster.client());
}

#[test]
fn rows_survive_flush_compaction_and_restarts_with_other_shard_counts() {
    let mut cluster = Cluster::with_shards(&[2]);
    let client = cluster.client();
    store_rows(&client);
    client.flush().unwrap();
    client.compact().unwrap();
    client.put("unflushed", "kept").unwrap();

    for shards in [3, 1] {
        cluster.nodes[0].stop();
        cluster.nodes[0].shards = shards;
        cluster.nodes[0].start();
        assert_rows(&client);
        assert_eq!(client.get("unflushed").unwrap().unwrap().value, "kept");
    }
}

#[test]
fn a_node_that_missed_writes_gets_them_unread_with_hints_and_without() {
    for window in ["--hint-window=3h", "--hint-window=0s"] {
        let mut cluster = Cluster::with_flags(&[2, 1, 3], &[window]);
        let client = cluster.client();
        client.put("gone", "soon").unwrap();
        cluster.nodes[2].stop();
        store_rows(&client);
        cluster.nodes[2].start();
        let options =
            GetOptions { replica: id_of(&client, &cluster.nodes[2]), ..Default::default() };
        let copy =
            |key: &str| client.get_with(key, options).ok().map(|row| row.map(|row| row.value));
        for (key, value) in rows() {
            assert!(eventually("the row arrives", || copy(&key)?) == value, "{key}");
        }
        eventually("the delete arrives", || (copy("gone") == Some(None)).then_some(()));
    }
}

#[test]
fn a_write_without_a_quorum_is_refused_and_never_appears() {
    let mut cluster = Cluster::start(3);
    let client = cluster.client();
    // A killed node's connections linger for a moment, and a write sent there is unknown.
    cluster.nodes[1].stop();
    let all = WriteOptions { level: Some(Level::All), ..Default::default() };
    assert_eq!(client.put_with("k", "all", all).unwrap_err().kind(), ErrorKind::Refused);
    cluster.nodes[2].stop();
    assert_eq!(cluster.client().put("k", "quorum").unwrap_err().kind(), ErrorKind::Refused);

    let one = GetOptions { level: Some(Level::One), ..Default::default() };
    assert!(client.get_with("k", one).unwrap().is_none());
    client
        .put_with("k", "one", WriteOptions { level: Some(Level::One), ..Default::default() })
        .unwrap();
    assert_eq!(client.get_with("k", one).unwrap().unwrap().value, "one");
}

#[test]
fn a_frozen_node_fails_no_request_and_shows_as_down() {
    let cluster = Cluster::start(3);
    let client = cluster.client();
    store_rows(&client);
    cluster.nodes[1].signal(Signal::STOP);
    assert_rows(&client);
    client.put("meanwhile", "yes").unwrap();

    let health =
        || client.status().unwrap().nodes.iter().map(|node| node.health).collect::<Vec<_>>();
    eventually("it is down", || {
        (health() == [Health::Healthy, Health::Down, Health::Healthy]).then_some(())
    });
    assert!(client.status().unwrap().warnings.concat().contains("holds back the purge"));
    cluster.nodes[1].signal(Signal::CONT);
    eventually("it is back", || (health() == [Health::Healthy; 3]).then_some(()));
    assert_eq!(client.get("meanwhile").unwrap().unwrap().value, "yes");
}

#[test]
fn five_nodes_keep_three_copies_of_each_row() {
    let cluster = Cluster::with_shards(&[1, 2, 1, 1, 1]);
    let client = cluster.client();
    for key in (0..20).map(|index| format!("key{index}")) {
        client
            .put_with(&key, "v", WriteOptions { level: Some(Level::All), ..Default::default() })
            .unwrap();
        let holds = |node: &&Node| {
            let replica = id_of(&client, node);
            client
                .get_with(&key, GetOptions { replica, ..Default::default() })
                .is_ok_and(|row| row.is_some())
        };
        assert_eq!(cluster.nodes.iter().filter(holds).count(), 3);
    }
}
