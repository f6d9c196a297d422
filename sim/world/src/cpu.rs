//! A core: clocks, tasks and randomness.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::mem::replace;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_lite::future::yield_now;
use ringkv_env::{Class, Core, PlantedBug};

use crate::Machine;
use crate::executor::{Executor, Process};

const PACES_PER_YIELD: usize = 8;

/// One core of one process. Clones are the same core.
#[derive(Clone)]
pub struct SimEnv {
    pub(crate) machine: Machine,
    pub(crate) process: Rc<Process>,
    pub(crate) unsent_bytes: Rc<Cell<usize>>,
}

impl SimEnv {
    pub(crate) fn new(machine: Machine, process: Rc<Process>) -> Self {
        Self { machine, process, unsent_bytes: Rc::default() }
    }

    pub(crate) fn executor(&self) -> &Rc<Executor> {
        &self.machine.0.executor
    }

    /// Keeps what is left of a dead process from touching the world.
    pub(crate) async fn halt_if_dead(&self) {
        if self.process.is_dead() {
            pending().await
        }
    }
}

impl Core for SimEnv {
    fn now(&self) -> Duration {
        self.executor().now() + self.machine.0.uptime_at_start
    }

    fn wall_micros(&self) -> u64 {
        self.machine.wall_micros()
    }

    fn sleep_until(&self, deadline: Duration) -> impl Future<Output = ()> + 'static {
        self.executor().sleep_until(deadline.saturating_sub(self.machine.0.uptime_at_start))
    }

    /// Classes are equal here: no order of tasks may break a promise.
    fn spawn(&self, _class: Class, task: impl Future<Output = ()> + 'static) {
        self.executor().spawn(&self.process, task);
    }

    async fn pace(&self) {
        if self.executor().random.one_in(PACES_PER_YIELD) {
            yield_now().await;
        }
    }

    async fn give_way(&self) {
        yield_now().await;
    }

    async fn end_of_turn(&self) {
        let mut waited = false;
        poll_fn(|cx| {
            if replace(&mut waited, true) {
                return Poll::Ready(());
            }
            self.executor().wake_after_turn(cx.waker());
            Poll::Pending
        })
        .await
    }

    fn random(&self) -> u64 {
        self.executor().random.bits()
    }

    async fn cross_core<F: Future>(&self, future: F) -> F::Output {
        future.await
    }

    fn has_bug(&self, bug: PlantedBug) -> bool {
        self.machine.0.bugs.borrow().contains(&bug)
    }
}
