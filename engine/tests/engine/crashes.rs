//! A fault at every disk call of an operation.

use ringkv_engine::Engine;
use ringkv_sim_world::Failure;

use crate::rig::{LARGE, Node, Rig, SMALL, seeds};

fn populated(seed: u64, shards: u16) -> Rig {
    let mut rig = Rig::new(seed);
    rig.shards = shards;
    rig.run(async |node| node.populate().await);
    rig
}

/// From the rig's present state, runs start-up and `script` once for each disk call that they
/// make, with the power cut at that call. Gives the number of calls.
fn cut_everywhere(rig: &Rig, script: impl AsyncFn(Node) + Copy + 'static) -> u64 {
    let saved = rig.save();
    let is_cut_at = |&call: &u64| {
        println!("call {call}");
        rig.restore(&saved);
        rig.drive().cut_power_at_call(call);
        let ended = rig.try_run(script).map(Result::unwrap);
        rig.cut_power();
        rig.verify();
        ended.is_none()
    };
    (1..).take_while(is_cut_at).count() as u64
}

#[test]
fn a_power_cut_at_any_call_of_the_first_start_and_writes_loses_nothing() {
    for seed in seeds(2) {
        let script = async |node: Node| node.fill(0..12, LARGE, 2).await;
        assert!(cut_everywhere(&Rig::new(seed), script) > 50);
    }
}

#[test]
fn a_power_cut_at_any_call_of_a_flush_loses_nothing() {
    for seed in seeds(2) {
        assert!(cut_everywhere(&populated(seed, 1), async |node| node.flush().await) > 30);
    }
}

#[test]
fn a_power_cut_at_any_call_of_a_collection_and_a_compaction_loses_nothing() {
    for seed in seeds(2) {
        assert!(cut_everywhere(&populated(seed, 1), async |node| node.compact().await) > 100);
    }
}

#[test]
fn a_power_cut_at_any_call_of_a_recovery_and_a_clean_stop_loses_nothing() {
    for seed in seeds(3) {
        let rig = populated(seed, 1);
        rig.drive().cut_power_at_call(45 + seed % 40);
        assert!(rig.try_run(async |node| node.fill(0..200, LARGE, 7).await).is_none());
        let script = async |node: Node| {
            node.verify().await;
            node.put(3, SMALL).await.unwrap();
            node.close().await;
        };
        assert!(cut_everywhere(&rig, script) > 30);
    }
}

#[test]
fn a_power_cut_at_any_call_of_a_new_split_loses_nothing() {
    for (seed, (from, to)) in [(1, 3), (3, 2)].into_iter().enumerate() {
        let mut rig = populated(seed as u64, from);
        rig.shards = to;
        assert!(cut_everywhere(&rig, async |_| {}) > 100);
    }
}

#[test]
fn a_failure_of_any_one_call_loses_nothing_and_passes() {
    let rig = populated(1, 1);
    let saved = rig.save();
    for failure in [Failure::Lost, Failure::Landed, Failure::Short] {
        for call in 1.. {
            println!("{failure:?} at call {call}");
            rig.restore(&saved);
            let failures = rig.drive().counts().failures;
            rig.drive().fail_any(call, failure);
            let _may_not_start = rig.try_run(async |node| {
                for key in [3, 41] {
                    if node.put(key, LARGE).await.is_err() {
                        node.put(key, LARGE).await.unwrap();
                    }
                }
                if node.each(Engine::compact).await.is_err() {
                    node.idle(1).await;
                    node.compact().await;
                }
            });
            rig.cut_power();
            rig.verify();
            if rig.drive().counts().failures == failures {
                assert!(call > 100);
                break;
            }
        }
    }
}
