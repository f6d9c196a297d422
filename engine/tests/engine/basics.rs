//! What each call promises on a healthy disk.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_lite::future::poll_once;
use ringkv_engine::{Error, Options, SyncMode};
use ringkv_env::Core;
use ringkv_wire::limits::{KEY_BYTES_MAX, SORT_BYTES_MAX, VALUE_BYTES_MAX};
use ringkv_wire::{Row, RowFields, TableId, Timestamp, Token, Tokens};

use crate::rig::{LARGE, Rig, SMALL, noise, row, seeds};

#[test]
fn a_row_is_not_readable_until_it_is_synced() {
    Rig::new(1).run(async |node| {
        node.put(2, SMALL).await.unwrap();
        node.drive.stall();
        let mut put = Box::pin(node.put(1, SMALL));
        node.idle(1).await;
        assert!(poll_once(&mut put).await.is_none());
        assert_eq!(node.read(1).await.unwrap(), None);
        node.drive.heal();
        put.await.unwrap();
        assert!(node.read(1).await.unwrap().is_some());
    });
}

#[test]
fn writes_of_one_turn_share_a_sync_and_outlive_their_commits() {
    let rig = Rig::new(1);
    rig.run(async |node| {
        assert!(node.engine().is_empty());
        (0..30).for_each(|key| drop(node.put(key, SMALL)));
        assert!(!node.engine().is_empty());
        node.close().await;
        assert_eq!(node.stats().log_syncs, 1);
        assert!(matches!(node.put(99, SMALL).await, Err(Error::Closed)));
    });
    rig.cut_power();
    rig.run(async |node| {
        for key in 0..30 {
            assert!(node.read(key).await.unwrap().is_some());
        }
    });
}

#[test]
fn a_record_survives_whole_or_not_at_all() {
    let survivors = |seed| {
        let rig = Rig::new(seed);
        rig.try_run(async |node| {
            node.put(100, SMALL).await.unwrap();
            node.idle(1).await;
            let rows = Vec::from_iter((0..3).map(|key| row(key, 5, Some(&[1; LARGE]))));
            node.drive.cut_power_at_call(1);
            node.engine().write(&Vec::from_iter(rows.iter().map(Row::view))).unwrap().await
        });
        rig.run(async |node| {
            let found = |key| {
                node.engine().get_cached(row(key, 0, None).view().key(), |it| it.cloned()).unwrap()
            };
            (0..3).filter_map(found).count()
        })
    };
    let counts = std::collections::BTreeSet::from_iter((0..100).map(survivors));
    assert_eq!(Vec::from_iter(counts), [0, 3]);
}

#[test]
fn a_full_queue_declines_at_once_and_recovers() {
    let rig = Rig::new(1);
    rig.run(async |node| {
        node.drive.stall();
        let puts = Vec::from_iter((0..400).map(|key| node.put(key, LARGE)));
        node.drive.heal();
        let results = futures_util::future::join_all(puts).await;
        let accepted = results.iter().take_while(|result| result.is_ok()).count();
        assert_eq!(accepted, Options::tiny().write_queue_bytes / (LARGE + 47));
        assert!(
            results[accepted..].iter().all(|result| result.as_ref().is_err_and(Error::is_overload))
        );
        node.put(1, LARGE).await.unwrap();
    });
    rig.verify();
}

#[test]
fn the_largest_rows_and_record_fit_the_smallest_budget() {
    let mut rig = Rig::new(1);
    rig.options = Options::with_memory(16 << 20);
    let value = noise(rig.world.random(), VALUE_BYTES_MAX);
    let rows = Vec::from_iter((0..200).map(|number| {
        let (key, sort) = (&[1; KEY_BYTES_MAX], &[number; SORT_BYTES_MAX]);
        let value = if number < 3 { &value[..] } else { b"" };
        RowFields { key, sort, value, ..RowFields::default() }.encode().unwrap()
    }));
    let written = rows.clone();
    rig.run(async move |node| {
        let record = Vec::from_iter(written.iter().chain(&written[..1]).map(Row::view));
        node.engine().write(&record).unwrap().await.unwrap();
        node.compact().await;
    });
    rig.run(async move |node| {
        for row in rows {
            assert!(node.engine().get(row.view().key()).await.unwrap() == Some(row));
        }
    });
}

#[test]
fn an_older_version_in_a_newer_file_loses() {
    let rig = Rig::new(1);
    for (timestamp, value) in [(20, None), (10, Some(&[1; LARGE][..])), (15, Some(&[2; SMALL][..]))]
    {
        rig.run(async move |node| {
            node.send(1, row(1, timestamp, value)).await.unwrap();
            node.verify().await;
            node.flush().await;
            node.verify().await;
        });
    }
    rig.run(async |node| {
        node.compact().await;
        assert_eq!(node.read(1).await.unwrap(), Some(row(1, 20, None)));
    });
}

#[test]
fn rows_stay_cached_after_their_flush_only_while_gets_are_coming() {
    let mut rig = Rig::new(1);
    rig.options.cache_bytes = 1 << 20;
    rig.run(async |node| {
        for (keys, is_read) in [(0..10, false), (10..20, true)] {
            node.fill(keys.clone(), SMALL, 5).await;
            node.compact().await;
            let reads = node.stats().disk_reads;
            for key in keys {
                assert!(node.read(key).await.unwrap().is_some());
            }
            assert_eq!(node.stats().disk_reads == reads, is_read);
        }
    });
}

#[test]
fn cached_rows_move_only_while_memory_is_short_and_stay_cached() {
    let mut rig = Rig::new(1);
    rig.options.cache_bytes = 1 << 20;
    let is_short = rig.options.is_memory_short.clone();
    rig.run(async move |node| {
        node.fill(0..100, LARGE, 5).await;
        node.compact().await;
        node.verify().await;
        let address = async || node.read(1).await.unwrap().unwrap().view().bytes().as_ptr();
        let before = address().await;
        node.idle(60).await;
        assert_eq!(address().await, before);

        is_short.store(true, Ordering::Relaxed);
        node.fill(100..101, LARGE, 1).await;
        node.flush().await;
        node.idle(60).await;
        let reads = node.stats().disk_reads;
        assert_ne!(address().await, before);
        node.verify().await;
        assert_eq!(node.stats().disk_reads, reads);
    });
}

#[test]
fn one_client_with_a_fast_clock_does_not_send_other_keys_to_the_disk() {
    let mut rig = Rig::new(1);
    rig.options.cache_bytes = 1 << 20;
    rig.run(async |node| {
        node.fill(0..20, SMALL, 4).await;
        node.send(7, row(7, 5_000_000, None)).await.unwrap();
        let is_below =
            |key| node.engine().is_below(row(key, 0, None).view().key(), Timestamp(node.tick()));
        assert!(is_below(3) && is_below(33) && !is_below(7));
        node.read(3).await.unwrap();
        node.flush().await;
        node.read(33).await.unwrap();
        assert!(is_below(3) && is_below(33) && !is_below(7));
    });
}

#[test]
fn a_retired_table_gives_its_space_back() {
    let rig = Rig::new(1);
    rig.run(async |node| {
        node.populate().await;
        node.engine().retire(|table| table == TableId(1), |_| false);
        node.compact().await;
        node.model.borrow_mut().retain(|key, _| key % 2 == 0);
        for key in 0..65 {
            assert_eq!(node.read(key).await.unwrap().is_some(), key % 2 == 0);
        }
        node.engine().retire(|_| true, |_| false);
        node.compact().await;
        assert!(node.engine().is_empty());
        node.close().await;
    });
    assert_eq!(rig.drive().files().len(), 4, "only manifests and layouts are left");
}

#[test]
fn the_periodic_mode_syncs_within_its_period() {
    let mut rig = Rig::new(1);
    rig.options = Options { sync: SyncMode::Periodic, ..Options::with_memory(64 << 20) };
    rig.run(async |node| {
        node.fill(0..100, SMALL, 1).await;
        node.env.sleep(Duration::from_millis(12)).await;
        assert!((1..10).contains(&node.stats().log_syncs));
    });
    rig.cut_power();
    rig.verify();
}

#[test]
fn a_fresh_shard_is_small_and_an_idle_one_is_still() {
    let mut rig = Rig::new(1);
    rig.options = Options::with_memory(2 << 30);
    rig.run(async |node| {
        node.fill(0..10, 10_000, 1).await;
        node.idle(10).await;
        assert!(node.drive.used_bytes() < 3 << 20);
        let calls = node.drive.counts().calls;
        node.idle(3600).await;
        assert_eq!(node.drive.counts().calls, calls);
    });
}

#[test]
fn a_new_split_rewrites_nothing_and_later_frees_the_shared_files() {
    let mut rig = Rig::new(1);
    rig.options = Options::with_memory(16 << 20);
    let live = 2000 * 10_000;
    rig.run(async |node| {
        node.fill(0..2000, 10_000, 20).await;
        node.flush().await;
    });
    for shards in [4, 3, 1] {
        rig.shards = shards;
        let before = rig.drive().counts().bytes_written;
        rig.run(async move |node| {
            assert!(node.drive.counts().bytes_written - before < live / 10);
            node.idle(60).await;
            node.verify().await;
            assert!(node.drive.used_bytes() < live * 3 / 2, "{}", node.drive.used_bytes());
        });
    }
}

#[test]
fn released_rows_are_gone_for_good_and_the_others_stay() {
    let released = Tokens { first: Token(1 << 62), last: Token(3 << 62) };
    let is_released = move |key: u32| released.contains(row(key, 0, None).view().key().token());
    for seed in seeds(20) {
        let rig = Rig::new(seed);
        rig.run(async move |node| {
            node.populate().await;
            node.verify().await;
            for engine in &node.engines {
                engine.retire(|_| false, move |key| released.contains(key.token()));
                engine.release(&[released], None).await.unwrap();
                engine.retire(|_| false, |_| false);
            }
            node.model
                .borrow_mut()
                .iter_mut()
                .filter(|it| is_released(*it.0))
                .for_each(|it| *it.1 = Default::default());
            node.verify().await;
        });
        rig.cut_power();
        rig.verify();
    }
}
