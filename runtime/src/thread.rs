//! Starting a core's thread, and watching that it keeps turning.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use glommio::{LocalExecutorBuilder, Placement};
use ringkv_env::{Class, Core};

use crate::{CpuClaim, Runtime, StartError, driver};

/// glommio's own rings and buffers go unused, and they count against the locked-memory limit.
const GLOMMIO_RING_DEPTH: usize = 8;
const GLOMMIO_BUFFER_BYTES: usize = 64 << 10;
/// Tasks yield by themselves. When this timer fires just as glommio finishes arming it, glommio
/// parks with tasks still runnable (glommio/glommio#53), so it is kept far away.
const GLOMMIO_PREEMPT_TIMER: Duration = Duration::from_secs(60);
const STALL: Duration = Duration::from_millis(250);

/// A thread that runs one future, and the tasks that it spawns, on a [`Runtime`].
pub struct CoreThread<T>(JoinHandle<Result<T, StartError>>);

/// What the driver shows the watcher.
#[derive(Default)]
pub(crate) struct Pulse {
    /// Twice the number of beats, plus one while asleep in the ring.
    count: AtomicU64,
    driver: OnceLock<Waker>,
}

impl Pulse {
    pub(crate) fn beat(&self, asleep: bool) {
        self.count.store((self.count.load(Relaxed) | 1) + 1 + u64::from(asleep), Relaxed);
    }
}

impl<T: Send + 'static> CoreThread<T> {
    /// Without a `cpu` the kernel places the thread.
    pub fn start<F: Future<Output = T> + 'static>(
        name: &str,
        cpu: Option<CpuClaim>,
        main: impl FnOnce(Runtime) -> F + Send + 'static,
    ) -> Result<Self, StartError> {
        let pulse = Arc::new(Pulse::default());
        let (alive, gone) = mpsc::channel();
        let watched = (name.to_owned(), pulse.clone());
        thread::Builder::new().name("watcher".into()).spawn(move || watch(watched, &gone))?;

        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let _alive = alive;
            cpu.iter().for_each(CpuClaim::pin_this_thread);
            let executor = LocalExecutorBuilder::new(Placement::Unbound)
                .ring_depth(GLOMMIO_RING_DEPTH)
                .io_memory(GLOMMIO_BUFFER_BYTES)
                .preempt_timer(GLOMMIO_PREEMPT_TIMER)
                .make()
                .map_err(io::Error::from)?;
            executor.run(run(main, &pulse))
        })?;
        Ok(Self(thread))
    }

    /// Waits for the future's result. Tasks that were still running are dropped.
    pub fn join(self) -> Result<T, StartError> {
        self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

async fn run<F: Future + 'static>(
    main: impl FnOnce(Runtime) -> F,
    pulse: &Pulse,
) -> Result<F::Output, StartError> {
    let runtime = Runtime::new()?;
    let outcome = Rc::new((Cell::new(false), Cell::new(None)));
    let (main, slot) = (main(runtime.clone()), outcome.clone());
    runtime.spawn(Class::Foreground, async move {
        slot.1.set(Some(main.await));
        slot.0.set(true);
    });

    let waker = poll_fn(|cx| cx.waker().clone().into()).await;
    pulse.driver.get_or_init(|| waker);
    driver::drive(&runtime.0, pulse, &outcome.0).await;
    Ok(outcome.1.take().expect("the driver stops only once main has finished"))
}

/// Reports a core that is neither turning nor asleep, and wakes it in case glommio has parked.
fn watch((name, pulse): (String, Arc<Pulse>), gone: &mpsc::Receiver<()>) {
    let (mut seen, mut reported) = (0, 0);
    while gone.recv_timeout(STALL) == Err(RecvTimeoutError::Timeout) {
        let count = pulse.count.load(Relaxed);
        if count == seen && count % 2 == 0 {
            pulse.driver.get().into_iter().for_each(Waker::wake_by_ref);
            if std::mem::replace(&mut reported, count) != count {
                tracing::warn!("{name} has not served I/O for {STALL:?}");
            }
        }
        seen = count;
    }
}
