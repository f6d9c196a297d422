//! A socket that may have TLS on it. What a turn sends is encrypted together, not frame by frame.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use ringkv_env::{Class, Env, Socket};
use ringkv_tls::{HANDSHAKE_RECORD, Session};

/// So much is encrypted without waiting for the turn to end.
const BATCH_BYTES: usize = 16 << 10;
/// What a stranger may send before its handshake has ended.
const HANDSHAKE_BYTES_MAX: usize = 16 << 10;

pub(crate) enum Channel<E: Env> {
    Plain(E::Socket),
    Sealed(Rc<Sealed<E>>),
}

pub(crate) struct Sealed<E: Env> {
    env: E,
    socket: E::Socket,
    session: RefCell<Session>,
    unsealed: RefCell<Vec<u8>>,
    /// A task will seal at the end of this turn.
    is_due: Cell<bool>,
    /// Empty between calls. The socket takes its memory back.
    unopened: RefCell<Vec<u8>>,
    /// What came with the end of the handshake.
    early: RefCell<Vec<u8>>,
    has_ended: Cell<bool>,
}

/// A channel on its way to another core.
pub(crate) struct Detached<D> {
    socket: D,
    tls: Option<Session>,
    early: Vec<u8>,
}

impl<E: Env> Channel<E> {
    /// A handshake goes on as the channel is used.
    pub(super) fn new(env: &E, socket: E::Socket, tls: Option<Session>) -> Self {
        match tls {
            None => Self::Plain(socket),
            Some(session) => Self::Sealed(Sealed::new(env, socket, session, Vec::new())),
        }
    }

    pub(crate) fn attach(env: &E, Detached { socket, tls, early }: Detached<E::Detached>) -> Self {
        match tls {
            None => Self::Plain(env.attach(socket)),
            Some(session) => Self::Sealed(Sealed::new(env, env.attach(socket), session, early)),
        }
    }

    /// Sees a handshake through. One who speaks no TLS is sent `refusal`. Callers set the deadline.
    pub(crate) async fn accept(
        env: &E,
        socket: E::Socket,
        tls: Option<Session>,
        refusal: impl FnOnce(&mut Vec<u8>),
    ) -> io::Result<Self> {
        let Some(session) = tls else { return Ok(Self::Plain(socket)) };
        let (sealed, mut received) = (Sealed::new(env, socket, session, Vec::new()), 0);
        while sealed.session.borrow().is_handshaking() {
            let mut bytes = Vec::new();
            if received > HANDSHAKE_BYTES_MAX || sealed.socket.receive(&mut bytes).await? == 0 {
                return Err(io::Error::other("its TLS handshake did not end"));
            }
            if received == 0 && bytes[0] != HANDSHAKE_RECORD {
                sealed.socket.send(refusal);
                sealed.socket.drained(0).await;
                return Err(io::Error::other(ringkv_tls::Error::NotTls));
            }
            let opened = sealed.open(&bytes, &mut sealed.early.borrow_mut());
            received += bytes.len();
            sealed.socket.drained(0).await;
            opened?;
        }
        Ok(Self::Sealed(sealed))
    }

    #[inline]
    fn socket(&self) -> &E::Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Sealed(sealed) => &sealed.socket,
        }
    }
}

impl<E: Env> Sealed<E> {
    fn new(env: &E, socket: E::Socket, session: Session, early: Vec<u8>) -> Rc<Self> {
        let (unsealed, is_due, unopened, has_ended) = Default::default();
        let (env, session, early) = (env.clone(), session.into(), early.into());
        Rc::new(Self { env, socket, session, unsealed, is_due, unopened, early, has_ended })
    }

    fn seal(&self) {
        let (plain, mut session) = (self.unsealed.take(), self.session.borrow_mut());
        if !plain.is_empty() || session.has_output() {
            self.socket.send(|out| session.seal(&plain, out));
        }
    }

    fn open(&self, bytes: &[u8], into: &mut Vec<u8>) -> io::Result<()> {
        let opened = self.session.borrow_mut().open(bytes, into);
        if self.session.borrow().has_output() {
            self.seal();
        }
        self.has_ended.set(!opened.map_err(io::Error::other)?);
        Ok(())
    }

    fn send(self: &Rc<Self>, append: impl FnOnce(&mut Vec<u8>)) {
        let length = {
            let mut unsealed = self.unsealed.borrow_mut();
            append(&mut unsealed);
            unsealed.len()
        };
        if length >= BATCH_BYTES {
            self.seal();
        } else if !self.is_due.replace(true) {
            let (env, this) = (self.env.clone(), Rc::downgrade(self));
            self.env.spawn(Class::Foreground, async move {
                env.end_of_turn().await;
                if let Some(this) = this.upgrade() {
                    this.is_due.set(false);
                    this.seal();
                }
            });
        }
    }

    fn poll_receive(&self, cx: &mut Context<'_>, into: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        let (before, mut bytes) = (into.len(), self.unopened.borrow_mut());
        into.extend_from_slice(&self.early.take());
        while into.len() == before && !self.has_ended.get() {
            let received = self.socket.poll_receive(cx, &mut bytes);
            if received.is_pending() && into.is_empty() {
                // An idle connection holds no buffer.
                *into = Vec::new();
            }
            if ready!(received)? == 0 {
                break;
            }
            let opened = self.open(&bytes, into);
            bytes.clear();
            opened?;
        }
        Poll::Ready(Ok(into.len() - before))
    }
}

impl<E: Env> Socket for Channel<E> {
    type Detached = Detached<E::Detached>;

    #[inline]
    fn poll_receive(&self, cx: &mut Context<'_>, into: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        match self {
            Self::Plain(socket) => socket.poll_receive(cx, into),
            Self::Sealed(sealed) => sealed.poll_receive(cx, into),
        }
    }

    fn pause(&self) {
        self.socket().pause();
    }

    #[inline]
    fn send(&self, append: impl FnOnce(&mut Vec<u8>)) {
        match self {
            Self::Plain(socket) => socket.send(append),
            Self::Sealed(sealed) => sealed.send(append),
        }
    }

    #[inline]
    fn unsent_bytes(&self) -> usize {
        match self {
            Self::Plain(socket) => socket.unsent_bytes(),
            Self::Sealed(sealed) => sealed.socket.unsent_bytes() + sealed.unsealed.borrow().len(),
        }
    }

    fn poll_drained(&self, cx: &mut Context<'_>, bytes_max: usize) -> Poll<()> {
        if let Self::Sealed(sealed) = self
            && self.unsent_bytes() > bytes_max
        {
            sealed.seal();
        }
        self.socket().poll_drained(cx, bytes_max)
    }

    fn abort(&self) {
        self.socket().abort();
    }

    async fn detach(self) -> io::Result<Self::Detached> {
        self.drained(0).await;
        let (socket, tls, early) = match self {
            Self::Plain(socket) => (socket, None, Vec::new()),
            Self::Sealed(sealed) => {
                let sealed = Rc::into_inner(sealed).expect("its tasks hold it weakly");
                (sealed.socket, Some(sealed.session.into_inner()), sealed.early.into_inner())
            }
        };
        Ok(Detached { socket: socket.detach().await?, tls, early })
    }
}
