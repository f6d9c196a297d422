//! A task's handle to one connection.

use std::cell::RefMut;
use std::future::poll_fn;
use std::io;
use std::net::TcpStream;
use std::task::{Context, Poll};

use ringkv_env::Socket;

use super::sockets::{Connection, Receiving, Sending, Sockets};
use crate::Runtime;

pub struct TcpSocket {
    runtime: Runtime,
    index: usize,
}

pub struct Detached {
    pub(super) stream: TcpStream,
    pub(super) unread: Vec<u8>,
}

impl TcpSocket {
    pub(super) fn new(runtime: Runtime, Detached { stream, unread }: Detached) -> Self {
        let index =
            runtime.0.sockets.connections.borrow_mut().insert(Connection::new(stream, unread));
        Self { runtime, index }
    }

    #[inline]
    fn sockets(&self) -> &Sockets {
        &self.runtime.0.sockets
    }

    #[inline]
    fn connection(&self) -> RefMut<'_, Connection> {
        RefMut::map(self.sockets().connections.borrow_mut(), |all| &mut all[self.index])
    }
}

impl Socket for TcpSocket {
    type Detached = Detached;

    fn poll_receive(&self, cx: &mut Context<'_>, into: &mut Vec<u8>) -> Poll<io::Result<usize>> {
        let (sockets, mut connection) = (self.sockets(), self.connection());
        if into.is_empty() {
            sockets.pool.reclaim(into);
        }
        let length = connection.unread.len();
        if length > 0 {
            if into.is_empty() {
                std::mem::swap(into, &mut connection.unread);
            } else {
                into.extend_from_slice(&connection.unread);
                sockets.pool.reclaim(&mut connection.unread);
            }
            return Poll::Ready(Ok(length));
        }
        match connection.broken {
            Some(kind) => Poll::Ready(Err(kind.into())),
            None if connection.at_end => Poll::Ready(Ok(0)),
            None => {
                sockets.start_receiving(self.index, &mut connection);
                connection.reader = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }

    fn pause(&self) {
        self.sockets().stop_receiving(self.index, &mut self.connection());
    }

    #[inline]
    fn send(&self, append: impl FnOnce(&mut Vec<u8>)) {
        let (sockets, mut connection) = (self.sockets(), self.connection());
        if connection.broken.is_some() {
            return;
        }
        sockets.pool.lend(&mut connection.queued);
        let before = connection.queued.len();
        append(&mut connection.queued);
        sockets.unsent_bytes.set(sockets.unsent_bytes.get() + connection.queued.len() - before);
        if connection.sending == Sending::Off {
            connection.sending = Sending::Due;
            sockets.to_send.borrow_mut().push(self.index);
        }
    }

    #[inline]
    fn unsent_bytes(&self) -> usize {
        self.connection().unsent_bytes()
    }

    fn poll_drained(&self, cx: &mut Context<'_>, bytes_max: usize) -> Poll<()> {
        let mut connection = self.connection();
        if connection.unsent_bytes() <= bytes_max {
            return Poll::Ready(());
        }
        connection.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    fn abort(&self) {
        let mut connection = self.connection();
        self.sockets().fail(&mut connection, io::ErrorKind::ConnectionAborted);
        connection.unread.clear();
    }

    async fn detach(self) -> io::Result<Detached> {
        self.drained(0).await;
        poll_fn(|cx| {
            let mut connection = self.connection();
            self.sockets().stop_receiving(self.index, &mut connection);
            connection.reader = Some(cx.waker().clone());
            if connection.receiving == Receiving::Off { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;

        let mut connection = self.connection();
        if let Some(kind) = connection.broken {
            return Err(kind.into());
        }
        let stream = connection.stream.try_clone()?;
        // Marked so that dropping this handle closes its descriptor without a shutdown.
        connection.broken = Some(io::ErrorKind::NotConnected);
        Ok(Detached { stream, unread: std::mem::take(&mut connection.unread) })
    }
}

impl Drop for TcpSocket {
    fn drop(&mut self) {
        self.abort();
        self.connection().released = true;
        Sockets::remove_if_done(&mut self.sockets().connections.borrow_mut(), self.index);
    }
}
