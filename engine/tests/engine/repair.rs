//! What repair needs of the engine: scans, the purge of deletes, and the healing of damage.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use futures_util::future::join;
use ringkv_wire::{Digest, Row, Timestamp, Token};

use crate::rig::{LARGE, Node, Rig, SMALL, row, seeds};

async fn scan(node: &Node, after: Option<&Row>) -> Vec<(Vec<u8>, Digest)> {
    let (after, mut seen) = (after.map(|row| row.view().key()), Vec::new());
    let first = after.map_or(Token(0), |key| key.token());
    let scan = node.engine().scan(first, after, async |row| {
        seen.push((row.key.bytes().to_vec(), row.digest));
        ControlFlow::Continue(())
    });
    scan.await.unwrap();
    seen
}

fn in_order(node: &Node) -> Vec<Row> {
    let mut rows = Vec::from_iter(node.model.borrow().values().filter_map(|it| it.floor.clone()));
    rows.sort_by(|a, b| a.view().key().cmp(&b.view().key()));
    rows
}

fn listed(rows: &[Row]) -> Vec<(Vec<u8>, Digest)> {
    rows.iter().map(|row| (row.view().key().bytes().to_vec(), row.view().digest())).collect()
}

async fn holds(node: &Node, key: u32) -> bool {
    node.engine().get(row(key, 0, None).view().key()).await.unwrap().is_some()
}

#[test]
fn a_scan_gives_the_winner_of_every_row_in_order_from_any_key() {
    for seed in seeds(5) {
        Rig::new(seed).run(async |node| {
            node.fill(100..700, 8, 50).await;
            node.populate().await;
            let rows = in_order(&node);
            assert_eq!(scan(&node, None).await, listed(&rows));
            for at in (0..rows.len()).step_by(37) {
                assert_eq!(scan(&node, Some(&rows[at])).await, listed(&rows[at + 1..]));
            }
        });
    }
}

#[test]
fn a_scan_misses_no_row_while_writes_flushes_and_compactions_go_on() {
    for seed in seeds(10) {
        Rig::new(seed).run(async |node| {
            node.fill(0..900, 8, 50).await;
            let before = listed(&in_order(&node));
            let churn = async {
                node.fill(900..1200, SMALL, 50).await;
                node.compact().await;
            };
            let seen = BTreeMap::from_iter(join(scan(&node, None), churn).await.0);
            assert!(before.iter().all(|(key, digest)| seen.get(key) == Some(digest)));
        });
    }
}

#[test]
fn a_purged_delete_leaves_nothing_that_files_or_the_log_could_bring_back() {
    for seed in seeds(10) {
        let rig = Rig::new(seed);
        rig.run(async |node| {
            node.populate().await;
            node.send(70, row(70, 20, None)).await.unwrap();
            node.flush().await;
            node.send(70, row(70, 10, Some(b"older"))).await.unwrap();
            let floor = Timestamp(node.tick());
            node.delete(7).await.unwrap();
            node.engine().purge_below(move |_| floor);
            node.compact().await;
            assert_eq!(node.stats().purged_rows, 3);
        });
        rig.cut_power();
        rig.run(async |node| {
            for key in [2, 50, 70] {
                assert!(!holds(&node, key).await, "{key}");
                node.model.borrow_mut().remove(&key);
            }
            node.verify().await;
        });
    }
}

#[test]
fn damage_is_gone_for_good_once_the_lost_rows_are_written_again() {
    let mut healed = 0;
    for seed in seeds(40) {
        let rig = Rig::new(seed);
        rig.run(async |node| {
            node.populate().await;
            node.fill(70..80, LARGE, 4).await;
            node.close().await;
        });
        let (random, files) =
            (rig.world.random(), ["sst", "val", "log"].map(|it| rig.files(it)).concat());
        let path = random.pick(&files);
        let used = rig.drive().export(path).iter().rposition(|&byte| byte != 0).unwrap_or(0);
        match random.one_in(4) {
            true => rig.drive().remove_file(path),
            false => rig.drive().flip_bit(path, random.within(0..=used) as u64, 1),
        }
        healed += rig.run(async |node| {
            node.engine().scrub().await.unwrap();
            let losses = node.engine().isolate_damage().await.unwrap();
            let is_lost =
                |row: &Row| losses.tokens.iter().any(|it| it.contains(row.view().key().token()));
            for row in in_order(&node).into_iter().filter(is_lost) {
                node.engine().write(&[row.view()]).unwrap().await.unwrap();
            }
            node.engine().mark_healed(&losses, &[], &[]).await.unwrap();
            assert!(!node.engine().is_damaged(), "{:?}", node.warnings());
            usize::from(!losses.tokens.is_empty())
        });
        rig.cut_power();
        rig.run(async |node| node.engine().scrub().await.unwrap());
        rig.verify();
    }
    assert!(healed > 10, "{healed}");
}
