//! The world is as harsh as it claims, and no harsher.

mod disk;
mod executor;
mod net;

use std::collections::BTreeSet;

use ringkv_sim_world::World;

const SEEDS: u64 = 300;

/// All that `run` gives over many seeds.
fn outcomes<T: Ord>(run: impl AsyncFn(&World) -> T) -> BTreeSet<T> {
    (0..SEEDS).map(World::new).map(|world| world.block_on(run(&world))).collect()
}

/// Runs assertions under many seeds.
fn always(run: impl AsyncFn(&World)) {
    outcomes(run);
}
