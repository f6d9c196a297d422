//! Real nodes and real clients in a simulated world. It is for tests only.
//!
//! A [`Testbed`] holds [`Node`]s and [`Client`]s. [`run`] has a workload record a [`History`] while
//! the [`Nemesis`] does harm, and [`check`] judges it. `docs/testing.md` has the rest.

pub mod calls;
mod checker;
mod client;
mod crdts;
mod history;
mod inspect;
mod nemesis;
mod node;
mod operator;
mod paths;
mod probe;
mod run;
mod seeds;
mod sloppy;
mod tally;
mod testbed;
mod workload;

use std::time::Duration;

pub use checker::{Violation, check};
pub use client::Client;
pub use history::{Action, History, Operation, Outcome};
pub use nemesis::{Fault, Nemesis};
pub use node::Node;
pub use paths::{Path, Paths};
pub use probe::Probe;
use ringkv_sim_world::Random;
pub use run::{Run, run};
pub use seeds::{for_seeds, is_replay};
pub use tally::Tally;
pub use testbed::Testbed;

/// A time whose order of magnitude is drawn evenly, so that short ones are as common as long ones.
fn spread(random: &Random, min: Duration, max: Duration) -> Duration {
    let halvings = random.within(0..=(max.as_nanos() / min.as_nanos()).ilog2() as usize);
    random.duration(min..=max / (1 << halvings))
}
