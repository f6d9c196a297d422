//! A socket in the shape that hyper wants.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::rt::{Read, ReadBufCursor, Write};
use ringkv_env::Socket;

/// How much of a response is queued on the socket at a time.
const UNSENT_BYTES_MAX: usize = 256 << 10;

pub(super) struct Stream<'a, S> {
    socket: &'a S,
    received: Vec<u8>,
    consumed: usize,
}

impl<'a, S> Stream<'a, S> {
    pub(super) fn new(socket: &'a S) -> Self {
        Self { socket, received: Vec::new(), consumed: 0 }
    }
}

impl<S: Socket> Read for Stream<'_, S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut into: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, received, consumed } = self.get_mut();
        if *consumed == received.len() {
            received.clear();
            *consumed = 0;
            ready!(socket.poll_receive(cx, received))?;
        }
        let length = into.remaining().min(received.len() - *consumed);
        into.put_slice(&received[*consumed..][..length]);
        *consumed += length;
        Poll::Ready(Ok(()))
    }
}

impl<S: Socket> Write for Stream<'_, S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.socket.poll_drained(cx, UNSENT_BYTES_MAX));
        let mut taken = 0;
        for part in parts {
            let part = &part[..part.len().min(UNSENT_BYTES_MAX - taken)];
            self.socket.send(|out| out.extend_from_slice(part));
            taken += part.len();
        }
        Poll::Ready(Ok(taken))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// What is queued leaves at the end of the turn by itself.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_drained(cx, 0).map(Ok)
    }
}
