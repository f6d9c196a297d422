//! A new node's side of a join. It holds no data and serves nobody until it has been admitted.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_env::Env;
use ringkv_wire::message::{Answer, FailureKind, Operation, Reply, Request};
use ringkv_wire::peer::{ControlReply, ControlRequest};
use ringkv_wire::{Cluster, ClusterId, Epoch, Member, Move, NodeId};

use super::calls::{CALL_TIMEOUT, Calls};
use super::state::{State, StateFile};
use crate::transport::{Identity, TransportError, dial_client, dial_peer};
use crate::{Join, NodeError};

/// The node that was named may be starting at the same moment.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// Other changes may be ahead in line.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Learns the cluster and the member that the `--join` address belongs to, and checks the secret against it.
pub(super) async fn discover<E: Env>(
    env: &E,
    node: NodeId,
    join: &Join,
    is_secure: bool,
) -> Result<(Cluster, Member), NodeError> {
    let deadline = env.now() + DISCOVERY_TIMEOUT;
    let stranger = Identity::new(ClusterId::default(), node, &join.secret, is_secure);
    let attempt = async || {
        let (mut connection, welcome) = dial_client(env, &stranger, join.address).await?;
        let describe = Request { epoch: Epoch(0), timeout_ms: 0, operation: Operation::Describe };
        let Reply { answer: Answer::Cluster(cluster), .. } =
            connection.call(&describe, &Cell::default()).await?
        else {
            return Err(TransportError::Closed);
        };
        cluster.validate().map_err(TransportError::Refused)?;
        let identity = Identity::new(cluster.id, node, &join.secret, is_secure);
        let member = cluster.member(welcome.node).ok_or(TransportError::Closed)?.clone();
        dial_peer(env, &identity, &member, None).await?;
        Ok((*cluster, member))
    };
    loop {
        match env
            .before(deadline.min(env.now() + ATTEMPT_TIMEOUT), attempt())
            .await
            .unwrap_or(Err(TransportError::TimedOut))
        {
            Ok(found) => return Ok(found),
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

/// For a joiner that restarts. If its join was aborted meanwhile, it may hold rows whose deletes
/// have been purged since, so it becomes a new node with nothing.
pub(super) async fn renew_if_aborted<E: Env>(env: &E, mut state: State) -> State {
    let node = state.node;
    let join = state.cluster.moves().find(|step| step.joiner() == Some(node));
    if let Some(&Move::Join { replaces, .. }) = join {
        let (calls, request) = (
            Calls::new(env.clone(), state.identity()),
            ControlRequest::Compare(state.cluster.epoch),
        );
        let ask = async |member| calls.call(member, &request, CALL_TIMEOUT, &Cell::default()).await;
        let newer =
            join_all(state.cluster.full_members().map(ask)).await.into_iter().find_map(|reply| {
                match reply {
                    Ok(ControlReply::Decided(cluster)) if cluster.member(node).is_none() => {
                        cluster.validate().is_ok().then_some(cluster)
                    }
                    _ => None,
                }
            });
        state.replaces = replaces;
        newer.into_iter().for_each(|cluster| state.enter(cluster));
    }
    if !state.has_storage || state.cluster.member(node).is_some() || state.cluster.is_removed(node)
    {
        return state;
    }
    let replaces = state.replaces.filter(|&old| !state.cluster.is_removed(old));
    let (moved, release) = Default::default();
    State { node: NodeId(env.random()), has_storage: false, replaces, moved, release, ..state }
}

/// Asks one member after another. The state is stored first, so a crash resumes here as the same node.
pub(super) async fn join<E: Env>(
    env: &E,
    calls: &Calls<E>,
    state: &StateFile<E>,
) -> Result<(), NodeError> {
    let known = state.get().clone();
    let request = ControlRequest::Join { joiner: known.as_member(), replaces: known.replaces };
    let deadline = env.now() + JOIN_TIMEOUT;

    for sponsor in known.cluster.full_members().collect::<Vec<_>>().into_iter().cycle() {
        let cause = match calls.call(sponsor, &request, ATTEMPT_TIMEOUT, &Cell::default()).await {
            Ok(ControlReply::Admitted(cluster, closed)) => {
                cluster.validate().map_err(NodeError::Join)?;
                let admitted = state.update(|state| {
                    state.ledger.floors.closed = closed;
                    state.enter(cluster);
                });
                return admitted.await;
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
