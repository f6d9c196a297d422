//! Serving one framed connection, a client's or a peer's, within bounds of memory and time.

use std::rc::Rc;
use std::time::Duration;

use ringkv_env::{Budget, Class, Env, Socket, Tasks};
use ringkv_wire::KeyRef;
use ringkv_wire::frame::{Frame, Head};
use ringkv_wire::limits::{FRAME_BYTES_MAX, ROW_BYTES_MAX};
use ringkv_wire::message::Failure;

use super::Shard;
use crate::error::{overloaded, unknown};
use crate::transport::{Channel, Frames, Reader, TransportError, send_frame};

/// No more requests are read while this much of the replies is unsent.
const UNSENT_BYTES_MAX: usize = 1 << 20;
/// Above this a frame needs room in a budget, on the way in and on the way out.
const SMALL_FRAME_BYTES: usize = 64 << 10;
/// How long the other side may take to finish a frame, or to read its replies.
const STALL_MAX: Duration = Duration::from_secs(20);
/// How long requests already read get to finish once a connection is ending.
pub(super) const GRACE: Duration = Duration::from_secs(2);
/// How many requests are started between looks at the clock.
const FRAMES_PER_PACE: u32 = 128;
/// With so many unfinished, a backlog is left in the socket for a turn. Started all at once, its
/// tasks would push each other out of the CPU's caches.
const RUNNING_MANY: usize = 128;

/// The head of a frame whose body, if it has one, starts with a key.
pub(super) trait Keyed: Head {
    fn is_get(&self) -> bool;
}

/// The memory for frames that are still arriving.
#[derive(Clone)]
pub(super) struct FrameRoom {
    pub(super) large: Budget,
    /// Small frames, and the starts of large ones that wait their turn.
    other: Budget,
    roomy_bytes: usize,
}

impl FrameRoom {
    pub(super) fn new(bytes: usize) -> Self {
        Self {
            large: Budget::new(bytes / 2),
            other: Budget::new(bytes / 2),
            roomy_bytes: bytes / 4,
        }
    }
}

/// A connection's sending side, shared with the tasks of its unfinished requests.
pub(super) struct Responder<E: Env> {
    pub(super) shard: Rc<Shard<E>>,
    socket: Channel<E>,
    requests: Tasks,
}

impl<E: Env> Responder<E> {
    pub(super) fn spawn(&self, request: impl Future<Output = ()> + 'static) {
        self.spawn_in(Class::Foreground, request);
    }

    pub(super) fn spawn_in(&self, class: Class, request: impl Future<Output = ()> + 'static) {
        self.requests.spawn(&self.shard.env, class, request);
    }

    /// A reply with a body may be replaced by a refusal.
    #[inline]
    pub(super) fn send<H: Head>(
        &self,
        id: u64,
        head: &H,
        body: &[u8],
        refusal: impl FnOnce(Failure) -> H,
    ) {
        if body.len() > ROW_BYTES_MAX {
            let failure = unknown("concurrent updates have made this row too large to send");
            return send_frame(&self.socket, id, &refusal(failure), &[]);
        }
        if !body.is_empty()
            && self.shard.env.unsent_bytes_total() > self.shard.limits.unsent_bytes_max
            && body.len() + self.socket.unsent_bytes() > SMALL_FRAME_BYTES
        {
            return send_frame(&self.socket, id, &refusal(overloaded("replies are unsent")), &[]);
        }
        send_frame(&self.socket, id, head, body);
    }
}

/// Hands each frame to `handle` until the connection ends or `group` is stopped. `refuse` answers
/// those that there was no room to look at.
pub(super) async fn serve<E: Env, H: Keyed>(
    shard: Rc<Shard<E>>,
    socket: Channel<E>,
    group: Tasks,
    room: FrameRoom,
    handle: impl Fn(&Rc<Responder<E>>, Frame<'_, H>),
    refuse: impl Fn(&Responder<E>, u64, Failure),
) {
    let responder = Rc::new(Responder { shard, socket, requests: Tasks::default() });
    let Responder { shard, socket, requests } = &*responder;
    match group.unless_stopped(read_frames(&responder, &room, handle, refuse)).await {
        None | Some(Ok(()) | Err(TransportError::Closed)) => {
            let replies_sent = async {
                requests.join().await;
                socket.drained(0).await;
            };
            shard.env.before(shard.env.now() + GRACE, replies_sent).await;
        }
        Some(Err(error)) => tracing::debug!("closing a connection: {error}"),
    }
    socket.abort();
}

async fn read_frames<E: Env, H: Keyed>(
    responder: &Rc<Responder<E>>,
    room: &FrameRoom,
    handle: impl Fn(&Rc<Responder<E>>, Frame<'_, H>),
    refuse: impl Fn(&Responder<E>, u64, Failure),
) -> Result<(), TransportError> {
    let (env, socket) = (&responder.shard.env, &responder.socket);
    let mut reader = Reader::default();
    let mut started = 0_u32;
    loop {
        let mut few = Frames::<H>::new();
        let is_dry = reader.next_few(FRAME_BYTES_MAX, &mut few)?;
        if few.len() > 1 {
            let keys = few.iter().filter_map(|frame| KeyRef::parse_prefix(frame.body).ok());
            responder.shard.engine.warm(keys, few.iter().any(|frame| frame.head.is_get()));
        }
        for frame in few.drain(..) {
            handle(responder, frame);
            if socket.unsent_bytes() > UNSENT_BYTES_MAX {
                let drained =
                    env.before(env.now() + STALL_MAX, socket.drained(UNSENT_BYTES_MAX / 2));
                drained.await.ok_or(TransportError::TimedOut)?;
            }
            started = started.wrapping_add(1);
            if started.is_multiple_of(FRAMES_PER_PACE) {
                match responder.requests.running() {
                    ..RUNNING_MANY => env.pace().await,
                    _ => env.give_way().await,
                }
            }
        }

        drop(few);
        if !is_dry {
            continue;
        }
        if reader.is_empty() {
            reader.fill(socket).await?;
            continue;
        }
        if let Some(id) = finish_frame::<E, H>(env, socket, &mut reader, room).await? {
            refuse(responder, id, overloaded("requests are still arriving"));
        }
    }
}

/// Receives the rest of a frame that has begun to arrive. Gives its id if there was no room for it.
async fn finish_frame<E: Env, H: Head>(
    env: &E,
    socket: &Channel<E>,
    reader: &mut Reader,
    room: &FrameRoom,
) -> Result<Option<u64>, TransportError> {
    // A pooled buffer may be far larger than what is in it, and must not crowd others out.
    if room.other.used() + reader.held_bytes() > room.roomy_bytes {
        reader.release();
    }
    let (wanted, held) = (reader.wanted_bytes(), reader.held_bytes());
    let is_large = wanted > SMALL_FRAME_BYTES;
    let mut permit = match is_large {
        true => room.large.try_take(wanted),
        false => room.other.try_take(wanted.max(held)),
    };
    if is_large
        && permit.is_none()
        && let Some(_waiting) = room.other.try_take(held)
    {
        socket.pause();
        permit = Some(room.large.take(wanted).await);
    }
    let rest = async {
        match permit {
            Some(_) => reader.fill(socket).await.map(|()| None),
            None => reader.skip::<H>(socket).await,
        }
    };
    env.before(env.recent() + STALL_MAX, rest).await.ok_or(TransportError::TimedOut)?
}
