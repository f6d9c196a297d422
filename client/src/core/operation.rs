//! An unfinished operation: what it asks, and the attempts that are out for it.

use std::time::Duration;

use ringkv_wire::message::{self, Admin, Stamping};
use ringkv_wire::{
    DEFAULT_TABLE, Epoch, KeyRef, Kind, Level, NodeId, Row, RowFields, Slice, TableId, Timestamp,
    Token, encode_key, frame,
};
use smallvec::SmallVec;

use super::{Core, Now, Request};
use crate::{Error, ErrorKind, WriteOptions};

/// The id of an attempt's frame, which finds its operation without a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AttemptId(pub(super) u64);

impl AttemptId {
    pub(super) fn new(key: usize, serial: u32) -> Self {
        Self(u64::from(serial) << 32 | key as u64)
    }

    pub(super) fn key(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A request to one node that has not been answered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attempt {
    pub(super) id: AttemptId,
    pub(super) link: usize,
    pub(super) started_at: Duration,
    /// Where its frame ends in the link's stream. Until it is encoded it can be withdrawn.
    pub(super) stream_end: Option<u64>,
}

#[derive(Debug)]
pub(super) enum Work {
    Get {
        key: SmallVec<[u8; 64]>,
        level: Option<Level>,
        replica: Option<NodeId>,
        at_least: Timestamp,
    },
    Write(Write),
    Locate(Slice),
    Describe,
    Admin(Box<Admin>),
}

#[derive(Debug)]
pub(super) struct Write {
    pub(super) row: Row,
    pub(super) level: Option<Level>,
    /// Never `Repeated`, which is how `Fresh` is sent once an attempt may have been.
    pub(super) stamping: Stamping,
    /// The clock's count when the row was stamped.
    pub(super) clock_corrections: u32,
    pub(super) skew_refused: bool,
}

/// Whether the operation must see a new description of the cluster before it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refresh {
    NotAsked,
    /// Its attempts are `Describe` requests, which so get failover like any other.
    Wanted,
    Done,
}

/// An answer that rules out simply sending the same again. What follows from it depends on
/// whether any attempt was applied, so it is held until all have ended.
#[derive(Debug)]
pub(super) enum Objection {
    Stale { highest: Timestamp },
    ClockSkew,
    UnknownTable,
    Invalid,
}

pub(super) struct Operation<T> {
    pub(super) tag: T,
    pub(super) work: Work,
    /// `None` for the default table, to save an allocation.
    table: Option<Box<str>>,
    /// The table's number of replicas, once its name is resolved.
    pub(super) replicas: Option<u8>,
    pub(super) refresh: Refresh,
    pub(super) deadline: Duration,
    /// The node to ask before any other.
    pub(super) preferred: Option<NodeId>,

    pub(super) attempts: SmallVec<[Attempt; 1]>,
    /// An attempt that has ended may have changed something. This is never unset.
    pub(super) maybe_applied: bool,
    pub(super) objection: Option<Objection>,
    /// What a node last said against it.
    pub(super) cause: Option<Box<str>>,

    /// The nodes that declined it in this round: one bit each, by index modulo 64.
    pub(super) declined: u64,
    pub(super) rounds: u8,
    /// When the next round starts, if this one is over.
    pub(super) retry_at: Option<Duration>,
}

impl<T> Core<T> {
    /// Validates and copies a request. Its table id is a guess that [`Work::set_table`] can mend.
    pub(super) fn prepare(&mut self, now: Now, request: Request<'_>) -> Result<Work, Error> {
        let admin = |admin| Work::Admin(Box::new(admin));
        Ok(match request {
            Request::Get { key, options } => {
                let table = self.table_id(options.table);
                self.key_scratch.clear();
                encode_key(&mut self.key_scratch, table, key, options.sort)?;
                let key = SmallVec::from_slice(&self.key_scratch);
                if options.replica.is_some() && options.min_timestamp.is_some() {
                    let message = "a read of one replica's copy takes no minimum timestamp";
                    return Err(Error::new(ErrorKind::Invalid, message));
                }
                let at_least = options.min_timestamp.unwrap_or_default();
                Work::Get { key, level: options.level, replica: options.replica, at_least }
            }
            Request::Put { key, value, options } => {
                self.prepare_write(now, key, Kind::Value, value, options)?
            }
            Request::Delete { key, options } => {
                self.prepare_write(now, key, Kind::Tombstone, &[], options)?
            }
            Request::Locate { key, .. } => {
                encode_key(&mut Vec::new(), TableId::default(), key, &[])?;
                Work::Locate(Token::of(key).slice())
            }
            Request::Describe => Work::Describe,
            Request::Status => admin(Admin::Status),
            Request::CreateTable(spec) => {
                spec.validate().map_err(|message| Error::new(ErrorKind::Invalid, message))?;
                admin(Admin::CreateTable(spec.clone()))
            }
            Request::DropTable(name) => {
                let spec = ringkv_wire::TableSpec::new(name);
                spec.validate().map_err(|message| Error::new(ErrorKind::Invalid, message))?;
                admin(Admin::DropTable { name: spec.name })
            }
            Request::Flush(_) => admin(Admin::Flush),
            Request::Compact(_) => admin(Admin::Compact),
            Request::Repair(_) => admin(Admin::Repair),
        })
    }

    fn prepare_write(
        &mut self,
        now: Now,
        key: &[u8],
        kind: Kind,
        value: &[u8],
        options: WriteOptions<'_>,
    ) -> Result<Work, Error> {
        let WriteOptions { table, sort, level, timestamp } = options;
        let (timestamp, stamping) = match timestamp {
            Some(timestamp) => (timestamp, Stamping::Caller),
            None => (self.clock.stamp(now.wall), Stamping::Fresh),
        };
        let table = self.table_id(table);
        let fields = RowFields { table, key, sort, timestamp, kind, value, ..Default::default() };
        Ok(Work::Write(Write {
            row: fields.encode()?,
            level,
            stamping,
            clock_corrections: self.clock.corrections,
            skew_refused: false,
        }))
    }

    fn table_id(&self, name: &str) -> TableId {
        let known = self.topology.as_ref().and_then(|topology| topology.table(name));
        known.map_or_else(TableId::default, |(id, _)| id)
    }
}

impl Work {
    /// What it counts against the queue's limit.
    pub(super) fn bytes(&self) -> usize {
        self.body().len()
    }

    pub(super) fn body(&self) -> &[u8] {
        match self {
            Self::Get { key, .. } => key,
            Self::Write(write) => write.row.view().bytes(),
            Self::Locate(_) | Self::Describe | Self::Admin(_) => &[],
        }
    }

    pub(super) fn key(&self) -> Option<KeyRef<'_>> {
        KeyRef::parse_prefix(self.body()).ok()
    }

    pub(super) fn set_table(&mut self, table: TableId) {
        const VALID: &str = "it was valid under the other table id";
        let Some(old) = self.key().filter(|key| key.table() != table) else { return };
        let (key, sort) = (old.partition().to_vec(), old.sort().to_vec());
        match self {
            Self::Get { key: encoded, .. } => {
                let mut out = Vec::new();
                encode_key(&mut out, table, &key, &sort).expect(VALID);
                *encoded = out.into();
            }
            Self::Write(write) => {
                let row = write.row.view();
                let (timestamp, kind, value) = (row.timestamp(), row.kind(), row.value());
                let fields = RowFields { table, timestamp, kind, value, ..Default::default() };
                write.row = RowFields { key: &key, sort: &sort, ..fields }.encode().expect(VALID);
                // The check that raised it looked at another table.
                if write.stamping == Stamping::Raised {
                    write.stamping = Stamping::Fresh;
                }
            }
            Self::Locate(_) | Self::Describe | Self::Admin(_) => {}
        }
    }

    /// It cannot be repeated safely: a second one would be judged against the first one's result.
    pub(super) fn is_table_change(&self) -> bool {
        matches!(self, Self::Admin(admin)
            if matches!(**admin, Admin::CreateTable(_) | Admin::DropTable { .. }))
    }

    /// It acts on the node asked, so no other will do.
    pub(super) fn is_for_one_node(&self) -> bool {
        matches!(self, Self::Admin(admin) if matches!(**admin, Admin::Flush | Admin::Compact | Admin::Repair))
    }
}

impl<T> Operation<T> {
    pub(super) fn new(tag: T, work: Work, request: Request<'_>, deadline: Duration) -> Self {
        let (table, preferred) = match request {
            Request::Get { options, .. } => (options.table, options.replica),
            Request::Put { options, .. } | Request::Delete { options, .. } => (options.table, None),
            Request::Locate { table, .. } => (table, None),
            Request::Flush(node) | Request::Compact(node) | Request::Repair(node) => {
                (DEFAULT_TABLE, Some(node))
            }
            _ => (DEFAULT_TABLE, None),
        };
        let refresh = match work {
            Work::Locate(_) | Work::Describe => Refresh::Wanted,
            _ => Refresh::NotAsked,
        };
        Self {
            tag,
            work,
            table: (table != DEFAULT_TABLE).then(|| table.into()),
            replicas: None,
            refresh,
            deadline,
            preferred,
            attempts: SmallVec::new(),
            maybe_applied: false,
            objection: None,
            cause: None,
            declined: 0,
            rounds: 0,
            retry_at: None,
        }
    }

    pub(super) fn table(&self) -> &str {
        self.table.as_deref().unwrap_or(DEFAULT_TABLE)
    }

    /// Whether its attempts, as it now makes them, change what callers can see.
    pub(super) fn is_change(&self) -> bool {
        self.refresh != Refresh::Wanted
            && (matches!(self.work, Work::Write(_)) || self.work.is_table_change())
    }

    /// Whether any attempt, ended or not, may change or have changed something.
    pub(super) fn may_be_applied(&self) -> bool {
        self.maybe_applied
            || self.is_change() && self.attempts.iter().any(|attempt| attempt.stream_end.is_some())
    }

    /// Appends the frame of an attempt that does not count as encoded yet.
    pub(super) fn encode(&self, out: &mut Vec<u8>, id: AttemptId, epoch: Epoch, now: Duration) {
        use message::Operation as Wire;
        let operation = match &self.work {
            _ if self.refresh == Refresh::Wanted => Wire::Describe,
            Work::Locate(_) | Work::Describe => Wire::Describe,
            &Work::Get { replica: Some(replica), .. } => Wire::GetFrom { replica },
            &Work::Get { level, at_least, .. } => Wire::Get { level, at_least },
            &Work::Write(Write { level, stamping, .. }) => match stamping {
                Stamping::Fresh if self.may_be_applied() => {
                    Wire::Write { level, stamping: Stamping::Repeated }
                }
                _ => Wire::Write { level, stamping },
            },
            Work::Admin(admin) => Wire::Admin(admin.clone()),
        };
        let body = if operation == Wire::Describe { &[] } else { self.work.body() };
        // The node stops a little early, so that its account of what went wrong arrives in time.
        let left_ms = self.deadline.saturating_sub(now).as_millis() as u32;
        let timeout_ms = (left_ms - left_ms / 16).max(1);
        frame::encode(out, id.0, &message::Request { epoch, timeout_ms, operation }, body);
    }
}
