//! Which versions of a key a read may return.
//!
//! Writes are numbered in the order that they begin. A read's *floor* is the highest-numbered
//! write to its key that was acknowledged before the read began. The read is stale if it returns
//! nothing, or a write that was acknowledged before the floor write began. A lower write that was
//! still in flight then may have been applied after it, and one of unknown outcome may be applied
//! at any time, so neither is stale.
//!
//! Nearly every write ends before the next to its key begins, and needs no record. Only the
//! exceptions are kept, and only while they can matter, so memory does not grow with the run.

use std::collections::HashMap;

use ahash::RandomState;

/// Fewer exceptions than this are not worth a sweep.
const SWEEP_MIN: usize = 1 << 14;
/// Past this many exceptions, refusals are forgotten: a dead server causes them without end.
const REFUSALS_KEPT_MAX: usize = 1 << 20;

/// A write's number in this run. `BEFORE_RUN` stands for all that other runs wrote.
pub(crate) type Sequence = u64;
pub(crate) const BEFORE_RUN: Sequence = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteEnd {
    Acknowledged,
    Refused,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Fresh,
    Stale,
    /// The server said that this write was not applied.
    Refused,
}

/// What was known when a read began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadStart {
    floor: Sequence,
    generation: usize,
}

enum Exception {
    /// In flight, or of unknown outcome.
    Open,
    Refused,
    /// Writes to `key` up to `until` began before this one was acknowledged. It is `obsolete` once
    /// a sweep has seen the key's floor above that.
    Overlapped {
        key: u64,
        until: Sequence,
        obsolete: bool,
    },
}

pub(crate) struct History {
    /// For each key, its floor and its latest write.
    keys: Vec<[Sequence; 2]>,
    latest: Sequence,
    exceptions: HashMap<Sequence, Exception, RandomState>,
    sweep_at: usize,
    /// Reads in flight, by whether they began before or after the last sweep.
    reads: [usize; 2],
    generation: usize,
}

impl History {
    /// `None` if there is not the memory for so many keys.
    pub(crate) fn new(keys: u64) -> Option<Self> {
        Some(Self {
            keys: bytemuck::allocation::try_zeroed_vec(keys as usize).ok()?,
            latest: BEFORE_RUN,
            exceptions: HashMap::with_hasher(RandomState::with_seeds(1, 2, 3, 4)),
            sweep_at: SWEEP_MIN,
            reads: [0; 2],
            generation: 0,
        })
    }

    pub(crate) fn begin_write(&mut self, key: u64) -> Sequence {
        self.latest += 1;
        let [_, latest] = &mut self.keys[key as usize];
        *latest = self.latest;
        self.exceptions.insert(self.latest, Exception::Open);
        self.latest
    }

    pub(crate) fn end_write(&mut self, key: u64, write: Sequence, end: WriteEnd) {
        let [floor, latest] = &mut self.keys[key as usize];
        let exception = match end {
            WriteEnd::Unknown => return,
            WriteEnd::Refused => {
                (self.exceptions.len() < REFUSALS_KEPT_MAX).then_some(Exception::Refused)
            }
            WriteEnd::Acknowledged => {
                *floor = write.max(*floor);
                let overlapped = Exception::Overlapped { key, until: *latest, obsolete: false };
                (*latest > write).then_some(overlapped)
            }
        };
        match exception {
            Some(exception) => self.exceptions.insert(write, exception),
            None => self.exceptions.remove(&write),
        };
        if self.exceptions.len() >= self.sweep_at && self.reads[1 - self.generation] == 0 {
            self.sweep();
        }
    }

    pub(crate) fn begin_read(&mut self, key: u64) -> ReadStart {
        self.reads[self.generation] += 1;
        // A run that only reads is spared a cache miss for each request.
        let floor = if self.latest == BEFORE_RUN { BEFORE_RUN } else { self.keys[key as usize][0] };
        ReadStart { floor, generation: self.generation }
    }

    /// Every read ends here, with or without an answer to judge.
    pub(crate) fn end_read(&mut self, start: ReadStart) {
        self.reads[start.generation] -= 1;
    }

    /// Judges a read that returned `write`. An absent key counts as `BEFORE_RUN`, and so does a
    /// number that this run has not reached.
    pub(crate) fn judge(&self, start: ReadStart, write: Sequence) -> Verdict {
        let write = if write <= self.latest { write } else { BEFORE_RUN };
        match self.exceptions.get(&write) {
            Some(Exception::Refused) => Verdict::Refused,
            Some(Exception::Open) => Verdict::Fresh,
            Some(Exception::Overlapped { until, .. }) if *until >= start.floor => Verdict::Fresh,
            _ if write >= start.floor => Verdict::Fresh,
            _ => Verdict::Stale,
        }
    }

    /// Reads that began before the last sweep have ended, so what it marked can go.
    fn sweep(&mut self) {
        let mut live = 0;
        self.exceptions.retain(|_, exception| match exception {
            Exception::Overlapped { obsolete: true, .. } => false,
            Exception::Overlapped { key, until, obsolete } => {
                let [floor, _] = self.keys[*key as usize];
                *obsolete = floor > *until;
                live += usize::from(!*obsolete);
                true
            }
            Exception::Open | Exception::Refused => {
                live += 1;
                true
            }
        });
        self.generation = 1 - self.generation;
        self.sweep_at = self.exceptions.len() + live.max(SWEEP_MIN);
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::Verdict::{Fresh, Stale};
    use super::WriteEnd::{Acknowledged, Refused, Unknown};
    use super::*;

    fn write(history: &mut History, end: WriteEnd) -> Sequence {
        let write = history.begin_write(0);
        history.end_write(0, write, end);
        write
    }

    fn verdicts<const N: usize>(history: &mut History, writes: [Sequence; N]) -> [Verdict; N] {
        let start = history.begin_read(0);
        history.end_read(start);
        writes.map(|write| history.judge(start, write))
    }

    #[test]
    fn anything_before_an_acknowledged_write_is_stale() {
        let history = &mut History::new(1).unwrap();
        assert_eq!(verdicts(history, [BEFORE_RUN, 99]), [Fresh, Fresh]);
        let [old, new] = [write(history, Acknowledged), write(history, Acknowledged)];
        assert_eq!(verdicts(history, [BEFORE_RUN, 99, old, new]), [Stale, Stale, Stale, Fresh]);
    }

    #[test]
    fn an_unknown_write_may_appear_late_and_a_refused_one_never() {
        let history = &mut History::new(1).unwrap();
        let writes = [Unknown, Acknowledged, Refused, Unknown].map(|end| write(history, end));
        assert_eq!(verdicts(history, writes), [Fresh, Fresh, Verdict::Refused, Fresh]);
    }

    /// Two writes to key 0 that are in flight together.
    fn overlap(history: &mut History) -> [Sequence; 2] {
        let first = history.begin_write(0);
        let second = write(history, Acknowledged);
        history.end_write(0, first, Acknowledged);
        [first, second]
    }

    #[test]
    fn either_of_two_concurrent_writes_may_win_until_a_third_follows() {
        let history = &mut History::new(1).unwrap();
        let both = overlap(history);
        assert_eq!(verdicts(history, both), [Fresh, Fresh]);
        write(history, Acknowledged);
        assert_eq!(verdicts(history, both), [Stale, Stale]);
    }

    #[test]
    fn sweeps_bound_memory_and_spare_what_a_slow_read_may_return() {
        let history = &mut History::new(1).unwrap();
        let [first, _] = overlap(history);
        let slow = history.begin_read(0);
        for round in 0..20 * SWEEP_MIN {
            overlap(history);
            if round == 4 * SWEEP_MIN {
                assert_eq!(history.judge(slow, first), Fresh);
                history.end_read(slow);
            }
        }
        assert!(history.exceptions.len() <= 3 * SWEEP_MIN, "{}", history.exceptions.len());
    }

    #[test]
    fn verdicts_match_the_definition_on_random_histories() {
        struct Write {
            key: u64,
            began: u32,
            acknowledged: u32,
        }
        let mut stale = 0;
        for seed in 0..200 {
            let mut random = SmallRng::seed_from_u64(seed);
            let mut history = History::new(2).unwrap();
            let (mut writes, mut open, mut reads) = (Vec::new(), Vec::new(), Vec::new());
            for time in 0..200 {
                let key = random.random_range(0..2);
                match random.random_range(0..9) {
                    0..2 => {
                        open.push(history.begin_write(key));
                        writes.push(Write { key, began: time, acknowledged: u32::MAX });
                    }
                    2..5 if !open.is_empty() => {
                        let number = open.swap_remove(random.random_range(0..open.len()));
                        let write = &mut writes[number as usize - 1];
                        let end = if random.random_bool(0.1) { Unknown } else { Acknowledged };
                        history.end_write(write.key, number, end);
                        write.acknowledged = if end == Unknown { u32::MAX } else { time };
                    }
                    5 => reads.push((key, time, history.begin_read(key))),
                    6..8 if !reads.is_empty() => {
                        let (key, began, start) = reads.remove(random.random_range(0..reads.len()));
                        history.end_read(start);
                        let of_key = || (1..).zip(&writes).filter(|(_, write)| write.key == key);
                        for (number, seen) in of_key() {
                            let covered = of_key().any(|(_, later)| {
                                seen.acknowledged < later.began && later.acknowledged < began
                            });
                            assert_eq!(history.judge(start, number) == Stale, covered, "{seed}");
                            stale += usize::from(covered);
                        }
                    }
                    _ if history.reads[1 - history.generation] == 0 => history.sweep(),
                    _ => {}
                }
            }
        }
        assert!(stale > 1000, "{stale}");
    }
}
