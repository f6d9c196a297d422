//! The engine on a simulated disk. `RINGKV_SEEDS` multiplies the seeds of the random tests.

mod basics;
mod crashes;
mod damage;
mod faults;
mod figures;
mod fixtures;
mod model;
mod repair;
mod rig;
