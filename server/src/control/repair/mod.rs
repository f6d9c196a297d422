//! Making replicas agree.
//!
//! `schedule` and `heal` decide what to repair. `run` leads a repair of some units, each in one
//! `session`, which finds differences by `compare`. On every replica `serve` answers from the
//! shards, and `purge` keeps the floors that follow from it.

mod compare;
mod heal;
mod purge;
mod run;
mod schedule;
mod serve;
mod session;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use ringkv_env::Budget;
use ringkv_wire::status::{NodeReport, RepairTally};

use crate::{Config, DailyWindow};

pub(super) struct Repairs {
    pub(super) interval: Duration,
    window: Option<DailyWindow>,
    /// All of this node's units are to be compared, whatever has been done so far.
    has_fallen_behind: Cell<bool>,
    /// It leads one session at a time.
    leading: Budget,
    healing: Budget,
    /// Keeps floors in order on their way to the shards.
    raising: Budget,
    tally: Cell<RepairTally>,
    /// The slices done, and in all, for each run that is under way.
    progress: RefCell<slab::Slab<(u64, u64)>>,
}

impl Repairs {
    pub(super) fn new(config: &Config, is_behind: bool) -> Self {
        Self {
            interval: config.repair_interval,
            window: config.repair_window,
            has_fallen_behind: is_behind.into(),
            leading: Budget::new(1),
            healing: Budget::new(1),
            raising: Budget::new(1),
            tally: Cell::default(),
            progress: RefCell::default(),
        }
    }

    pub(super) fn add_to(&self, report: &mut NodeReport) {
        report.repair = self.tally.get();
        for (_, (done, all)) in self.progress.borrow().iter() {
            report.repair_slices_done += done;
            report.repair_slices += all;
        }
    }
}
