//! Requests from this control core to others. Every one of them may be repeated safely.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::{Cluster, Member, NodeId};

use crate::transport::{Channel, Connection, Identity, TransportError, dial_peer};

/// For a request that involves no third node.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Calls<E: Env> {
    env: E,
    identity: Identity,
    /// A call takes its connection out, so one that is cut short never leaves a late reply behind.
    idle: RefCell<BTreeMap<NodeId, Connection<Channel<E>>>>,
}

impl<E: Env> Calls<E> {
    pub(super) fn new(env: E, identity: Identity) -> Self {
        Self { env, identity, idle: RefCell::default() }
    }

    pub(super) fn forget_all_but(&self, cluster: &Cluster) {
        self.idle.borrow_mut().retain(|&node, _| cluster.member(node).is_some());
    }

    /// The bytes that it takes are added to `meter`.
    pub(super) async fn call(
        &self,
        member: &Member,
        request: &ControlRequest,
        timeout: Duration,
        meter: &Cell<u64>,
    ) -> Result<ControlReply, TransportError> {
        let exchange = async |mut connection: Connection<Channel<E>>| {
            let reply = connection.call(request, meter).await?;
            self.idle.borrow_mut().insert(member.id, connection);
            Ok(reply)
        };
        let call = async {
            // An idle connection may have died unnoticed, so its failure proves nothing.
            let idle = self.idle.borrow_mut().remove(&member.id);
            if let Some(connection) = idle
                && let Ok(reply) = exchange(connection).await
            {
                return Ok(reply);
            }
            exchange(dial_peer(&self.env, &self.identity, member, None).await?.0).await
        };
        self.env.before(self.env.now() + timeout, call).await.ok_or(TransportError::TimedOut)?
    }
}
