//! Gives each write a value of its own, and says what each answer amounts to.

use std::time::Duration;

use crate::driver::Answer;
use crate::history::{BEFORE_RUN, History, ReadStart, Sequence, Verdict, WriteEnd};
use crate::value::{Key, Value};

/// A request in flight. Its driver hands it back with the answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(crate) key: u64,
    /// What its latency is counted from.
    pub(crate) due: Duration,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Read(ReadStart),
    ReadAbsent,
    Write(Sequence),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Finding<'a> {
    Written,
    RightValue,
    Miss,
    StaleValue,
    /// Nothing was found, after a write was acknowledged.
    StaleMiss,
    WrongValue(&'static str),
    ReadError(&'a str),
    RefusedWrite(&'a str),
    UnknownWrite(&'a str),
}

pub(crate) struct Checker {
    history: History,
    /// A write's version is this plus its number. It is the start of the run in nanoseconds,
    /// which pass faster than writes, so no two runs in a row share a version.
    first_version: u64,
    value_bytes: usize,
}

impl Ticket {
    pub(crate) fn key(self) -> Key {
        match self.kind {
            Kind::ReadAbsent => Key::Absent(self.key),
            Kind::Read(_) | Kind::Write(_) => Key::Stored(self.key),
        }
    }
}

impl Finding<'_> {
    /// Whether the server gave no answer to judge.
    pub(crate) fn is_error(self) -> bool {
        matches!(self, Self::ReadError(_) | Self::RefusedWrite(_) | Self::UnknownWrite(_))
    }
}

impl Checker {
    pub(crate) fn new(history: History, first_version: u64, value_bytes: usize) -> Self {
        Self { history, first_version, value_bytes }
    }

    pub(crate) fn begin_read(&mut self, key: Key, due: Duration) -> Ticket {
        match key {
            Key::Stored(key) => Ticket { key, due, kind: Kind::Read(self.history.begin_read(key)) },
            Key::Absent(key) => Ticket { key, due, kind: Kind::ReadAbsent },
        }
    }

    pub(crate) fn begin_write(&mut self, key: u64, due: Duration) -> (Ticket, Value) {
        let write = self.history.begin_write(key);
        let value = Value { key, version: self.first_version + write, bytes: self.value_bytes };
        (Ticket { key, due, kind: Kind::Write(write) }, value)
    }

    pub(crate) fn end<'a>(&mut self, ticket: Ticket, answer: Answer<'a>) -> Finding<'a> {
        if let Kind::Read(start) = ticket.kind {
            self.history.end_read(start);
        }
        match (ticket.kind, answer) {
            (Kind::Write(write), answer) => {
                let (end, finding) = match answer {
                    Answer::Done => (WriteEnd::Acknowledged, Finding::Written),
                    Answer::Refused(why) => (WriteEnd::Refused, Finding::RefusedWrite(why)),
                    Answer::Unknown(why) => (WriteEnd::Unknown, Finding::UnknownWrite(why)),
                    Answer::Found(_) | Answer::Absent => {
                        (WriteEnd::Unknown, Finding::UnknownWrite("answered as if it were a read"))
                    }
                };
                self.history.end_write(ticket.key, write, end);
                finding
            }
            (_, Answer::Refused(why) | Answer::Unknown(why)) => Finding::ReadError(why),
            (_, Answer::Done) => Finding::ReadError("answered as if it were a write"),
            (Kind::ReadAbsent, Answer::Absent) => Finding::Miss,
            (Kind::ReadAbsent, Answer::Found(_)) => Finding::WrongValue("it was never written"),
            (Kind::Read(start), Answer::Absent) => match self.history.judge(start, BEFORE_RUN) {
                Verdict::Fresh => Finding::Miss,
                _ => Finding::StaleMiss,
            },
            (Kind::Read(start), Answer::Found(bytes)) => {
                let Some(version) = Value::version_in(bytes, ticket.key) else {
                    return Finding::WrongValue("no run wrote these bytes to this key");
                };
                match self.history.judge(start, version.saturating_sub(self.first_version)) {
                    Verdict::Fresh => Finding::RightValue,
                    Verdict::Stale => Finding::StaleValue,
                    Verdict::Refused => Finding::WrongValue("its write was refused"),
                }
            }
        }
    }
}
