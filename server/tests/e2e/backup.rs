//! `backup` and `restore`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ringkv_client::{GetOptions, Level, WriteOptions};

use crate::cli::{fails, json, text};
use crate::harness::{Cluster, temp_dir};

const TABLES: [(&str, &str); 4] =
    [("ledger", "lww"), ("carts", "siblings"), ("hits", "counter"), ("tags", "set")];

/// Every row, with its timestamp, terms and expiry. Contexts name the table's id, which may differ.
fn contents(cluster: &Cluster) -> BTreeMap<&'static str, BTreeSet<String>> {
    let row = |line: &str| {
        let mut row: serde_json::Value = serde_json::from_str(line).unwrap();
        row.as_object_mut().unwrap().remove("context");
        row.to_string()
    };
    let rows = |table| text(cluster, &format!("export --table {table}")).lines().map(row).collect();
    TABLES.into_iter().map(|(table, _)| (table, rows(table))).collect()
}

#[test]
fn a_backup_under_load_restores_whole_into_one_node_and_into_five() {
    let (source, root) = (Cluster::with_shards(&[1, 2, 1]), temp_dir());
    let (client, dir) = (source.client(), root.path().join("backup").display().to_string());
    for (table, conflicts) in TABLES {
        text(&source, &format!("table create {table} --conflicts {conflicts} --grace 3d"));
    }
    let at = |table| WriteOptions { table, ..Default::default() };
    for key in (0..60).map(|number| format!("k{number}")) {
        let (index, ttl) = (&[("isin", &b"X"[..])], Some(Duration::from_hours(9)));
        client
            .put_with(
                &key,
                key.repeat(4000),
                WriteOptions { index, ttl, sort: b"s", ..at("ledger") },
            )
            .unwrap();
        client
            .put_with(&key, "lax", WriteOptions { level: Some(Level::One), ..at("ledger") })
            .unwrap();
        for item in ["a", "b"] {
            client.put_with(&key, item, at("carts")).unwrap();
            client.increment(&key, 21, at("hits")).unwrap();
            client.add_members(&key, &[item], at("tags")).unwrap();
        }
    }
    client.delete_with("k0", WriteOptions { sort: b"s", ..at("ledger") }).unwrap();
    client.repair().unwrap();
    let (before, is_done) = (contents(&source), AtomicBool::new(false));

    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in (0..).take_while(|_| !is_done.load(Relaxed)) {
                client.put_with(format!("later{number}"), "v", at(TABLES[number % 2].0)).unwrap();
            }
        });
        let saved = ["1/2", "2/2"].map(|share| {
            crate::cli::command(&source, &format!("backup {dir} --parts 4 --share {share}"))
                .output()
        });
        is_done.store(true, Relaxed);
        saved.into_iter().map(Result::unwrap).for_each(|it| assert!(it.status.success(), "{it:?}"));
    });
    drop(source);

    for (nodes, shares) in [(1, &["1/1"][..]), (5, &["2/2", "1/2"])] {
        let target = Cluster::start(nodes);
        shares
            .iter()
            .for_each(|share| drop(text(&target, &format!("restore {dir} --share {share}"))));
        let mut after = contents(&target);
        after.values_mut().for_each(|rows| rows.retain(|row| !row.contains("later")));
        assert!(after == before && before.values().all(|rows| rows.len() >= 60));
        assert_eq!(text(&target, "lookup isin X --table ledger --json").lines().count(), 59);
        assert_eq!(json(&target, "table list")["tables"][1]["grace_seconds"], 3 * 86_400);

        // Restored states go on from where they were, and a second restore takes nothing back.
        text(&target, "incr k1 --table hits");
        fails(&target, &format!("restore {dir}"), 2, "--merge");
        text(&target, &format!("restore {dir} --merge"));
        let count =
            target.client().get_with("k1", GetOptions { table: "hits", ..Default::default() });
        assert_eq!(count.unwrap().unwrap().count(), Some(43));
    }
}

#[test]
fn a_damaged_or_incomplete_backup_is_refused_before_anything_is_written() {
    let (source, target, root) = (Cluster::start(1), Cluster::start(1), temp_dir());
    let (dir, client) = (root.path().display(), source.client());
    text(&source, "table create more");
    (0..40).for_each(|number| _ = client.put(format!("k{number}"), "v").unwrap());
    assert_eq!(json(&source, &format!("backup {dir} --parts 2"))["rows"], 40);
    fails(&source, &format!("backup {dir}"), 2, "finished");
    fails(&target, &format!("backup {dir}"), 2, "another cluster");

    let [first, last, manifest] = ["table1-part0000.rows", "table1-part0001.rows", "backup.json"]
        .map(|name| root.path().join(name));
    let refused_with = |path: &Path, bytes: Option<&[u8]>, cause: &str| {
        let sound = fs::read(path).unwrap();
        bytes.map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes)).unwrap();
        fails(&target, &format!("restore {dir}"), 2, cause);
        fails(&target, &format!("backup {dir} --verify --addr nowhere"), 2, cause);
        fs::write(path, sound).unwrap();
    };
    let sound = fs::read(&last).unwrap();
    for at in [0, 8, 9, 12, sound.len() / 2, sound.len() - 1] {
        let mut flipped = sound.clone();
        flipped[at] ^= 1;
        refused_with(&last, Some(&flipped), "damaged");
    }
    refused_with(&last, Some(&sound[..sound.len() - 12]), "cut short");
    refused_with(&last, Some(&fs::read(&first).unwrap()), "checksum");
    refused_with(&last, None, "incomplete");
    refused_with(&manifest, None, "not a backup");
    let edited = fs::read_to_string(&manifest).unwrap().replace("\"parts\":2", "\"parts\":1");
    refused_with(&manifest, Some(edited.as_bytes()), "damaged");
    assert_eq!(
        (text(&target, "export"), target.client().tables().unwrap().len()),
        (String::new(), 1)
    );

    fs::remove_file(&last).unwrap();
    let kept = fs::read(&first).unwrap();
    assert_eq!(json(&source, &format!("backup {dir}"))["rows"], 40);
    assert_eq!(fs::read(&first).unwrap(), kept);
    assert_eq!(json(&target, &format!("restore {dir} --checkpoint {dir}/progress"))["rows"], 40);
    text(&target, "delete k7");
    let again = json(&target, &format!("restore {dir} --merge"));
    assert_eq!((&again["rows"], &again["superseded"]), (&39.into(), &1.into()));
    fails(&target, "get k7", 1, "not found");
}

#[test]
fn a_backup_with_a_node_down_says_so_for_good() {
    let (mut source, root) = (Cluster::start(3), temp_dir());
    text(&source, "put k v");
    source.nodes[2].kill();
    for flag in ["--parts=2", "--verify"] {
        let said = json(&source, &format!("backup {} {flag}", root.path().display()));
        assert_eq!((&said["rows"], &said["all_replicas"]), (&1.into(), &false.into()));
    }
}
