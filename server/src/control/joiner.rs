//! A new node's side of a join. It holds no data and serves nobody until it is a full member.

use std::cell::Cell;
use std::time::Duration;

use ringkv_env::Env;
use ringkv_wire::message::{Answer, FailureKind, Operation, Reply, Request};
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::{Cluster, Epoch, NodeId};

use super::calls::Calls;
use super::state::{StateFile, as_member};
use crate::transport::{Identity, TransportError, dial_client, dial_peer};
use crate::{Join, NodeError};

/// The node that was named may be starting at the same moment.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// Other joiners may be ahead in line.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
/// Short, because a sponsor that dies may leave this node a member that others wait for.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Learns the cluster that the `--join` address belongs to, and checks the secret against it.
pub(super) async fn discover<E: Env>(
    env: &E,
    node: NodeId,
    join: &Join,
) -> Result<Cluster, NodeError> {
    let deadline = env.now() + DISCOVERY_TIMEOUT;
    let attempt = async || {
        let (mut connection, welcome) = dial_client(env, join.address).await?;
        let describe = Request { epoch: Epoch(0), timeout_ms: 0, operation: Operation::Describe };
        let Reply { answer: Answer::Cluster(cluster), .. } =
            connection.call(&describe, &Cell::default()).await?
        else {
            return Err(TransportError::Closed);
        };
        let identity = Identity { cluster: cluster.id, node, secret: join.secret.clone() };
        let member = cluster.member(welcome.node).ok_or(TransportError::Closed)?;
        dial_peer(env, &identity, member, None).await?;
        Ok(*cluster)
    };
    loop {
        match env
            .before(deadline.min(env.now() + ATTEMPT_TIMEOUT), attempt())
            .await
            .unwrap_or(Err(TransportError::TimedOut))
        {
            Ok(cluster) => return Ok(cluster),
            Err(TransportError::Io(_) | TransportError::Closed | TransportError::TimedOut)
                if env.now() + 2 * RETRY_PAUSE < deadline =>
            {
                env.sleep(RETRY_PAUSE).await;
            }
            Err(error @ TransportError::WrongSecret) => {
                return Err(NodeError::Join(error.to_string()));
            }
            Err(error) => {
                let address = join.address;
                let advice = "--join takes the client address of a running member";
                return Err(NodeError::Join(format!("{address}: {error}; {advice}")));
            }
        }
    }
}

/// Asks one member after another. The state is stored first, so a crash resumes here as the same node.
pub(super) async fn join<E: Env>(
    env: &E,
    calls: &Calls<E>,
    state: &StateFile<E>,
) -> Result<(), NodeError> {
    let known = state.get().clone();
    let request = ControlRequest::Join(as_member(known.node, &known.addresses, &known.placement));
    let deadline = env.now() + JOIN_TIMEOUT;

    for sponsor in known.cluster.full_members().collect::<Vec<_>>().into_iter().cycle() {
        let cause = match calls.call(sponsor, &request, ATTEMPT_TIMEOUT, &Cell::default()).await {
            Ok(ControlReply::Decided(cluster)) => {
                return state.update(|state| state.enter(cluster)).await;
            }
            Ok(ControlReply::Failed(failure)) if failure.kind == FailureKind::Invalid => {
                state.remove().await?;
                return Err(NodeError::Join(failure.message));
            }
            Ok(ControlReply::Failed(failure)) => failure.message,
            Ok(other) => format!("{} answered {other:?}", sponsor.address),
            Err(error) => format!("{} is unreachable: {error}", sponsor.address),
        };
        if env.now() >= deadline {
            return Err(NodeError::Join(format!("{cause}; start this node again to go on trying")));
        }
        env.sleep(RETRY_PAUSE).await;
    }
    Err(NodeError::Join("it has no members".into()))
}
