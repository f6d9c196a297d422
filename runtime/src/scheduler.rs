//! Tasks on glommio's queues, with enough bookkeeping for the driver to know when none can run.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_lite::future::yield_now;
use glommio::{Latency, Shares, TaskQueueHandle};
use ringkv_env::{Class, Signal};

use crate::timers;

/// Against the 1,000 of glommio's default queue, which is the foreground.
const BACKGROUND_SHARES: usize = 400;
/// How long a task that paces itself may keep I/O waiting.
const TIME_SLICE: Duration = Duration::from_micros(50);
/// How many generations of wake-ups may run before I/O gets a turn all the same.
const SETTLE_ROUNDS_MAX: usize = 16;

pub(crate) struct Scheduler {
    foreground: TaskQueueHandle,
    background: TaskQueueHandle,
    foreground_polls: Cell<u64>,
    background_runnable: Arc<AtomicUsize>,
    running: Cell<Class>,
    /// When any foreground task first paced itself in this turn. They share one slice, or a chain
    /// of tasks that each stayed within its own would keep I/O waiting.
    foreground_slice: Cell<Option<Duration>>,
    /// When the running background task first paced itself in this poll.
    background_slice: Cell<Option<Duration>>,
    pub(crate) before_io: Milestone,
    pub(crate) after_io: Milestone,
    pub(crate) after_background_poll: Milestone,
}

/// A point in the driver's turn that tasks can wait for.
#[derive(Default)]
pub(crate) struct Milestone {
    passed: Cell<u64>,
    awaited: Cell<bool>,
    signal: Signal,
}

impl Milestone {
    pub(crate) async fn wait(&self) {
        let passed = self.passed.get();
        self.awaited.set(true);
        self.signal.wait_until(|| self.passed.get() != passed).await;
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited.get()
    }

    /// Says whether anyone was waiting.
    pub(crate) fn pass(&self) -> bool {
        let awaited = self.awaited.replace(false);
        if awaited {
            self.passed.set(self.passed.get() + 1);
            self.signal.notify();
        }
        awaited
    }
}

/// Counts its background task as runnable from a wake until the next poll.
struct CountingWaker {
    inner: Waker,
    counted: AtomicBool,
    runnable: Arc<AtomicUsize>,
}

impl Wake for CountingWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.counted.swap(true, Relaxed) {
            self.runnable.fetch_add(1, Relaxed);
            self.inner.wake_by_ref();
        }
    }
}

impl Scheduler {
    pub(crate) fn new() -> Self {
        let executor = glommio::executor();
        let shares = Shares::Static(BACKGROUND_SHARES);
        Self {
            foreground: executor.current_task_queue(),
            background: executor.create_task_queue(shares, Latency::NotImportant, "background"),
            foreground_polls: Cell::new(0),
            background_runnable: Arc::default(),
            running: Cell::new(Class::Foreground),
            foreground_slice: Cell::new(None),
            background_slice: Cell::new(None),
            before_io: Milestone::default(),
            after_io: Milestone::default(),
            after_background_poll: Milestone::default(),
        }
    }

    pub(crate) fn spawn(self: &Rc<Self>, class: Class, task: impl Future<Output = ()> + 'static) {
        let spawned = match class {
            Class::Foreground => {
                glommio::spawn_local_into(self.clone().in_foreground(task), self.foreground)
            }
            Class::Background => {
                self.background_runnable.fetch_add(1, Relaxed);
                glommio::spawn_local_into(self.clone().in_background(task), self.background)
            }
        };
        drop(spawned.expect("the queues live as long as the executor").detach());
    }

    /// Not an `async fn`, which would hold `task` twice.
    fn in_foreground(self: Rc<Self>, task: impl Future<Output = ()>) -> impl Future<Output = ()> {
        let count_poll = poll_fn(move |_| {
            self.foreground_polls.set(self.foreground_polls.get() + 1);
            self.running.set(Class::Foreground);
            std::task::Poll::Pending
        });
        futures_lite::future::or(count_poll, task)
    }

    async fn in_background(self: Rc<Self>, task: impl Future<Output = ()>) {
        let counting = Arc::new(CountingWaker {
            inner: poll_fn(|cx| cx.waker().clone().into()).await,
            counted: AtomicBool::new(true),
            runnable: self.background_runnable.clone(),
        });
        let waker = Waker::from(counting.clone());
        let uncount = |counted: bool| {
            if counting.counted.swap(counted, Relaxed) {
                self.background_runnable.fetch_sub(1, Relaxed);
            }
        };
        let mut task = pin!(task);
        poll_fn(|_| {
            uncount(false);
            self.running.set(Class::Background);
            self.background_slice.set(None);
            self.after_background_poll.pass();
            task.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await;
        // Left marked, so that a waker that outlives the task counts for nothing.
        uncount(true);
    }

    pub(crate) fn begin_turn(&self) {
        self.foreground_slice.set(None);
    }

    pub(crate) fn has_background_work(&self) -> bool {
        self.background_runnable.load(Relaxed) > 0
    }

    /// Lets foreground tasks run, and says whether they all came to a stop. The queue is first in,
    /// first out, so a round in which none was polled proves that none is runnable.
    pub(crate) async fn settle(&self) -> bool {
        for _ in 0..SETTLE_ROUNDS_MAX {
            let polls = self.foreground_polls.get();
            yield_now().await;
            if self.foreground_polls.get() == polls {
                return true;
            }
        }
        false
    }

    pub(crate) async fn pace(&self) {
        let now = timers::now();
        let slice = match self.running.get() {
            Class::Foreground => &self.foreground_slice,
            Class::Background => &self.background_slice,
        };
        let start = slice.get().unwrap_or(now);
        slice.set(Some(start));
        if now - start >= TIME_SLICE {
            self.give_way().await;
        }
    }

    pub(crate) async fn give_way(&self) {
        match self.running.get() {
            Class::Foreground => self.after_io.wait().await,
            Class::Background => glommio::executor().yield_task_queue_now().await,
        }
    }
}
