//! Growing, shrinking and mending a cluster from the command line.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::cli::{exits, fails, json, text};
use crate::harness::{Cluster, Node, Process, eventually};

const KEYS: usize = 200;

fn filled(nodes: usize) -> Cluster {
    let cluster = Cluster::start(nodes);
    let client = cluster.client();
    (0..KEYS).for_each(|key| _ = client.put(key.to_string(), [key as u8; 3000]).unwrap());
    cluster
}

fn assert_is_whole(cluster: &Cluster) {
    let client = cluster.client();
    for key in 0..KEYS {
        for replica in client.locate("default", key.to_string()).unwrap() {
            let options =
                ringkv_client::GetOptions { replica: Some(replica.id), ..Default::default() };
            assert_eq!(
                client.get_with(key.to_string(), options).unwrap().unwrap().value,
                [key as u8; 3000][..]
            );
        }
    }
}

fn join(cluster: &mut Cluster, flags: &[&str]) {
    let mut node = Node::new();
    node.flags = flags.iter().map(|flag| flag.to_string()).collect();
    node.try_join(&cluster.nodes[0]).unwrap();
    cluster.nodes.push(node);
}

#[test]
fn a_node_joins_and_another_is_drained() {
    let mut cluster = filled(3);
    let first = cluster.nodes[0].address;
    fails(&cluster, &format!("node drain {first}"), 2, "keeps 3 replicas");
    let preview = exits(0, Node::new().join_command(&cluster.nodes[0]).arg("--dry-run")).0;
    assert!(String::from_utf8(preview).unwrap().contains("of the keys would be copied"));
    join(&mut cluster, &[]);

    let forecast = json(&cluster, &format!("node drain {first} --dry-run"));
    let sum = |field: &str| {
        forecast["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it[field].as_f64().unwrap())
            .sum::<f64>()
    };
    assert!(
        (0.6..0.9).contains(&sum("gains")) && (sum("gains") - sum("loses")).abs() < 1e-9,
        "{forecast}"
    );
    assert_eq!(json(&cluster, "status")["moves"], json!([]));

    assert_eq!(text(&cluster, &format!("node drain {first}")), format!("drained {first}\n"));
    let mut drained = cluster.nodes.remove(0);
    assert!(drained.wait().success());
    assert!(drained.try_start(&mut drained.command()).unwrap_err().contains("may not return"));
    assert_is_whole(&cluster);
}

#[test]
fn a_join_shows_its_progress_and_can_be_throttled_and_aborted() {
    let cluster = filled(3);
    fails(&cluster, "move abort", 2, "no such move");
    fails(&cluster, "move throttle 1", 2, "at least 1KiB");
    text(&cluster, "move throttle 1KiB");
    let node = Node::new();
    let mut joiner =
        Process(node.join_command(&cluster.nodes[0]).stderr(Stdio::null()).spawn().unwrap());
    let is_moving = |status: &Value| status["moves"][0]["state"] == "moving";
    let status = eventually("the join begins", || Some(json(&cluster, "status")).filter(is_moving));
    assert_eq!(status["nodes"][3]["ownership"], "JOINING");
    assert!(text(&cluster, "status").contains(&format!("under way: the join of {}", node.address)));
    text(&cluster, &format!("move abort {}", node.address));
    assert_eq!(joiner.wait().code(), Some(1));
    assert_is_whole(&cluster);
}

#[test]
fn a_dead_node_is_replaced_and_another_removed() {
    let mut cluster = filled(4);
    let [replaced, removed] = [3, 2].map(|at| cluster.nodes[at].address);
    fails(&cluster, &format!("node remove {removed}"), 2, "is running");
    cluster.nodes.remove(3).kill();
    join(&mut cluster, &[&format!("--replace={replaced}")]);
    cluster.nodes.remove(2).kill();
    text(&cluster, &format!("node remove {removed}"));
    assert_eq!(json(&cluster, "status")["nodes"].as_array().unwrap().len(), 3);
    assert_is_whole(&cluster);
}

#[test]
fn a_datacenter_is_added_by_altering_a_table() {
    let mut cluster = filled(1);
    fails(&cluster, "table alter default --replicas dc1=1,west=2", 2, "--datacenter west");
    (0..2).for_each(|_| join(&mut cluster, &["--datacenter=West"]));
    fails(
        &cluster,
        "get 1 --datacenter west --consistency local-one",
        2,
        "no replicas in datacenter west",
    );
    fails(&cluster, "get 1 --datacenter north --consistency local-one", 2, "dc1, west");
    text(&cluster, "table alter default --replicas dc1=1,west=2 --consistency LOCAL_QUORUM");
    assert_eq!(
        json(&cluster, "table list")["tables"][0]["datacenters"],
        json!({ "dc1": 1, "west": 2 })
    );
    assert_is_whole(&cluster);
    cluster.nodes[0].kill();
    text(&cluster, "put k v --datacenter west");
    assert_eq!(text(&cluster, "get k --datacenter west"), "v");
    fails(&cluster, "put k w --datacenter west --consistency each-quorum", 3, "replicas needed");
}
