//! Tasks, timers and virtual time.
//!
//! Each step fires the events that are due and polls one runnable task, chosen by the seed. A poll
//! takes a little time. When nothing can run, time jumps to the next event.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem::take;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use slab::Slab;

use crate::Random;

const POLL_TIME: Duration = Duration::from_nanos(500);
const TIME_LIMIT_DEFAULT: Duration = Duration::from_secs(3600);
/// This many polls without one idle moment are a livelock.
const BUSY_POLLS_MAX: u64 = 20_000_000;
/// Tasks that keep each other runnable must not hold up the end of a turn for ever.
const TURN_POLLS_MAX: u64 = 256;

pub(crate) struct Executor {
    pub(crate) seed: u64,
    pub(crate) random: Random,
    pub(crate) time_limit: Cell<Duration>,
    now: Cell<Duration>,
    trace: Cell<u64>,
    tasks: RefCell<Slab<Task>>,
    woken: Arc<Mutex<Vec<usize>>>,
    events: RefCell<BTreeMap<EventKey, Event>>,
    events_scheduled: Cell<u64>,
    after_turn: RefCell<Vec<Waker>>,
    closed: Cell<bool>,
}

/// The tasks that are frozen, resumed and killed together.
#[derive(Default)]
pub(crate) struct Process {
    dead: Cell<bool>,
    frozen: Cell<bool>,
    parked: RefCell<Vec<usize>>,
}

struct Task {
    /// `None` while it is being polled, and for the future of `block_on`.
    future: Option<TaskFuture>,
    wakeup: Arc<Wakeup>,
    process: Rc<Process>,
}

struct Wakeup {
    slot: usize,
    /// Stays set once the task has ended, so that old wakers leave the slot's next task alone.
    queued: AtomicBool,
    woken: Arc<Mutex<Vec<usize>>>,
}

type TaskFuture = Pin<Box<dyn Future<Output = ()>>>;
type EventKey = (Duration, u64);

enum Event {
    Wake(Waker),
    Call(Box<dyn FnOnce()>),
}

pub(crate) struct Sleep {
    executor: Rc<Executor>,
    deadline: Duration,
    key: Option<EventKey>,
}

impl Executor {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            seed,
            random: Random::new(seed),
            time_limit: Cell::new(TIME_LIMIT_DEFAULT),
            now: Cell::default(),
            trace: Cell::default(),
            tasks: RefCell::default(),
            woken: Arc::default(),
            events: RefCell::default(),
            events_scheduled: Cell::default(),
            after_turn: RefCell::default(),
            closed: Cell::default(),
        }
    }

    pub(crate) fn now(&self) -> Duration {
        self.now.get()
    }

    pub(crate) fn trace_hash(&self) -> u64 {
        self.trace.get()
    }

    pub(crate) fn trace(&self, value: u64) {
        let mixed = self.trace.get().rotate_left(23) ^ value;
        self.trace.set(mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1));
    }

    pub(crate) fn trace_bytes(&self, bytes: &[u8]) {
        self.trace(crc32c::crc32c(bytes).into());
    }

    pub(crate) fn spawn(&self, process: &Rc<Process>, future: impl Future<Output = ()> + 'static) {
        if !process.is_dead() && !self.closed.get() {
            let slot = self.add_task(process.clone());
            self.tasks.borrow_mut()[slot].future = Some(Box::pin(future));
        }
    }

    fn add_task(&self, process: Rc<Process>) -> usize {
        let mut tasks = self.tasks.borrow_mut();
        let (slot, woken) = (tasks.vacant_key(), self.woken.clone());
        let wakeup = Arc::new(Wakeup { slot, queued: AtomicBool::new(false), woken });
        wakeup.wake_by_ref();
        tasks.insert(Task { future: None, wakeup, process })
    }

    fn remove_task(&self, slot: usize) {
        let task = self.tasks.borrow_mut().remove(slot);
        task.wakeup.queued.store(true, Relaxed);
    }

    pub(crate) fn call_at(&self, time: Duration, call: impl FnOnce() + 'static) {
        if !self.closed.get() {
            self.schedule(time, Event::Call(Box::new(call)));
        }
    }

    fn schedule(&self, time: Duration, event: Event) -> EventKey {
        let key = (time, self.events_scheduled.replace(self.events_scheduled.get() + 1));
        self.events.borrow_mut().insert(key, event);
        key
    }

    pub(crate) fn sleep_until(self: &Rc<Self>, deadline: Duration) -> Sleep {
        Sleep { executor: self.clone(), deadline, key: None }
    }

    pub(crate) fn wake_after_turn(&self, waker: &Waker) {
        self.after_turn.borrow_mut().push(waker.clone());
    }

    pub(crate) fn freeze(&self, process: &Process, frozen: bool) {
        process.frozen.set(frozen);
        self.woken.lock().unwrap().append(&mut process.parked.borrow_mut());
    }

    /// A task that kills its own process is dropped when its poll returns.
    pub(crate) fn kill(&self, process: &Rc<Process>) {
        process.dead.set(true);
        self.remove_tasks(|task| Rc::ptr_eq(&task.process, process) && task.future.is_some());
    }

    fn remove_tasks(&self, doomed: impl Fn(&Task) -> bool) {
        let slots: Vec<_> =
            self.tasks.borrow().iter().filter(|(_, task)| doomed(task)).map(|it| it.0).collect();
        slots.into_iter().for_each(|slot| self.remove_task(slot));
    }

    /// Drops all tasks and events, which hold the executor in turn.
    pub(crate) fn close(&self) {
        self.closed.set(true);
        self.remove_tasks(|_| true);
        drop(self.events.take());
    }

    pub(crate) fn block_on<F: Future>(&self, future: F) -> F::Output {
        let mut future = std::pin::pin!(future);
        let main = self.add_task(Rc::default());
        let mut busy_polls = 0;
        loop {
            self.fire_due_events();
            let Some(slot) = self.pick_runnable() else {
                if !self.end_turn() {
                    busy_polls = 0;
                    self.skip_to_next_event();
                }
                continue;
            };
            busy_polls += 1;
            assert!(busy_polls < BUSY_POLLS_MAX, "seed {}: livelock", self.seed);
            if busy_polls % TURN_POLLS_MAX == 0 {
                self.end_turn();
            }
            let Some((waker, task)) = self.begin_poll(slot) else { continue };
            let mut cx = Context::from_waker(&waker);
            if let Some(mut task) = task {
                let pending = task.as_mut().poll(&mut cx).is_pending();
                if pending && !self.tasks.borrow()[slot].process.is_dead() {
                    self.tasks.borrow_mut()[slot].future = Some(task);
                } else {
                    self.remove_task(slot);
                }
            } else if let Poll::Ready(output) = future.as_mut().poll(&mut cx) {
                self.remove_task(main);
                return output;
            }
        }
    }

    fn pick_runnable(&self) -> Option<usize> {
        let mut woken = self.woken.lock().unwrap();
        let index = self.random.within(0..=woken.len().checked_sub(1)?);
        Some(woken.swap_remove(index))
    }

    fn begin_poll(&self, slot: usize) -> Option<(Waker, Option<TaskFuture>)> {
        let mut tasks = self.tasks.borrow_mut();
        let task = tasks.get_mut(slot)?;
        if task.process.frozen.get() {
            task.process.parked.borrow_mut().push(slot);
            return None;
        }
        task.wakeup.queued.store(false, Relaxed);
        self.now.set(self.now() + POLL_TIME);
        self.trace(slot as u64);
        Some((task.wakeup.clone().into(), task.future.take()))
    }

    fn end_turn(&self) -> bool {
        let waiting = take(&mut *self.after_turn.borrow_mut());
        waiting.iter().for_each(Waker::wake_by_ref);
        !waiting.is_empty()
    }

    fn skip_to_next_event(&self) {
        let Some(&(time, _)) = self.events.borrow().keys().next() else {
            panic!("seed {}: deadlock at {:?}: every task waits", self.seed, self.now());
        };
        let limit = self.time_limit.get();
        assert!(time <= limit, "seed {}: not done after {limit:?} of virtual time", self.seed);
        self.now.set(time.max(self.now()));
    }

    fn fire_due_events(&self) {
        while let Some(((time, number), event)) = self.pop_due_event() {
            self.trace(time.as_nanos() as u64 ^ number.rotate_left(40));
            match event {
                Event::Wake(waker) => waker.wake(),
                Event::Call(call) => call(),
            }
        }
    }

    fn pop_due_event(&self) -> Option<(EventKey, Event)> {
        let mut events = self.events.borrow_mut();
        let first = events.first_entry()?;
        (first.key().0 <= self.now()).then(|| first.remove_entry())
    }
}

impl Process {
    pub(crate) fn is_dead(&self) -> bool {
        self.dead.get()
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Relaxed) {
            self.woken.lock().unwrap().push(self.slot);
        }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.executor.now() >= self.deadline {
            return Poll::Ready(());
        }
        let wake = Event::Wake(cx.waker().clone());
        match self.key {
            Some(key) => drop(self.executor.events.borrow_mut().insert(key, wake)),
            None => self.key = Some(self.executor.schedule(self.deadline, wake)),
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.executor.events.borrow_mut().remove(&key);
        }
    }
}
