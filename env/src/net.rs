//! TCP, shaped so that all that a turn produces for one connection leaves in one send.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

pub trait Net: Clone + 'static {
    type Socket: Socket<Detached = Self::Detached>;
    type Listener: Listener<Socket = Self::Socket>;
    /// A connection on its way to another core of the same node. Dropping it closes it.
    type Detached: Send + 'static;

    fn listen(&self, address: SocketAddr) -> io::Result<Self::Listener>;

    /// May never resolve if the other side is cut off, so give it a deadline.
    async fn connect(&self, address: SocketAddr) -> io::Result<Self::Socket>;

    fn attach(&self, detached: Self::Detached) -> Self::Socket;

    /// Bytes queued on all of this core's sockets that the kernel has not taken yet.
    fn unsent_bytes_total(&self) -> usize;
}

pub trait Listener: 'static {
    type Socket;

    /// Dropping the future loses no connection.
    async fn accept(&self) -> io::Result<Self::Socket>;
}

/// One task at a time may wait to receive, and one to drain. Dropping a socket closes it and may
/// discard unsent bytes.
pub trait Socket: 'static {
    type Detached;

    /// Appends what has arrived to `into` and gives its length, or 0 at the end of the stream.
    /// Bytes that nobody takes push back on the sender.
    fn poll_receive(&self, cx: &mut Context<'_>, into: &mut Vec<u8>) -> Poll<io::Result<usize>>;

    /// Leaves what arrives with the kernel until the next receive.
    fn pause(&self) {}

    /// Lets `append` add bytes to the send queue. The queue has no bound of its own: callers watch
    /// [`Socket::unsent_bytes`]. On a broken connection the bytes are discarded.
    fn send(&self, append: impl FnOnce(&mut Vec<u8>));

    fn unsent_bytes(&self) -> usize;

    /// Ready when at most `bytes_max` are unsent, which a broken connection always satisfies.
    fn poll_drained(&self, cx: &mut Context<'_>, bytes_max: usize) -> Poll<()>;

    /// Breaks the connection now, discarding unsent bytes. Receiving fails from here on.
    fn abort(&self);

    /// Sends what is queued and takes the connection off this core. Bytes that have arrived but
    /// were not received travel with it.
    async fn detach(self) -> io::Result<Self::Detached>;

    async fn receive(&self, into: &mut Vec<u8>) -> io::Result<usize> {
        poll_fn(|cx| self.poll_receive(cx, into)).await
    }

    async fn drained(&self, bytes_max: usize) {
        poll_fn(|cx| self.poll_drained(cx, bytes_max)).await
    }
}
