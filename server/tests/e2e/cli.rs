//! The commands that talk to a cluster: their output and exit statuses.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{Cluster, Node, Signal, eventually, fresh_address, ringkv, temp_dir};

/// The words of `line` are the arguments.
pub(crate) fn command(cluster: &Cluster, line: &str) -> Command {
    let mut command = ringkv();
    command.env("RINGKV_ADDR", cluster.addresses()).args(line.split(' '));
    command
}

/// Checks the exit status, and gives standard output and standard error.
#[track_caller]
pub(crate) fn exits(status: i32, command: &mut Command) -> (Vec<u8>, String) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}: {stderr}");
    (output.stdout, stderr)
}

#[track_caller]
pub(crate) fn text(cluster: &Cluster, line: &str) -> String {
    String::from_utf8(exits(0, &mut command(cluster, line)).0).unwrap()
}

#[track_caller]
pub(crate) fn json(cluster: &Cluster, line: &str) -> Value {
    serde_json::from_str(&text(cluster, &format!("{line} --json"))).unwrap()
}

#[track_caller]
pub(crate) fn fails(cluster: &Cluster, line: &str, status: i32, reason: &str) {
    let (stdout, stderr) = exits(status, &mut command(cluster, line));
    assert!(stdout.is_empty() && stderr.contains(reason), "{line}: {stderr}");
}

#[test]
fn a_value_is_put_read_and_deleted() {
    let cluster = Cluster::start(3);
    fails(&cluster, "get k", 1, "not found");
    assert_eq!(text(&cluster, "put k -5 --consistency ALL"), "");
    let receipt = json(&cluster, "put k row --sort s --consistency 2");
    assert_eq!((&receipt["outcome"], &receipt["sloppy"]), (&json!("done"), &json!(false)));
    assert_eq!(text(&cluster, "get k"), "-5");
    let row = json!({ "key": "k", "sort": "s", "value": "row", "timestamp": receipt["timestamp"] });
    assert_eq!(json(&cluster, "get k --sort s"), row);

    for address in json(&cluster, "locate k")["replicas"].as_array().unwrap() {
        assert_eq!(text(&cluster, &format!("get k --replica {}", address.as_str().unwrap())), "-5");
    }
    assert_eq!(text(&cluster, "locate k").lines().count(), 3);
    text(&cluster, "delete k");
    fails(&cluster, "get k --json", 1, "not found");
    assert_eq!(text(&cluster, "get k --sort s"), "row");
}

#[test]
fn keys_and_values_are_raw_bytes_from_arguments_files_and_standard_input() {
    let cluster = Cluster::start(1);
    let raw = OsStr::from_bytes(b"\xff\n");
    exits(0, command(&cluster, "put").args([raw, raw]));
    assert_eq!(exits(0, command(&cluster, "get").arg(raw)).0, raw.as_bytes());
    let row = exits(0, command(&cluster, "get --json").arg(raw)).0;
    let row: Value = serde_json::from_slice(&row).unwrap();
    assert!(row["key_base64"] == "/wo=" && row["value_base64"] == "/wo=" && row["value"].is_null());

    let dir = temp_dir();
    let (path, value) = (dir.path().join("value"), Vec::from_iter((0..=255).cycle().take(4 << 20)));
    std::fs::write(&path, &value).unwrap();
    exits(0, command(&cluster, "put file --file").arg(&path));
    exits(0, command(&cluster, "put piped").stdin(File::open(&path).unwrap()));
    for key in ["file", "piped"] {
        assert!(exits(0, command(&cluster, "get").arg(key)).0 == value);
    }
    exits(0, command(&cluster, "put empty").arg(""));
    assert_eq!(text(&cluster, "get empty"), "");

    let mut get = command(&cluster, "get file");
    let mut child = get.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn bad_input_exits_with_2_and_names_the_fix() {
    let cluster = Cluster::start(1);
    for (line, fix) in [
        ("put k --file /dev/zero", "split it into chunks"),
        ("put k --file /no/such/file", "/no/such/file"),
        ("put k v --table missing", "ringkv table create"),
        ("put k v --timestamp 99999999999999999", "microseconds"),
        ("put  v", "at least one byte"),
        ("get k --consistency most", "one, quorum, all"),
        ("get k --replica nobody", "ringkv status"),
        ("get k --addr nowhere", "HOST:PORT"),
        ("get k --timeout 0s", "500ms"),
        ("table create a/b", "ASCII letters"),
        ("table create t --replicas 0", "1 to 15"),
    ] {
        fails(&cluster, line, 2, fix);
    }
    fails(&cluster, "get k", 1, "not found");
}

#[test]
fn a_timestamp_that_loses_exits_with_5() {
    let cluster = Cluster::start(1);
    assert_eq!(json(&cluster, "put k new --timestamp 20")["timestamp"], 20);
    fails(&cluster, "delete k --timestamp 10", 5, "superseded");
    let receipt = exits(5, &mut command(&cluster, "put k old --timestamp 10 --json")).0;
    assert_eq!(serde_json::from_slice::<Value>(&receipt).unwrap()["outcome"], "superseded");
    assert_eq!(text(&cluster, "get k"), "new");
}

#[test]
fn a_table_is_dropped_only_with_consent() {
    let cluster = Cluster::start(3);
    text(&cluster, "table create t --conflicts lww --replicas 2 --consistency all");
    fails(&cluster, "table create t", 2, "exists");
    let table = json!({ "name": "t", "conflicts": "lww", "replicas": 2, "datacenters": { "dc1": 2 }, "consistency": "all", "grace_seconds": 864_000 });
    assert_eq!(json(&cluster, "table list")["tables"][1], table);
    assert_eq!(text(&cluster, "locate k --table t").lines().count(), 2);
    text(&cluster, "put k v --table t");

    fails(&cluster, "table drop t", 2, "--yes");
    assert_eq!(text(&cluster, "get k --table t"), "v");
    text(&cluster, "table drop t --yes");
    fails(&cluster, "get k --table t", 2, "unknown table");
    assert_eq!(text(&cluster, "table list").lines().count(), 2);
}

#[test]
fn commands_work_round_one_lost_node_and_are_refused_with_two() {
    let mut cluster = Cluster::start(3);
    let lost = cluster.nodes[0].address.to_string();
    for signal in [Signal::STOP, Signal::KILL] {
        cluster.nodes[0].signal(signal);
        text(&cluster, "put k v");
        assert_eq!(text(&cluster, "get k"), "v");
        let (stdout, stderr) = exits(0, &mut command(&cluster, "flush"));
        assert_eq!(String::from_utf8(stdout).unwrap().lines().count(), 2);
        assert!(stderr.contains(&lost), "{stderr}");
    }
    assert_eq!(json(&cluster, "compact")["nodes"][1]["outcome"], "done");

    let status = eventually("the node shows as down", || {
        Some(json(&cluster, "status")).filter(|status| status["nodes"][0]["health"] == "DOWN")
    });
    let live = &status["nodes"][1];
    assert_eq!(live["address"], cluster.nodes[1].address.to_string());
    assert!(live["health"] == "HEALTHY" && live["ownership"] == "MEMBER" && live["id"].is_string());
    let status = text(&cluster, "status");
    assert!(status.contains("2 of 3 nodes healthy") && status.contains("warning: "), "{status}");

    cluster.nodes[1].kill();
    fails(&cluster, "put k lost", 3, "refused");
    fails(&cluster, "get k", 3, "refused");
    let nowhere = fresh_address().to_string();
    fails(&cluster, &format!("status --addr {nowhere}"), 3, &nowhere);
}

#[test]
fn repair_reports_its_work_and_lets_compaction_purge_deletes() {
    let mut cluster = Cluster::start(3);
    fails(&cluster, "table create brief --grace 0s", 2, "at least 1s");
    text(&cluster, "table create brief --grace 1s");
    assert_eq!(json(&cluster, "table list")["tables"][1]["grace_seconds"], 1);
    let written = json(&cluster, "put k v --table brief --consistency all")["timestamp"].clone();
    let get = |at_least: &Value| {
        format!("get k --table brief --consistency one --min-timestamp {at_least}")
    };
    assert_eq!(text(&cluster, &get(&written)), "v");
    fails(&cluster, &get(&json!(written.as_u64().unwrap() + 3_000_000)), 3, "no replica has");
    let total = |line, field: &str| -> u64 {
        json(&cluster, line)["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|node| node[field].as_u64().unwrap())
            .sum()
    };
    assert_eq!((total("repair", "rows_compared"), total("repair", "rows_sent")), (3, 0));

    text(&cluster, "delete k --table brief --consistency all");
    eventually("the delete is purged", || {
        text(&cluster, "repair");
        text(&cluster, "compact");
        (total("status", "purged_rows") == 3).then_some(())
    });
    fails(&cluster, &format!("put k v --table brief --timestamp {written}"), 2, "grace");
    fails(&cluster, &get(&written), 1, "not found");

    cluster.nodes[0].stop();
    let (_, warnings) = exits(0, &mut command(&cluster, "repair"));
    assert!(
        warnings.contains("was not repaired") && warnings.contains("slices have"),
        "{warnings}"
    );
}

#[test]
fn a_sloppy_write_says_when_a_stand_in_took_it() {
    let mut cluster = Cluster::start(5);
    let put = "put k v --consistency sloppy-quorum";
    let owners = text(&cluster, "locate k");
    let away: Vec<_> = owners.lines().take(2).collect();
    let is_away = |node: &&mut Node| away.contains(&&*node.address.to_string());
    cluster.nodes.iter_mut().filter(is_away).for_each(Node::stop);
    fails(&cluster, "put k v", 3, "replicas needed");
    assert_eq!(json(&cluster, put)["sloppy"], true);
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.nodes.iter_mut().for_each(Node::start);
    for owner in owners.lines() {
        let mut get = command(&cluster, &format!("get k --replica {owner}"));
        eventually("each owner has it", || (get.output().unwrap().stdout == b"v").then_some(()));
    }
}
