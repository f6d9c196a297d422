//! Frames over sockets, and the handshakes that open a connection. It calls only `Env`, `tls`,
//! `wire` and `lineage`.

mod channel;
mod handshake;
mod reader;
mod secret;

use std::cell::Cell;
use std::io;

use ringkv_env::Socket;
use ringkv_wire::frame::{self, FrameError, Head};
use ringkv_wire::handshake::HandshakeError;
use ringkv_wire::limits::FRAME_BYTES_MAX;

pub(crate) use self::channel::{Channel, Detached};
pub(crate) use self::handshake::{Admitted, Identity, Port, admit, dial_client, dial_peer, refuse};
pub(crate) use self::reader::{Frames, Reader};
pub(crate) use self::secret::Bearer;
pub use self::secret::Secret;

#[derive(Debug, thiserror::Error)]
pub(crate) enum TransportError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the connection was closed")]
    Closed,
    #[error("it did not answer in time")]
    TimedOut,
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error("{0}")]
    Refused(String),
    #[error("the cluster secrets differ; pass the cluster.secret of a member as --secret-file")]
    WrongSecret,
    #[error("its directory is an old copy, so it is stopping")]
    OldCopy,
}

/// A socket with whatever has been read from it but not yet used.
pub(crate) struct Connection<S> {
    pub(crate) socket: S,
    pub(crate) reader: Reader,
}

#[inline]
pub(crate) fn send_frame(socket: &impl Socket, id: u64, head: &impl Head, body: &[u8]) {
    socket.send(|out| frame::encode(out, id, head, body));
}

impl<S: Socket> Connection<S> {
    pub(crate) fn new(socket: S) -> Self {
        Self { socket, reader: Reader::default() }
    }

    /// Waits for the next frame, whose body is of no interest.
    pub(crate) async fn receive<H: Head>(&mut self, bytes_max: usize) -> Result<H, TransportError> {
        loop {
            if let Some(frame) = self.reader.next(bytes_max)? {
                return Ok(frame.head);
            }
            self.reader.fill(&self.socket).await?;
        }
    }

    /// One request and its reply, on a connection that carries one at a time. The bytes of both
    /// are added to `meter`.
    pub(crate) async fn call<H: Head>(
        &mut self,
        request: &impl Head,
        meter: &Cell<u64>,
    ) -> Result<H, TransportError> {
        self.socket.send(|out| {
            let start = out.len();
            frame::encode(out, 0, request, &[]);
            meter.update(|bytes| bytes + (out.len() - start) as u64);
        });
        let reply = self.receive(FRAME_BYTES_MAX).await?;
        meter.update(|bytes| bytes + self.reader.release() as u64);
        Ok(reply)
    }
}
