//! What a node's cores send each other. None of it is on the path of a get or a write.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_channel::{Sender, bounded};
use ringkv_engine::{Losses, ShardHome};
use ringkv_env::Core;
use ringkv_wire::message::{Admin, Answer, Failure};
use ringkv_wire::peer::Stream;
use ringkv_wire::repair::{RepairReply, RepairRequest, Scope};
use ringkv_wire::status::{Health, NodeReport};
use ringkv_wire::vitals::ShardVitals;
use ringkv_wire::{Cut, Epoch, Name, NodeId, TableId, Tokens};

use crate::clocks::Clocks;
use crate::floors::Floors;
use crate::transport::{Bearer, Detached, Identity};
use crate::view::View;

pub(crate) type EngineResult<T = ()> = Result<T, ringkv_engine::Error>;

/// In a node's directory.
pub(crate) const HINTS_DIR: &str = "hints";

/// `D` is a connection on its way between cores.
pub(crate) enum ToShard<D> {
    /// The first message, sent once. The answer says whether the last run ended in a crash.
    Open(Box<Opening>, ReplyTo<EngineResult<bool>>),
    Install(Arc<View>, ReplyTo<()>),
    Serve(Service, Detached<D>),
    Report(ReplyTo<NodeReport>),
    Vitals(ReplyTo<ShardVitals>),
    Pulse(Arc<Outlook>, ReplyTo<Needs>),
    Duty(Duty),
    /// The last message.
    Close(ReplyTo<EngineResult>),
}

/// Work that takes a while.
pub(crate) enum Duty {
    Flush(ReplyTo<EngineResult>),
    Compact(ReplyTo<EngineResult>),
    /// Answered once the writes that were accepted under the last floors have settled.
    RaiseFloors(Floors, ReplyTo<EngineResult>),
    Repair(Scope, RepairRequest, ReplyTo<Result<RepairReply, Failure>>),
    /// Takes in one page from another node.
    Stream(Intake, ReplyTo<Result<Streamed, Failure>>),
    /// Deletes the rows of these tokens that the view says are being released.
    Release(Arc<[Tokens]>, ReplyTo<EngineResult>),
    SweepIndexes(Vec<Tokens>, ReplyTo<EngineResult>),
    IsolateDamage(ReplyTo<EngineResult<Losses>>),
    /// With `None`, what is still lost is given up for good.
    MarkHealed(Losses, Option<Arc<Unhealed>>, ReplyTo<EngineResult>),
}

/// What no other replica could make up for.
#[derive(Default)]
pub(crate) struct Unhealed {
    pub(crate) tokens: Vec<Tokens>,
    pub(crate) tables: Vec<(TableId, Tokens)>,
}

pub(crate) struct Intake {
    pub(crate) placement_epoch: Epoch,
    pub(crate) source: NodeId,
    /// All of it lies in the shard that is asked.
    pub(crate) stream: Stream,
}

pub(crate) struct Streamed {
    pub(crate) reached: Cut,
    pub(crate) bytes: u64,
}

/// What gossip has found. A shard routes by its last copy, and never waits for the next.
pub(crate) struct Outlook {
    /// In the order of the members.
    pub(crate) healths: Vec<(NodeId, Health)>,
    pub(crate) clocks: Clocks,
}

/// What a shard wants done. `missed` is said once.
#[derive(Default)]
pub(crate) struct Needs {
    /// The nodes that it holds hints for.
    pub(crate) owed: BTreeSet<NodeId>,
    /// The nodes that lack a write of which it has no hint.
    pub(crate) missed: BTreeSet<NodeId>,
    pub(crate) holds_sloppy_hints: bool,
    pub(crate) is_damaged: bool,
}

pub(crate) struct Opening {
    pub(crate) home: ShardHome,
    pub(crate) identity: Identity,
    pub(crate) datacenter: Name,
    pub(crate) view: Arc<View>,
    pub(crate) floors: Floors,
    pub(crate) clocks: Clocks,
    /// Its share of those that the last run left.
    pub(crate) hint_files: Vec<String>,
    pub(crate) http_address: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Service {
    Client(Bearer),
    Replication,
    Http,
}

pub(crate) enum ToControl {
    Admin {
        command: Admin,
        deadline: Duration,
        reply: ReplyTo<Answer>,
    },
    /// A request came from another epoch, so this node or another has some catching up to do.
    EpochsDiffer,
}

pub(crate) struct ReplyTo<T>(Sender<T>);

impl<T> ReplyTo<T> {
    pub(crate) fn send(self, value: T) {
        // The asker may have given up.
        let _ = self.0.try_send(value);
    }
}

/// Sends a message that carries a reply address, and waits. `None` if that core has stopped.
pub(crate) async fn ask<M, T>(
    core: &impl Core,
    mailbox: &Sender<M>,
    message: impl FnOnce(ReplyTo<T>) -> M,
) -> Option<T> {
    let (reply_to, reply) = bounded(1);
    core.cross_core(mailbox.send(message(ReplyTo(reply_to)))).await.ok()?;
    core.cross_core(reply.recv()).await.ok()
}

/// Refuses further messages and drops those still waiting, which tells their senders.
pub(crate) fn close<M>(inbox: &async_channel::Receiver<M>) {
    inbox.close();
    while inbox.try_recv().is_ok() {}
}
