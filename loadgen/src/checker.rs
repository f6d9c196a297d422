//! Gives each write a value of its own, and says what each answer amounts to.

use std::time::Duration;

use ringkv_client::limits::PAGE_BYTES;
use ringkv_client::{Entry, Page};

use crate::answer::Answer;
use crate::history::{BEFORE_RUN, History, ReadStart, Sequence, Verdict, WriteEnd};
use crate::layout::Layout;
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
    /// Of so many rows.
    Scan(u32),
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
    layout: Layout,
}

impl Ticket {
    pub(crate) fn key(self) -> Key {
        match self.kind {
            Kind::ReadAbsent => Key::Absent(self.key),
            Kind::Read(_) | Kind::Scan(_) | Kind::Write(_) => Key::Stored(self.key),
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
    pub(crate) fn new(
        history: History,
        first_version: u64,
        value_bytes: usize,
        layout: Layout,
    ) -> Self {
        Self { history, first_version, value_bytes, layout }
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

    /// Every value is checked, and their order, but not how new they are.
    fn judge_page(&self, from: u64, limit: usize, page: &Page) -> Finding<'static> {
        let key_of = |entry: &Entry| {
            let key = Key::number_in(entry.sort())
                .filter(|&key| self.layout.partition(key) == self.layout.partition(from))?;
            Value::version_in(&entry.value, key).map(|_| key)
        };
        let Some(keys) = page.entries.iter().map(key_of).collect::<Option<Vec<_>>>() else {
            return Finding::WrongValue("a scan from it gave a row that no run wrote there");
        };
        if keys.len() > limit
            || !keys.is_sorted_by(|a, b| if self.layout.scans_backwards() { a > b } else { a < b })
        {
            return Finding::WrongValue("a scan from it gave too many rows, or rows out of order");
        }
        let is_full =
            page.entries.iter().map(|entry| entry.value.len()).sum::<usize>() > PAGE_BYTES / 2;
        let mut expected =
            self.layout.scanned(from).take(if is_full { keys.len() } else { limit }).enumerate();
        if expected.all(|(at, key)| keys.get(at) == Some(&key)) {
            Finding::RightValue
        } else {
            Finding::Miss
        }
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
                    Answer::Found(_) | Answer::Absent | Answer::Page(_) => {
                        (WriteEnd::Unknown, Finding::UnknownWrite("answered as if it were a read"))
                    }
                };
                self.history.end_write(ticket.key, write, end);
                finding
            }
            (_, Answer::Refused(why) | Answer::Unknown(why)) => Finding::ReadError(why),
            (_, Answer::Done) => Finding::ReadError("answered as if it were a write"),
            (Kind::Scan(limit), Answer::Page(page)) => {
                self.judge_page(ticket.key, limit as usize, page)
            }
            (Kind::Scan(_), _) | (_, Answer::Page(_)) => {
                Finding::ReadError("answered as another kind of read")
            }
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
