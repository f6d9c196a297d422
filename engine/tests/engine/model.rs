//! Random histories against a plain map.

use std::time::Duration;

use futures_util::future::join_all;
use ringkv_engine::{Compaction, Engine, Options, SyncMode};
use ringkv_env::{Core, PlantedBug};
use ringkv_sim_world::{Failure, Random};

use crate::rig::{Node, Rig, noise, row, seeds};

const CLIENTS: usize = 4;

fn random_options(random: &Random) -> Options {
    Options {
        compaction: *random.pick(&[Compaction::Tiered, Compaction::Leveled]),
        cache_bytes: *random.pick(&[0, 4 << 10, 1 << 20]),
        memtable_bytes: *random.pick(&[4 << 10, 16 << 10, 64 << 10]),
        table_bytes: *random.pick(&[1 << 10, 16 << 10]),
        batch_bytes: *random.pick(&[4 << 10, 16 << 10]),
        scrub_interval: Duration::from_millis(*random.pick(&[20, 1 << 30])),
        ..Options::tiny()
    }
}

/// Timestamps come out of order and collide, and now and then a write is sent twice.
async fn client(node: &Node, keys: usize, steps: usize, tolerates_errors: bool) {
    let random = &node.random;
    for _ in 0..steps {
        let key = random.within(0..=keys - 1) as u32;
        let result = match random.within(0..=199) {
            0 => node.each(Engine::flush).await,
            1 if random.one_in(3) => node.each(Engine::compact).await,
            2 => {
                node.env.sleep(random.duration(Duration::ZERO..=Duration::from_millis(50))).await;
                Ok(())
            }
            3..80 => node.read(key).await.map(drop),
            _ => {
                let held =
                    node.model.borrow().get(&key).and_then(|expected| expected.floor.clone());
                let timestamp = match &held {
                    Some(held) if random.one_in(6) => held.view().timestamp().0,
                    _ => node.tick() - random.within(0..=1) as u64 * random.within(0..=300) as u64,
                };
                let bytes = *random.pick(&[0, 20, 20, 300, 600, 3000, 3000, 9000]);
                let value = if random.one_in(4) { vec![7; bytes] } else { noise(random, bytes) };
                let fresh = row(key, timestamp, (!random.one_in(8)).then_some(&value));
                node.send(key, held.filter(|_| random.one_in(10)).unwrap_or(fresh)).await
            }
        };
        assert!(result.is_ok() || tolerates_errors, "{result:?}");
    }
}

async fn clients(node: &Node, keys: usize, tolerates_errors: bool) {
    join_all((0..CLIENTS).map(|_| client(node, keys, 80, tolerates_errors))).await;
}

/// Several lives of one node, each with new settings. `disturb` readies the drive for a life.
fn live(seed: u64, tolerates_errors: bool, disturb: impl Fn(&Rig)) -> u64 {
    println!("seed {seed}");
    let mut rig = Rig::new(seed);
    let random = rig.world.random().clone();
    let keys = *random.pick(&[5, 60, 400]);
    for _ in 0..5 {
        rig.options = random_options(&random);
        if random.one_in(3) {
            rig.shards = random.within(1..=3) as u16;
        }
        disturb(&rig);
        let closes = random.one_in(3);
        let ended = rig.try_run(async move |node| {
            clients(&node, keys, tolerates_errors).await;
            if closes {
                assert!(node.each(Engine::close).await.is_ok() || tolerates_errors);
            }
        });
        assert!(!matches!(ended, Some(Err(_))) || tolerates_errors, "{ended:?}");
        rig.drive().heal();
        if random.one_in(2) {
            rig.cut_power();
        }
        if random.one_in(2) {
            rig.verify();
        }
    }
    rig.run(async |node| node.compact().await);
    rig.verify();
    rig.world.trace_hash()
}

#[test]
fn the_engine_agrees_with_a_map_across_restarts_and_splits() {
    for seed in seeds(40) {
        live(seed, false, |_| {});
    }
}

#[test]
fn the_engine_agrees_with_a_map_across_power_cuts() {
    for seed in seeds(60) {
        live(seed, false, |rig| {
            rig.drive().cut_power_at_call(rig.world.random().within(1..=1500) as u64)
        });
    }
}

#[test]
fn the_engine_agrees_with_a_map_when_disk_calls_fail() {
    for seed in seeds(60) {
        live(seed, true, |rig| {
            let random = rig.world.random();
            for _ in 0..random.within(1..=20) {
                let failure = *random.pick(&[Failure::Lost, Failure::Landed, Failure::Short]);
                rig.drive().fail_any(random.within(1..=1500) as u64, failure);
            }
            rig.drive().cut_power_at_call(random.within(1..=3000) as u64);
        });
    }
}

#[test]
fn the_periodic_mode_agrees_with_a_map_when_only_the_process_dies() {
    for seed in seeds(15) {
        let mut rig = Rig::new(seed);
        rig.options = Options { sync: SyncMode::Periodic, ..random_options(rig.world.random()) };
        for _ in 0..3 {
            rig.run(async |node| clients(&node, 60, false).await);
            rig.verify();
            rig.cut_power();
        }
        rig.verify();
    }
}

#[test]
fn a_seed_replays_identically() {
    assert_eq!(live(7, false, |_| {}), live(7, false, |_| {}));
}

#[test]
fn a_log_that_skips_its_sync_is_caught() {
    let is_caught = |seed| {
        let rig = Rig::new(seed);
        rig.world.plant(PlantedBug::SkipLogSync);
        rig.run(async |node| node.fill(0..3, 20, 1).await);
        rig.cut_power();
        rig.run(async |node| {
            let verdicts = join_all((0..3).map(|key| node.judge(key))).await;
            verdicts.iter().any(|verdict| matches!(verdict, Ok(Err(_))))
        })
    };
    assert!((0..20).any(is_caught));
}
