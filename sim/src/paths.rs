//! Counts of the rare things that a run went through, so that none goes untested unnoticed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use ringkv_wire::frame::{self, Decoded, Head};
use ringkv_wire::handshake::{self, Greeting, Hello};
use ringkv_wire::limits::FRAME_BYTES_MAX;
use ringkv_wire::message::{Answer, FailureKind, Operation, Reply, Request, Stamping, Target};

macro_rules! paths {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Path {
            $($(#[$doc])* $name,)*
        }

        impl Path {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

paths! {
    /// A check found a higher timestamp.
    Stale,
    /// A write went out again, stamped above what the check found.
    Restamp,
    ClockCorrection,
    /// A write went out again after an attempt that may have been applied.
    Retry,
    NodeUnavailable,
    NodeUnsure,
    RefusedRead,
    RefusedWrite,
    UnknownWrite,
    UnknownWriteWasRead,
    PowerCutOfAll,
    CleanStop,
    Scan,
    Lookup,
    Update,
    ShardCountChanged,
    DiskCallFailed,
    FlushDone,
    CompactionDone,
    StandInCounted,
    HintDelivered,
    RowRepaired,
    DeletePurged,
    /// A node's clock disagreed with its peers', and it declined to stamp.
    ClockDistrusted,
    /// A request met rotten bytes, which were later healed.
    DamageMet,
    NodeJoined,
    NodeDrained,
    NodeRemoved,
    NodeReplaced,
    AddressChanged,
    ReplicasAltered,
    MoveAborted,
    RowStreamed,
    SecondDatacenter,
}

pub(crate) type Counts = BTreeMap<Path, u64>;

/// Clones share their counts.
#[derive(Clone, Debug, Default)]
pub struct Paths(Rc<RefCell<Counts>>);

/// Reads along on a client's connection, so that the client needs no counters of its own.
#[derive(Default)]
pub(crate) struct Tap {
    sent: Stream,
    received: Stream,
}

#[derive(Default)]
struct Stream {
    bytes: Vec<u8>,
    opened: bool,
}

impl Paths {
    pub fn add(&self, path: Path, times: u64) {
        *self.0.borrow_mut().entry(path).or_default() += times;
    }

    pub(crate) fn counts(&self) -> Counts {
        self.0.borrow().clone()
    }

    pub fn count(&self, path: Path) -> u64 {
        self.0.borrow().get(&path).copied().unwrap_or_default()
    }
}

impl Tap {
    pub(crate) fn sent(&mut self, bytes: &[u8], paths: &Paths) {
        self.sent.feed::<Hello, Request>(bytes, paths, |request| match request.operation {
            Operation::Write { stamping: Stamping::Raised, .. } => Some(Path::Restamp),
            Operation::Write { stamping: Stamping::Repeated, .. } => Some(Path::Retry),
            Operation::Update { .. } => Some(Path::Update),
            Operation::Query { query, .. } if matches!(query.target, Target::Term { .. }) => {
                Some(Path::Lookup)
            }
            Operation::Query { .. } => Some(Path::Scan),
            _ => None,
        });
    }

    pub(crate) fn received(&mut self, bytes: &[u8], paths: &Paths) {
        self.received.feed::<Greeting, Reply>(bytes, paths, |reply| match reply.answer {
            Answer::Stale { .. } => Some(Path::Stale),
            Answer::ClockSkew { .. } => Some(Path::ClockCorrection),
            Answer::Failed(failure) => match failure.kind {
                _ if failure.message.contains("from its peers'") => Some(Path::ClockDistrusted),
                _ if failure.message.contains("is damaged") => Some(Path::DamageMet),
                FailureKind::Unavailable => Some(Path::NodeUnavailable),
                FailureKind::Unknown => Some(Path::NodeUnsure),
                _ => None,
            },
            _ => None,
        });
    }
}

impl Stream {
    /// It stops for good at a damaged frame, as the connection will.
    fn feed<Opening: Head, H: Head>(
        &mut self,
        bytes: &[u8],
        paths: &Paths,
        classify: impl Fn(H) -> Option<Path>,
    ) {
        self.bytes.extend_from_slice(bytes);
        let mut at = 0;
        if !self.opened {
            let opening = handshake::decode_opening::<Opening>(&self.bytes);
            let Ok(Decoded::Complete { bytes, .. }) = opening else { return };
            (self.opened, at) = (true, bytes);
        }
        while let Ok(Decoded::Complete { frame, bytes }) =
            frame::decode(&self.bytes[at..], FRAME_BYTES_MAX)
        {
            classify(frame.head).into_iter().for_each(|path| paths.add(path, 1));
            at += bytes;
        }
        self.bytes.drain(..at);
    }
}
