//! The owner of everything in a simulation.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::PlantedBug;

use crate::executor::Executor;
use crate::{Machine, Network, Random};

/// Dropping it drops every task and frees all that they held.
pub struct World {
    executor: Rc<Executor>,
    network: Network,
    bugs: Rc<RefCell<Vec<PlantedBug>>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let executor = Rc::new(Executor::new(seed));
        let network = Network::new(executor.clone());
        Self { executor, network, bugs: Rc::default() }
    }

    /// A machine with a correct clock and an empty drive.
    pub fn add_machine(&self) -> Machine {
        Machine::new(&self.executor, &self.network, self.bugs.clone())
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn random(&self) -> &Random {
        &self.executor.random
    }

    /// Makes `Core::has_bug` true on every machine.
    pub fn plant(&self, bug: PlantedBug) {
        self.bugs.borrow_mut().push(bug);
    }

    /// Runs the world until `future` is done. Other tasks go on in the next call.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.executor.block_on(future)
    }

    /// True time since the world began. A process's `Core::now` has another origin.
    pub fn now(&self) -> Duration {
        self.executor.now()
    }

    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + use<> {
        self.executor.sleep_until(self.now() + duration)
    }

    /// How much virtual time may pass before `block_on` panics. It starts at one hour.
    pub fn set_time_limit(&self, limit: Duration) {
        self.executor.time_limit.set(limit);
    }

    /// Covers every poll, every event with its time, and all bytes written or sent so far.
    pub fn trace_hash(&self) -> u64 {
        self.executor.trace_hash()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the world of seed {} ended at {:?}", self.executor.seed, self.now());
        }
        self.executor.close();
        self.network.close();
    }
}
