use std::cell::{Cell, RefCell};
use std::future::pending;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::yield_now;
use ringkv_env::{Class, Core, Disk, Net, PlantedBug, Socket};
use ringkv_sim_world::World;

use crate::{always, outcomes};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn runnable_tasks_run_in_every_order_and_before_the_end_of_the_turn() {
    let orders = outcomes(async |world| {
        let (core, order) = (world.add_machine().core(), Rc::new(RefCell::new(Vec::new())));
        for task in 0..3 {
            let order = order.clone();
            core.spawn(Class::Foreground, async move { order.borrow_mut().push(task) });
        }
        core.end_of_turn().await;
        order.take()
    });
    assert_eq!(orders.len(), 6);
    assert!(orders.iter().all(|order| order.len() == 3));
}

#[test]
fn pace_yields_only_sometimes() {
    let yielded = outcomes(async |world| {
        futures_lite::future::poll_once(world.add_machine().core().pace()).await.is_none()
    });
    assert_eq!(yielded, [false, true].into());
}

#[test]
fn the_trace_hash_depends_on_the_seed_alone() {
    let run = async |world: &World| {
        let (link, _accepted) = crate::net::Link::new(world).await.split();
        link.send(|queue| queue.extend(world.random().bits().to_le_bytes()));
        world.sleep(SECOND).await;
        world.trace_hash()
    };
    assert_eq!(outcomes(run), outcomes(run));
    assert_eq!(outcomes(run).len() as u64, crate::SEEDS);
}

#[test]
#[should_panic(expected = "seed 41: deadlock")]
fn a_deadlock_names_its_seed() {
    let world = World::new(41);
    let core = world.add_machine().core();
    // The timer is cancelled, so it does not count as something to wait for.
    world.block_on(core.before(core.now() + 9000 * SECOND, yield_now()));
    world.block_on(pending::<()>());
}

#[test]
#[should_panic(expected = "seed 42: not done after 5s")]
fn the_time_limit_names_its_seed() {
    let world = World::new(42);
    world.set_time_limit(5 * SECOND);
    world.block_on(world.sleep(6 * SECOND));
}

#[test]
fn a_frozen_process_waits_and_a_killed_one_ends() {
    always(async |world| {
        let (machine, ticks) = (world.add_machine(), Rc::new(Cell::new(0)));
        let counter = ticks.clone();
        let ticker = machine.run(async move |env| {
            for tick in 1..=u32::MAX {
                env.sleep(SECOND).await;
                counter.set(tick);
            }
        });
        world.sleep(SECOND * 5 / 2).await;
        machine.freeze();
        world.sleep(10 * SECOND).await;
        assert_eq!(ticks.get(), 2);
        machine.resume();
        world.sleep(SECOND / 2).await;
        assert_eq!(ticks.get(), 3);
        machine.kill();
        assert_eq!((ticker.await, Rc::strong_count(&ticks)), (None, 1));
        assert_eq!(machine.run(async |_| 7).await, Some(7));
    });
}

#[test]
fn a_wall_clock_jumps_alone() {
    always(async |world| {
        let (skewed, correct) = (world.add_machine(), world.add_machine());
        let before = skewed.core().now();
        skewed.set_clock_skew(-9_000_000);
        assert_eq!(skewed.core().wall_micros() + 9_000_000, correct.core().wall_micros());
        assert_eq!(skewed.core().now(), before);
    });
}

#[test]
fn only_the_planted_bug_is_there() {
    let world = World::new(0);
    world.plant(PlantedBug::SkipCheck);
    let core = world.add_machine().core();
    assert!(core.has_bug(PlantedBug::SkipCheck) && !core.has_bug(PlantedBug::SkipLogSync));
}

#[test]
fn a_dropped_world_frees_what_its_tasks_held() {
    let (world, held) = (World::new(0), Rc::new(()));
    let (machine, holder) = (world.add_machine(), held.clone());
    drop(machine.run(async move |env| {
        let address = "127.0.0.1:1".parse().unwrap();
        let _listener = env.listen(address).unwrap();
        let _detached = env.connect(address).await.unwrap().detach().await;
        let _file = env.create(Path::new("/file")).await;
        pending::<()>().await;
        drop(holder);
    }));
    world.block_on(world.sleep(SECOND));
    assert_eq!(Rc::strong_count(&held), 2);
    drop(world);
    assert_eq!(Rc::strong_count(&held), 1);
}
