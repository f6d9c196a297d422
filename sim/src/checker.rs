//! Judges a history: each key must behave as one plain register that knows nothing of timestamps.
//!
//! An unknown write may take effect at any time after its call, or never. Left open, each one would
//! double the search, so unknown puts are narrowed in two ways that change no verdict. One that
//! nobody read is left out, as if it never took effect. One that was read must have taken effect
//! before its first reader returned. Unknown deletes stay open, and the workload keeps them few.

use std::collections::BTreeMap;
use std::fmt;

use porcupine_rs::Model;

use crate::calls::term_of;
use crate::{Action, History, Operation, Outcome};

/// How many operations before the first impossible read are shown.
const CONTEXT_OPERATIONS: usize = 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Violation {
    RefusedWriteWasRead {
        write: Box<Operation>,
        read: Box<Operation>,
    },
    /// The last operations on one key, up to the first read that no order explains.
    NotLinearizable(Vec<Operation>),
}

#[derive(Clone)]
struct Register;

#[derive(Clone, Debug)]
enum Access {
    Read(Option<u64>),
    Unmatched(u64),
    Write(Option<u64>),
}

impl Model for Register {
    type State = Option<u64>;
    type Op = Access;
    type Metadata = ();

    fn init() -> Option<u64> {
        None
    }

    fn step(&state: &Option<u64>, access: &Access) -> (bool, Option<u64>) {
        match *access {
            Access::Read(value) => (value == state, state),
            Access::Unmatched(term) => (state.map(term_of) != Some(term), state),
            Access::Write(value) => (true, value),
        }
    }
}

pub fn check(history: &History) -> Result<(), Violation> {
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    history.operations().iter().for_each(|it| by_key.entry(it.key).or_default().push(it));
    for operations in by_key.values() {
        for &write in operations.iter().filter(|it| it.outcome == Outcome::Refused) {
            if let Some(read) = history.first_reader(write) {
                let [write, read] = [write, read].map(|it| Box::new(it.clone()));
                return Err(Violation::RefusedWriteWasRead { write, read });
            }
        }
        // A miss names no value, so it may be the only sign of a put that is being left out.
        let is_unseen = |put: &&&Operation| {
            matches!(put.action, Action::Put(_)) && put.outcome == Outcome::Unknown
        };
        let is_excused = |miss: &Operation| {
            let mut unknown =
                operations.iter().filter(is_unseen).filter(|put| put.called < miss.returned);
            matches!(miss.outcome, Outcome::Unmatched(_))
                && unknown.any(|put| history.first_reader(put).is_none())
        };
        let accesses: Vec<_> =
            operations.iter().map(|it| access(history, it).filter(|_| !is_excused(it))).collect();
        // Leaving reads out can only help, so the first bad one can be found by bisection.
        let passes_with_reads_before = |end: usize| {
            let kept = accesses.iter().enumerate().filter_map(|(at, access)| {
                access.clone().filter(|it| at < end || matches!(it.op, Access::Write(_)))
            });
            porcupine_rs::check_operations(&kept.collect::<Vec<_>>())
        };
        if !passes_with_reads_before(operations.len()) {
            let ends = Vec::from_iter(1..=operations.len());
            let bad = ends.partition_point(|&end| passes_with_reads_before(end));
            let shown = &operations[bad.saturating_sub(CONTEXT_OPERATIONS)..=bad];
            return Err(Violation::NotLinearizable(shown.iter().copied().cloned().collect()));
        }
    }
    Ok(())
}

fn access(history: &History, operation: &Operation) -> Option<porcupine_rs::Operation<Register>> {
    let (op, return_time) = match (operation.action, operation.outcome) {
        (Action::Get, Outcome::Read(value)) => (Access::Read(value), operation.returned),
        (Action::Get, Outcome::Unmatched(term)) => (Access::Unmatched(term), operation.returned),
        (Action::Get, _) | (_, Outcome::Refused) => return None,
        (Action::Put(value), Outcome::Unknown) => {
            let read_by = history.first_reader(operation)?.returned;
            (Access::Write(Some(value)), read_by.max(operation.called + 1))
        }
        (Action::Delete, Outcome::Unknown) => (Access::Write(None), i64::MAX),
        (Action::Put(value), _) => (Access::Write(Some(value)), operation.returned),
        (Action::Delete, _) => (Access::Write(None), operation.returned),
    };
    let call_time = operation.called;
    Some(porcupine_rs::Operation { client_id: None, call_time, return_time, op, metadata: None })
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RefusedWriteWasRead { write, read } => {
                write!(f, "a refused write was read:\n  {write}\n  {read}")
            }
            Self::NotLinearizable(operations) => {
                f.write_str("no order of operations explains the last of these:")?;
                operations.iter().try_for_each(|operation| write!(f, "\n  {operation}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ringkv_sim_world::Random;

    use super::Action::{Delete, Get, Put};
    use super::Outcome::{Read, Refused, Unknown, Written};
    use super::*;

    fn one_by_one(operations: &[(Action, Outcome)]) -> Result<(), Violation> {
        let mut history = History::default();
        for &(action, outcome) in operations {
            let number = history.call(Duration::ZERO, 0, 0, action);
            history.finish(Duration::ZERO, number, outcome);
        }
        check(&history)
    }

    #[test]
    fn lost_stale_revived_and_invented_values_are_caught() {
        let (put, get) = (|value| (Put(value), Written), |value| (Get, Read(value)));
        assert!(one_by_one(&[put(1), get(None)]).is_err());
        assert!(one_by_one(&[put(1), put(2), get(Some(1))]).is_err());
        assert!(one_by_one(&[put(1), (Delete, Written), get(Some(1))]).is_err());
        assert!(one_by_one(&[put(1), (Delete, Refused), get(None)]).is_err());
        assert!(one_by_one(&[get(Some(9))]).is_err());
        let refused = one_by_one(&[(Put(1), Refused), get(Some(1))]);
        assert!(matches!(refused, Err(Violation::RefusedWriteWasRead { .. })));
    }

    #[test]
    fn an_unknown_write_takes_effect_late_or_never_but_only_once() {
        let late = [(Put(1), Unknown), (Put(2), Written), (Get, Read(Some(2)))];
        assert_eq!(one_by_one(&late), Ok(()));
        let appeared = [&late[..], &[(Get, Read(Some(1)))]].concat();
        assert_eq!(one_by_one(&appeared), Ok(()));
        assert!(one_by_one(&[&appeared[..], &[(Get, Read(Some(2)))]].concat()).is_err());
    }

    #[test]
    fn narrowing_unknown_puts_changes_no_verdict() {
        let mut verdicts = [0; 2];
        for random in (0..3000).map(Random::new) {
            let history = random_history(&random);
            let open = history.operations().iter().map(|operation| {
                let done = Operation { outcome: Written, ..operation.clone() };
                match operation.outcome {
                    Unknown => access(&history, &Operation { returned: i64::MAX, ..done }),
                    _ => access(&history, operation),
                }
            });
            let verdict = porcupine_rs::check_operations(&Vec::from_iter(open.flatten()));
            assert_eq!(check(&history).is_ok(), verdict, "{history:?}");
            verdicts[usize::from(verdict)] += 1;
        }
        assert!(verdicts.iter().all(|&count| count > 500), "{verdicts:?}");
    }

    fn random_history(random: &Random) -> History {
        let (mut history, mut open, mut values) = (History::default(), Vec::new(), vec![None]);
        for value in 0..8 {
            let action = *random.pick(&[Get, Get, Put(value), Put(value), Delete]);
            values.extend((action == Put(value)).then_some(Some(value)));
            open.push((history.call(Duration::ZERO, 0, 0, action), action));
            while !open.is_empty() && !random.one_in(3) {
                let (number, action) = open.swap_remove(random.within(0..=open.len() - 1));
                let outcome = match action {
                    Get => Read(*random.pick(&values)),
                    _ => *random.pick(&[Written, Unknown]),
                };
                history.finish(Duration::ZERO, number, outcome);
            }
        }
        history
    }
}
