//! The production [`ringkv_env::Env`]: one thread per core, glommio for its tasks and scheduling
//! classes, and one private io_uring for all of its network and disk I/O.
//!
//! `driver` owns the turn of work that ties the other modules together. Only `ring`, `buffers`,
//! `disk` and `net` hand memory to the kernel.

#![allow(clippy::disallowed_methods, reason = "this crate is where real time and threads live")]

mod buffers;
mod courtesy;
mod cpus;
mod disk;
mod doorbell;
mod driver;
mod net;
mod ring;
mod scheduler;
mod thread;
mod timers;

use std::io;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use ringkv_env::{Class, Core};

pub use crate::cpus::{CpuClaim, usable_cpus};
pub use crate::ring::{StartError, check_kernel};
pub use crate::thread::CoreThread;

/// A handle to the core that the caller runs on. [`CoreThread::start`] provides it.
#[derive(Clone)]
pub struct Runtime(Rc<Parts>);

struct Parts {
    ring: Rc<ring::Ring>,
    sockets: net::Sockets,
    timers: Rc<timers::Timers>,
    scheduler: Rc<scheduler::Scheduler>,
    doorbell: doorbell::Doorbell,
}

impl Runtime {
    fn new() -> io::Result<Self> {
        let ring = Rc::new(ring::Ring::new()?);
        Ok(Self(Rc::new(Parts {
            sockets: net::Sockets::new(ring.clone())?,
            doorbell: doorbell::Doorbell::new(&ring)?,
            timers: Rc::default(),
            scheduler: Rc::new(scheduler::Scheduler::new()),
            ring,
        })))
    }
}

impl Core for Runtime {
    #[inline]
    fn now(&self) -> Duration {
        self.0.timers.now()
    }

    #[inline]
    fn recent(&self) -> Duration {
        self.0.timers.recent()
    }

    #[inline]
    fn wall_micros(&self) -> u64 {
        SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).map_or(0, |d| d.as_micros() as u64)
    }

    fn sleep_until(&self, deadline: Duration) -> impl Future<Output = ()> + 'static {
        timers::Sleep::new(self.0.timers.clone(), deadline)
    }

    fn spawn(&self, class: Class, task: impl Future<Output = ()> + 'static) {
        self.0.scheduler.spawn(class, task);
    }

    async fn pace(&self) {
        self.0.scheduler.pace().await;
    }

    async fn give_way(&self) {
        self.0.scheduler.give_way().await;
    }

    async fn end_of_turn(&self) {
        self.0.scheduler.before_io.wait().await;
    }

    fn random(&self) -> u64 {
        rand::random()
    }

    async fn cross_core<F: Future>(&self, future: F) -> F::Output {
        self.0.doorbell.wait_on(future).await
    }
}
