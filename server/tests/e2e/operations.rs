//! Watching a cluster, checking its machine, and restarting it node by node.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ringkv_client::{ErrorKind, Health};
use serde_json::Value;

use crate::cli::{command, exits, json, text};
use crate::harness::{Cluster, eventually, temp_dir};

#[test]
fn top_and_slow_show_a_hot_key_as_text() {
    let (cluster, key) = (Cluster::with_shards(&[2, 1]), "hot\x1b[2J");
    let client = cluster.client();
    (0..200).for_each(|_| _ = client.put(key, "v").unwrap());
    let top = json(&cluster, "top --interval 10ms");
    assert_eq!(
        (top["shards"].as_array().unwrap().len(), &top["hot_keys"][0]["key"]),
        (3, &key.into())
    );
    let slowest = &json(&cluster, "slow")["requests"][0];
    let stages = ["queue_ms", "peers_ms", "log_sync_ms", "disk_read_ms"]
        .map(|name| slowest[name].as_f64().unwrap());
    assert!(
        (stages.iter().sum::<f64>() - slowest["total_ms"].as_f64().unwrap()).abs() < 0.01
            && slowest["key"] == key
    );
    for line in ["top --interval 10ms", "slow"] {
        let shown = text(&cluster, line);
        assert!(shown.contains("hot\\u{1b}") && !shown.contains('\x1b'), "{shown}");
    }
}

#[test]
fn metrics_count_requests_and_have_all_that_the_alerts_and_the_dashboard_use() {
    let cluster = Cluster::with_shards(&[2]);
    for line in ["put private-key v", "get private-key", "get private-key", "scan private-key"] {
        text(&cluster, line);
    }
    let url = format!("http://{}/metrics", cluster.nodes[0].port_above(2));
    let page =
        String::from_utf8(exits(0, Command::new("curl").args(["-qfs", "--noproxy", "*", &url])).0)
            .unwrap();
    for (operation, count) in [("write", 1), ("get", 2), ("scan", 1), ("lookup", 0)] {
        assert!(
            page.contains(&format!(
                "ringkv_request_seconds_count{{operation=\"{operation}\"}} {count}\n"
            )),
            "{page}"
        );
    }
    assert!(!page.contains("private"));
    let names = |text: &'static str| {
        text.split(|c: char| !c.is_ascii_lowercase() && c != '_')
            .filter(|word| word.starts_with("ringkv_"))
    };
    let used = BTreeSet::from_iter(
        [
            include_str!("../../../tuning/alerts.yml"),
            include_str!("../../../tuning/dashboard.json"),
        ]
        .into_iter()
        .flat_map(names),
    );
    let unknown = Vec::from_iter(used.iter().filter(|name| {
        !page.contains(&format!("{name} ")) && !page.contains(&format!("{name}{{"))
    }));
    assert!(used.len() > 15 && unknown.is_empty(), "{unknown:?}");
}

#[test]
fn doctor_passes_a_real_disk_and_says_how_to_mend_a_bad_one() {
    let (cluster, dir) = (Cluster::with_flags(&[1], &["--log-format=json"]), temp_dir());
    let check = |status, dir: &str, name: &str| {
        let report: Value = serde_json::from_slice(
            &exits(status, &mut command(&cluster, &format!("doctor --json --dir {dir}"))).0,
        )
        .unwrap();
        report["checks"].as_array().unwrap().iter().find(|it| it["check"] == name).unwrap().clone()
    };
    assert!(
        check(0, &format!("{}/new", dir.path().display()), "sync latency")["found"]
            .as_str()
            .unwrap()
            .contains("median")
    );
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    let refused = check(3, "/dev/shm", "O_DIRECT");
    assert!(refused["verdict"] == "fail" && refused["fix"].as_str().unwrap().contains("ext4"));

    let mut node = cluster.nodes.into_iter().next().unwrap();
    node.stop();
    let log = std::fs::read_to_string(node.dir.with_extension("log")).unwrap();
    assert!(
        log.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .any(|it| it["message"] == "stopping")
    );
}

#[test]
fn a_rolling_restart_under_load_fails_no_read_and_loses_no_write() {
    let mut cluster = Cluster::start(3);
    let (client, is_done, rounds) = (cluster.client(), AtomicBool::new(false), AtomicU64::new(0));
    let work = |worker: u8| {
        let mut written = Vec::new();
        while !is_done.load(Relaxed) {
            let key = format!("{worker}/{}", rounds.fetch_add(1, Relaxed));
            match client.put(&key, &key) {
                Ok(_) => written.push(key),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Unknown, "{error}"),
            }
            written
                .iter()
                .rev()
                .take(2)
                .for_each(|key| assert_eq!(client.get(key).unwrap().unwrap().value, key));
        }
        written
    };
    let written = std::thread::scope(|scope| {
        let workers = [0, 1, 2].map(|worker| scope.spawn(move || work(worker)));
        let some_work = || {
            let goal = rounds.load(Relaxed) + 100;
            eventually("the load goes on", || {
                (rounds.load(Relaxed) > goal || workers.iter().any(|it| it.is_finished()))
                    .then_some(())
            });
        };
        for node in &mut cluster.nodes {
            let is_safe = || {
                client
                    .status()
                    .ok()?
                    .nodes
                    .iter()
                    .all(|it| it.can_stop && it.health == Health::Healthy)
                    .then_some(())
            };
            eventually("a node can stop", is_safe);
            some_work();
            node.stop();
            some_work();
            node.start();
        }
        is_done.store(true, Relaxed);
        workers.map(|worker| worker.join().unwrap()).concat()
    });
    let held = client.get_many(&written, Default::default()).unwrap();
    assert!(
        written.len() > 500
            && written.iter().zip(held).all(|(key, held)| held.unwrap().value == key)
    );
}
