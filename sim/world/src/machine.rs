//! One computer, and the ways in which it fails as a whole.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Class, Core, PlantedBug, Signal};

use crate::executor::{Executor, Process};
use crate::net::{Host, Loss};
use crate::{Drive, Network, SimEnv};

/// A correct wall clock when the world begins: early in 2027.
const WALL_START_MICROS: u64 = 1_800_000_000_000_000;
const UPTIME_AT_START_MAX: Duration = Duration::from_secs(1000);

#[derive(Clone)]
pub struct Machine(pub(crate) Rc<Parts>);

pub(crate) struct Parts {
    pub(crate) executor: Rc<Executor>,
    pub(crate) network: Network,
    pub(crate) host: Host,
    pub(crate) bugs: Rc<RefCell<Vec<PlantedBug>>>,
    /// What the monotonic clock is ahead of true time, so that machines cannot compare theirs.
    pub(crate) uptime_at_start: Duration,
    drive: Drive,
    skew_micros: Cell<i64>,
    process: RefCell<Rc<Process>>,
    /// Notified when a process dies, or a task of `run` ends.
    ended: Signal,
}

impl Machine {
    pub(crate) fn new(
        executor: &Rc<Executor>,
        network: &Network,
        bugs: Rc<RefCell<Vec<PlantedBug>>>,
    ) -> Self {
        Self(Rc::new(Parts {
            executor: executor.clone(),
            network: network.clone(),
            host: network.add_host(),
            bugs,
            uptime_at_start: executor.random.duration(Duration::ZERO..=UPTIME_AT_START_MAX),
            drive: Drive::new(executor.clone()),
            skew_micros: Cell::default(),
            process: RefCell::default(),
            ended: Signal::default(),
        }))
    }

    pub fn drive(&self) -> &Drive {
        &self.0.drive
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.0.host.ip(), port)
    }

    /// One more core of the current process. It turns the machine on if need be.
    pub fn core(&self) -> SimEnv {
        self.0.network.set_power(self.0.host, true);
        SimEnv::new(self.clone(), self.0.process.borrow().clone())
    }

    /// Starts a task on a new core, at once. The future gives its result, or `None` if the process
    /// died first, and may be dropped.
    pub fn run<F, S>(&self, start: S) -> impl Future<Output = Option<F::Output>> + use<F, S>
    where
        F: Future + 'static,
        S: FnOnce(SimEnv) -> F,
    {
        let env = self.core();
        let task = start(env.clone());
        let result = Rc::new(Cell::new(None));
        let (machine, slot) = (self.clone(), result.clone());
        env.spawn(Class::Foreground, async move {
            slot.set(Some(task.await));
            machine.0.ended.notify();
        });
        async move {
            let outcome = || result.take().map(Some).or(env.process.is_dead().then_some(None));
            env.machine.0.ended.wait_for(outcome).await
        }
    }

    pub fn wall_micros(&self) -> u64 {
        let correct = WALL_START_MICROS + self.0.executor.now().as_micros() as u64;
        correct.saturating_add_signed(self.0.skew_micros.get())
    }

    /// Makes the wall clock jump to this far ahead of true time.
    pub fn set_clock_skew(&self, micros: i64) {
        self.0.skew_micros.set(micros);
    }

    /// Like SIGSTOP: no task runs, while the kernel, the drive and the clocks go on.
    pub fn freeze(&self) {
        self.0.executor.freeze(&self.0.process.borrow(), true);
    }

    pub fn resume(&self) {
        self.0.executor.freeze(&self.0.process.borrow(), false);
    }

    /// Like SIGKILL: peers get resets. Unsynced data stays, though a later power cut can take it.
    pub fn kill(&self) {
        self.end_process(Loss::Announced);
    }

    /// Unsynced data is at risk. Peers hear nothing until they send to the rebooted machine.
    pub fn power_cut(&self) {
        self.end_process(Loss::Silent);
        self.0.network.set_power(self.0.host, false);
        self.0.drive.lose_power();
    }

    fn end_process(&self, loss: Loss) {
        self.0.network.end_process(self.0.host, loss);
        self.0.executor.kill(&self.0.process.take());
        self.0.drive.interrupt();
        self.0.ended.notify();
    }
}
