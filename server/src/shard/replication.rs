//! Requests from other coordinators, over an authenticated connection.

use std::rc::Rc;

use ringkv_env::{Env, Tasks};
use ringkv_wire::frame::Frame;
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::peer::{ReplicaOperation, ReplicaReply, ReplicaRequest};

use super::Shard;
use super::connection::{self, Responder};
use super::outcome::Outcome;
use super::replica::{Started, committed};

pub(super) async fn serve<E: Env>(shard: Rc<Shard<E>>, socket: E::Socket, group: Tasks) {
    let frames = shard.limits.peer_frames.clone();
    connection::serve(shard, socket, group, frames, handle).await;
}

fn handle<E: Env>(responder: &Rc<Responder<E>>, frame: Frame<'_, ReplicaRequest>) {
    let (id, this) = ((frame.id, frame.head.operation), responder.clone());
    responder.shard.note_request();
    match responder.shard.start_replica(frame.head, frame.body) {
        Started::Answered(outcome) => reply(responder, id, outcome),
        Started::Committing(commit) => {
            responder.spawn(async move { reply(&this, id, committed(commit.await)) });
        }
        Started::NeedsDisk(work) => {
            responder.spawn(async move {
                reply(&this, id, this.shard.clone().finish_replica(work).await)
            });
        }
    }
}

fn reply<E: Env>(
    responder: &Responder<E>,
    (id, operation): (u64, ReplicaOperation),
    outcome: Outcome,
) {
    let (head, body) = outcome.encode();
    let refusal = |failure: Failure| {
        // An update has been applied by now, so losing its result must not pass for declining it.
        let kind =
            if operation == ReplicaOperation::Apply { FailureKind::Unknown } else { failure.kind };
        ReplicaReply::Failed(Box::new(Failure { kind, ..failure }))
    };
    responder.send(id, &head, body.as_deref().unwrap_or_default(), refusal);
}
