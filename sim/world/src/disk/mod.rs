//! A machine's drive, exactly as weak as [`ringkv_env::Disk`] allows.
//!
//! A call takes effect when it completes, after a random latency. `inode` and `volume` keep what is
//! visible apart from what is durable, `calls` implements the traits, and this file holds the queue
//! and the controls for tests.

mod calls;
mod inode;
mod volume;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::take;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

pub use calls::SimFile;

use self::volume::Volume;
use crate::Random;
use crate::executor::Executor;

const LATENCY_DEFAULT: RangeInclusive<Duration> =
    Duration::from_micros(20)..=Duration::from_micros(400);

/// The kinds of disk call that a test can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Read,
    /// `write_at` and `allocate`.
    Write,
    /// `File::sync`.
    Sync,
    /// Every change to a directory, and `sync_dir`.
    Directory,
    /// `open`, `list`, `size` and `space`.
    Lookup,
}

/// What a call that reports an error has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing. A failed sync may also lose dirty blocks for good.
    Lost,
    /// All of its work, although a write is left unsynced.
    Landed,
    /// A write has stored some of its blocks. Other calls act as for `Lost`.
    Short,
}

/// The calls started since the machine was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub calls: u64,
    pub reads: u64,
    pub writes: u64,
    /// `File::sync` calls and synced writes.
    pub syncs: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// Calls that [`Drive::fail`] and its kin made fail.
    pub failures: u64,
}

/// A drive's files, with what is synced and what is not. Copies share their blocks, and may move
/// between worlds. The default is an empty drive.
#[derive(Clone, Default)]
pub struct Image(Volume);

/// The test's handle on a machine's disk. Paths start at `/`, which always exists.
#[derive(Clone)]
pub struct Drive {
    executor: Rc<Executor>,
    state: Rc<RefCell<State>>,
}

type Effect = Box<dyn FnOnce(&mut Volume, Option<Failure>)>;

struct InFlight {
    call: Call,
    effect: Effect,
    failure: Option<Failure>,
}

#[derive(Default)]
struct State {
    volume: Volume,
    counts: Counts,
    in_flight: BTreeMap<u64, InFlight>,
    faults: Faults,
}

#[derive(Default)]
struct Faults {
    planned: Vec<PlannedFailure>,
    /// By `Counts::calls`.
    power_cut_at: Option<u64>,
    latency: Option<RangeInclusive<Duration>>,
    /// While stalled, the calls that would have completed.
    stalled: Option<Vec<u64>>,
}

struct PlannedFailure {
    call: Option<Call>,
    /// Matching calls to go, this one included. `None` fails them all.
    countdown: Option<u64>,
    failure: Failure,
}

/// How likely unsynced changes are to last, in quarters. Drawing it for a whole file or directory
/// makes "all" and "none" common.
struct Survival(usize);

impl Survival {
    fn draw(random: &Random) -> Self {
        Self(random.within(0..=4))
    }

    fn spares(&self, random: &Random) -> bool {
        random.within(1..=4) <= self.0
    }
}

impl Drive {
    pub(crate) fn new(executor: Rc<Executor>) -> Self {
        Self { executor, state: Rc::default() }
    }

    /// Cuts the power during the `nth` call from now (1 is the next), which may or may not have
    /// taken effect.
    pub fn cut_power_at_call(&self, nth: u64) {
        let mut state = self.state.borrow_mut();
        state.faults.power_cut_at = Some(state.counts.calls + nth);
    }

    /// Fails the `nth` such call from now (1 is the next).
    pub fn fail(&self, call: Call, nth: u64, failure: Failure) {
        self.plan(Some(call), Some(nth), failure);
    }

    /// Fails the `nth` call from now, whatever its kind.
    pub fn fail_any(&self, nth: u64, failure: Failure) {
        self.plan(None, Some(nth), failure);
    }

    /// Fails every such call until [`Drive::heal`].
    pub fn fail_always(&self, call: Call, failure: Failure) {
        self.plan(Some(call), None, failure);
    }

    fn plan(&self, call: Option<Call>, countdown: Option<u64>, failure: Failure) {
        assert_ne!(countdown, Some(0), "calls are counted from 1");
        self.state.borrow_mut().faults.planned.push(PlannedFailure { call, countdown, failure });
    }

    pub fn set_latency(&self, latency: RangeInclusive<Duration>) {
        self.state.borrow_mut().faults.latency = Some(latency);
    }

    /// No call completes until [`Drive::heal`].
    pub fn stall(&self) {
        self.state.borrow_mut().faults.stalled.get_or_insert_default();
    }

    /// Ends a stall and a changed latency, and forgets planned failures and power cuts.
    pub fn heal(&self) {
        let faults = take(&mut self.state.borrow_mut().faults);
        faults.stalled.into_iter().flatten().for_each(|number| self.complete_later(number));
    }

    /// Files cannot grow past this total. It starts at 1 TiB.
    pub fn set_capacity(&self, bytes: u64) {
        self.state.borrow_mut().volume.capacity_bytes = Some(bytes);
    }

    pub fn used_bytes(&self) -> u64 {
        self.state.borrow().volume.used_bytes()
    }

    pub fn counts(&self) -> Counts {
        self.state.borrow().counts
    }

    /// The path and length of every file, sorted.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        let mut files = Vec::new();
        let state = self.state.borrow();
        state.volume.visit_files(|path, inode| files.push((path, inode.length() as u64)));
        files
    }

    pub fn export(&self, path: impl AsRef<Path>) -> Vec<u8> {
        self.inode(path.as_ref()).borrow().read(0, usize::MAX).to_vec()
    }

    /// Durably makes or replaces a file, and the directories above it.
    pub fn import(&self, path: impl AsRef<Path>, bytes: &[u8]) {
        self.state.borrow_mut().volume.force_file(path.as_ref(), Some(bytes));
    }

    /// Durably makes a directory and those above it.
    pub fn make_directories(&self, path: impl AsRef<Path>) {
        self.state.borrow_mut().volume.force_directories(path.as_ref());
    }

    pub fn remove_file(&self, path: impl AsRef<Path>) {
        self.inode(path.as_ref());
        self.state.borrow_mut().volume.force_file(path.as_ref(), None);
    }

    /// Flips bit 0 to 7 of a byte, on the device and for open handles.
    pub fn flip_bit(&self, path: impl AsRef<Path>, offset: u64, bit: u8) {
        self.inode(path.as_ref()).borrow_mut().flip_bit(offset as usize, bit);
    }

    pub fn image(&self) -> Image {
        Image(self.state.borrow().volume.clone())
    }

    /// Replaces all files and the capacity. End the machine's process first.
    pub fn restore(&self, image: &Image) {
        self.state.borrow_mut().volume = image.0.clone();
    }

    fn inode(&self, path: &Path) -> volume::SharedInode {
        let found = self.state.borrow().volume.file(path);
        found.unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// Tells whether the power is to be cut now.
    fn submit(&self, call: Call, effect: Effect) -> bool {
        let mut state = self.state.borrow_mut();
        let mut failure = None;
        state.faults.planned.retain_mut(|planned| {
            if planned.call.is_none_or(|planned| planned == call) {
                planned.countdown = planned.countdown.map(|countdown| countdown - 1);
                if planned.countdown.is_none_or(|countdown| countdown == 0) {
                    failure = Some(planned.failure);
                }
            }
            planned.countdown != Some(0)
        });
        state.counts.failures += u64::from(failure.is_some());
        state.counts.calls += 1;
        let number = state.counts.calls;
        state.in_flight.insert(number, InFlight { call, effect, failure });
        let cut = state.faults.power_cut_at == Some(number);
        drop(state);
        self.complete_later(number);
        cut
    }

    fn complete_later(&self, number: u64) {
        let latency = self.state.borrow().faults.latency.clone().unwrap_or(LATENCY_DEFAULT);
        let state = self.state.clone();
        let time = self.executor.now() + self.executor.random.duration(latency);
        self.executor.call_at(time, move || {
            let state = &mut *state.borrow_mut();
            if let Some(stalled) = &mut state.faults.stalled {
                stalled.push(number);
            } else if let Some(InFlight { effect, failure, .. }) = state.in_flight.remove(&number) {
                effect(&mut state.volume, failure);
            }
        });
    }

    /// Each call in flight is done, not done or, if it is a write, half done.
    pub(crate) fn interrupt(&self) {
        let (state, random) = (&mut *self.state.borrow_mut(), &self.executor.random);
        for InFlight { call, effect, failure } in take(&mut state.in_flight).into_values() {
            if call == Call::Write && random.one_in(3) {
                effect(&mut state.volume, Some(Failure::Short));
            } else if random.one_in(2) {
                effect(&mut state.volume, failure);
            }
        }
    }

    pub(crate) fn lose_power(&self) {
        self.state.borrow_mut().volume.lose_power(&self.executor.random);
    }
}
