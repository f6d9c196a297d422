//! What a node's cores send each other. None of it is on the path of a get or a write.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_channel::{Sender, bounded};
use ringkv_engine::ShardHome;
use ringkv_env::Core;
use ringkv_wire::message::{Admin, Answer, NodeReport};

use crate::transport::Identity;
use crate::view::View;

pub(crate) type EngineResult = Result<(), ringkv_engine::Error>;

/// `D` is a connection on its way between cores.
pub(crate) enum ToShard<D> {
    /// The first message, sent once.
    Open(Box<Opening>, ReplyTo<EngineResult>),
    Install(Arc<View>, ReplyTo<()>),
    Serve(Service, D),
    Report(ReplyTo<NodeReport>),
    Flush(ReplyTo<EngineResult>),
    Compact(ReplyTo<EngineResult>),
    /// The last message.
    Close(ReplyTo<EngineResult>),
}

pub(crate) struct Opening {
    pub(crate) home: ShardHome,
    pub(crate) identity: Identity,
    pub(crate) view: Arc<View>,
    pub(crate) http_address: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Service {
    Client,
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
