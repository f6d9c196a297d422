//! [`ringkv_env::Env`] in virtual time: many machines on one thread, driven by one seed.
//!
//! A [`World`] holds [`Machine`]s. Each has a wall clock, a [`Drive`], an address on the
//! [`Network`] and one process at a time, whose cores are [`SimEnv`]s. The future given to
//! [`World::block_on`] stands outside all machines, so it outlives their crashes.
//!
//! ```
//! use std::path::Path;
//!
//! use ringkv_env::sealed::{self, Format};
//! use ringkv_sim_world::World;
//!
//! const FORMAT: Format = Format { magic: *b"EXAMPLE\0", version: 1 };
//! let path = Path::new("/data/state");
//!
//! for cut_at in 1..=6 {
//!     let world = World::new(cut_at);
//!     let machine = world.add_machine();
//!     machine.drive().import("/data/other", b"");
//!     machine.drive().cut_power_at_call(cut_at);
//!
//!     // `run` gives `None` if the process dies first. The next `run` boots the machine again.
//!     let store = machine.run(|env| async move { sealed::store(&env, path, FORMAT, b"x").await });
//!     let stored = world.block_on(store).is_some();
//!     machine.drive().heal();
//!     machine.power_cut();
//!
//!     let load = machine.run(|env| async move { sealed::load(&env, path, FORMAT).await });
//!     let loaded = world.block_on(load).unwrap().unwrap();
//!     assert!(loaded.is_some() || !stored);
//! }
//! ```
//!
//! A [`SimEnv`] also works straight from `block_on`, but once its process has died its calls never
//! finish. A deadlock, a livelock or the time limit is a panic that names the seed.

mod cpu;
mod disk;
mod executor;
mod fuzz;
mod machine;
mod net;
mod random;
mod world;

pub use cpu::SimEnv;
pub use disk::{Call, Counts, Drive, Failure, Image, SimFile};
pub use fuzz::{fuzz, mutate};
pub use machine::Machine;
pub use net::{Detached, Network, SimListener, SimSocket};
pub use random::Random;
pub use world::World;
