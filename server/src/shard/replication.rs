//! Requests from other coordinators, over an authenticated connection.

use std::rc::Rc;

use ringkv_env::{Env, Tasks};
use ringkv_wire::frame::Frame;
use ringkv_wire::peer::{ReplicaReply, ReplicaRequest};

use super::Shard;
use super::connection::{self, Responder};
use super::outcome::Outcome;
use super::replica::{Started, committed};

pub(super) async fn serve<E: Env>(shard: Rc<Shard<E>>, socket: E::Socket, group: Tasks) {
    let frames = shard.limits.peer_frames.clone();
    connection::serve(shard, socket, group, frames, handle).await;
}

fn handle<E: Env>(responder: &Rc<Responder<E>>, frame: Frame<'_, ReplicaRequest>) {
    let (id, this) = (frame.id, responder.clone());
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

fn reply<E: Env>(responder: &Responder<E>, id: u64, outcome: Outcome) {
    let (head, row) = outcome.encode();
    responder.send(id, &head, row.as_ref(), |failure| ReplicaReply::Failed(Box::new(failure)));
}
