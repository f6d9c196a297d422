//! What clients asked, when, and what they were told.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// Operations in the order of their calls.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct History {
    operations: Vec<Operation>,
    events: i64,
    /// By value.
    first_readers: BTreeMap<u64, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    pub client: usize,
    pub key: usize,
    pub action: Action,
    pub outcome: Outcome,
    /// Places in the order of all calls and returns, which has no ties.
    pub(crate) called: i64,
    pub(crate) returned: i64,
    pub(crate) times: [Duration; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Get,
    /// No two puts have the same value.
    Put(u64),
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Read(Option<u64>),
    /// A lookup of this term did not find the row.
    Unmatched(u64),
    Written,
    Refused,
    /// Also that of an operation that has not returned.
    Unknown,
}

impl History {
    /// Gives the number for [`History::finish`].
    pub fn call(&mut self, time: Duration, client: usize, key: usize, action: Action) -> usize {
        self.events += 1;
        let (called, returned, outcome) = (self.events, i64::MAX, Outcome::Unknown);
        let times = [time; 2];
        self.operations.push(Operation { client, key, action, outcome, called, returned, times });
        self.operations.len() - 1
    }

    pub fn finish(&mut self, time: Duration, number: usize, outcome: Outcome) {
        self.events += 1;
        let operation = &mut self.operations[number];
        (operation.returned, operation.outcome, operation.times[1]) = (self.events, outcome, time);
        if let Outcome::Read(Some(value)) = outcome {
            self.first_readers.entry(value).or_insert(number);
        }
    }

    pub fn operations(&self) -> &[Operation] {
        &self.operations
    }

    /// How many ended as done.
    pub fn successes(&self) -> usize {
        let done = |it: &&Operation| {
            matches!(it.outcome, Outcome::Read(_) | Outcome::Unmatched(_) | Outcome::Written)
        };
        self.operations.iter().filter(done).count()
    }

    /// The first operation to return having read what `write` put.
    pub fn first_reader(&self, write: &Operation) -> Option<&Operation> {
        let Action::Put(value) = write.action else { return None };
        self.first_readers.get(&value).map(|&number| &self.operations[number])
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { client, key, action, outcome, times: [called, returned], .. } = self;
        let (called, returned) = (called.as_secs_f64(), returned.as_secs_f64());
        write!(f, "{called:.6}..{returned:.6} client {client} key {key}: {action:?} -> {outcome:?}")
    }
}
