//! Keeps the memtable's keys in order while scans are in use, so that a scan that follows a burst
//! of writes need not sort them first. A shard that is never scanned is spared the work.

use std::cell::Cell;
use std::time::Duration;

use ringkv_env::Signal;

use crate::shard::Shard;
use crate::{Error, Host};

const KEPT_UP_AFTER_A_SCAN: Duration = Duration::from_secs(600);
const STEPS_BEHIND_MAX: usize = 4;

#[derive(Default)]
pub(crate) struct Ordering {
    wanted_until: Cell<Duration>,
    pub wake: Signal,
}

impl<E: Host> Shard<E> {
    pub(crate) fn note_scan(&self) {
        self.ordering.wanted_until.set(self.env.recent() + KEPT_UP_AFTER_A_SCAN);
    }

    pub(crate) fn is_order_behind(&self) -> bool {
        self.active.borrow().order.borrow().steps_behind() > STEPS_BEHIND_MAX
            && self.env.recent() < self.ordering.wanted_until.get()
    }

    pub(super) async fn keep_ordering(&self) -> Result<(), Error> {
        loop {
            let is_due = || self.is_order_behind() || self.tasks.is_stopping();
            self.ordering.wake.wait_until(is_due).await;
            if self.tasks.is_stopping() {
                return Ok(());
            }
            self.order_memtables().await?;
        }
    }
}
