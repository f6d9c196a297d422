//! Requests from other coordinators, over an authenticated connection.

use std::cell::Cell;
use std::rc::Rc;

use ringkv_env::{Env, Tasks};
use ringkv_wire::frame::Frame;
use ringkv_wire::message::{Failure, FailureKind};
use ringkv_wire::peer::{Relay, ReplicaOperation, ReplicaReply, ReplicaRequest};
use ringkv_wire::{NodeId, Row, RowRef};

use super::Shard;
use super::commits::Commits;
use super::connection::{self, Keyed, Responder};
use super::outcome::{Inbox, Outcome};
use super::replica::{Started, committed};
use crate::error::misrouted;
use crate::transport::Channel;

impl Keyed for ReplicaRequest {
    fn is_get(&self) -> bool {
        matches!(self.operation, ReplicaOperation::Read | ReplicaOperation::Digest)
    }
}

pub(super) async fn serve<E: Env>(shard: Rc<Shard<E>>, socket: Channel<E>, group: Tasks) {
    let frames = shard.limits.peer_frames.clone();
    let kept = Kept::default();
    let commits = Commits::new(|responder, id, result| reply(responder, id, committed(result)));
    connection::serve(
        shard,
        socket,
        group,
        frames,
        |responder, frame: Frame<'_, ReplicaRequest>| {
            match frame.head.relay {
                Relay::None => {}
                Relay::Keep(count) => {
                    kept.set(RowRef::parse(frame.body).ok().map(|row| (row.to_row(), count)))
                }
                Relay::To(node) => return pass_on(responder, frame, node, &kept),
            }
            handle(responder, &commits, frame);
        },
        |responder, id, failure| {
            // It may have held a newer row to pass on, and the one before must not go in its place.
            kept.take();
            let refusal = |failure: Failure| ReplicaReply::Failed(failure.into());
            responder.send(id, &refusal(failure), &[], refusal);
        },
    )
    .await;
}

/// A row from another datacenter, and how many more times it is to be passed on.
type Kept = Cell<Option<(Row, u8)>>;

/// Each replica's answer goes back by itself, so that a slow one holds up no other.
fn pass_on<E: Env>(
    responder: &Rc<Responder<E>>,
    frame: Frame<'_, ReplicaRequest>,
    node: NodeId,
    kept: &Kept,
) {
    let (id, routes) = ((frame.id, frame.head.operation), responder.shard.routes());
    let taken = kept.take().filter(|(row, _)| row.view().key().bytes() == frame.body);
    let (Some((row, count)), Some(member)) = (taken, routes.view.place_of(node)) else {
        return reply(responder, id, misrouted().into());
    };
    let (inbox, request) =
        (Rc::<Inbox>::default(), ReplicaRequest { relay: Relay::None, ..frame.head });
    routes.peer(member).call(
        row.view().key().token().slice(),
        request,
        row.view().bytes(),
        inbox.caller(),
    );
    kept.set((count > 1).then(|| (row, count - 1)));
    let this = responder.clone();
    responder.spawn(async move { reply(&this, id, inbox.next().await) });
}

fn handle<E: Env>(
    responder: &Rc<Responder<E>>,
    commits: &Commits<E, (u64, ReplicaOperation)>,
    frame: Frame<'_, ReplicaRequest>,
) {
    let id = (frame.id, frame.head.operation);
    responder.shard.note_request();
    match responder.shard.start_replica(frame.head, frame.body) {
        Started::Answered(outcome) => reply(responder, id, outcome),
        Started::Committing(commit) => commits.add(responder, commit, id),
        Started::NeedsDisk(work) => {
            let this = responder.clone();
            responder.spawn_in(work.class(), async move {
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
