//! A [`Core`]'s links as non-blocking sockets on [`mio`], for drivers that own their event loop.
//!
//! A turn of such a loop is: submit, [`Sockets::act`], take the completions, poll until the next
//! timer, [`Sockets::ready`] for each event, [`Core::tick`].

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use crate::core::{Action, Core, LinkId, Now};

/// A good size for the buffer that is lent to [`Sockets::ready`].
pub const READ_BUFFER_BYTES: usize = 256 << 10;
pub(crate) const CLOSED_BY_NODE: &str = "the node closed the connection";

/// The sockets of one core.
#[derive(Debug, Default)]
pub struct Sockets {
    /// By link index.
    sockets: Vec<Option<Socket>>,
}

#[derive(Debug)]
struct Socket {
    link: LinkId,
    stream: TcpStream,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Dialling,
    Writable,
    Full,
}

impl Sockets {
    /// Carries out all of the core's actions.
    pub fn act<T>(&mut self, core: &mut Core<T>, now: Now, registry: &Registry) {
        while let Some(action) = core.poll_action() {
            let (link, result) = match action {
                Action::Connect(link, address) => (link, self.dial(link, address, registry)),
                Action::Send(link) => match &mut self.sockets[link.index()] {
                    Some(socket) => (link, socket.write(core, now)),
                    None => continue,
                },
                Action::Close(link) => {
                    if let Some(mut socket) = self.sockets[link.index()].take() {
                        // Closing the socket ends its events even if this fails.
                        _ = registry.deregister(&mut socket.stream);
                    }
                    continue;
                }
            };
            if let Err(error) = result {
                core.closed(now, link, error);
            }
        }
    }

    /// Handles an event of the poll.
    pub fn ready<T>(&mut self, core: &mut Core<T>, now: Now, event: &Event, buffer: &mut [u8]) {
        let Some(Some(socket)) = self.sockets.get_mut(event.token().0) else { return };
        let link = socket.link;
        let mut serve = || {
            if socket.state == State::Dialling && !socket.finish_dial()? {
                return Ok(());
            }
            socket.read(event, buffer, |bytes| core.receive(now, link, bytes))?;
            if socket.state == State::Writable { Ok(()) } else { socket.write(core, now) }
        };
        if let Err(error) = serve() {
            core.closed(now, link, error);
        }
    }

    fn dial(&mut self, link: LinkId, address: SocketAddr, registry: &Registry) -> io::Result<()> {
        if self.sockets.len() <= link.index() {
            self.sockets.resize_with(link.index() + 1, || None);
        }
        let mut stream = TcpStream::connect(address)?;
        let token = Token(link.index());
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        self.sockets[link.index()] = Some(Socket { link, stream, state: State::Dialling });
        Ok(())
    }
}

impl Socket {
    /// Events can be spurious, so only the socket itself can say whether it is connected.
    fn finish_dial(&mut self) -> io::Result<bool> {
        if let Some(error) = self.stream.take_error()? {
            return Err(error);
        }
        match self.stream.peer_addr() {
            Ok(_) => self.stream.set_nodelay(true).map(|()| true),
            Err(error) if error.kind() == ErrorKind::NotConnected => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn read(
        &mut self,
        event: &Event,
        buffer: &mut [u8],
        mut receive: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let ending = event.is_read_closed() || event.is_error();
        if !event.is_readable() && !ending {
            return Ok(());
        }
        loop {
            match self.stream.read(buffer) {
                Ok(0) => return Err(io::Error::other(CLOSED_BY_NODE)),
                Ok(length) => {
                    receive(&buffer[..length]);
                    // With epoll and kqueue a short read has drained the socket, which saves the
                    // call that would only say so.
                    if cfg!(unix) && length < buffer.len() && !ending {
                        return Ok(());
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn write<T>(&mut self, core: &mut Core<T>, now: Now) -> io::Result<()> {
        loop {
            let unsent = core.unsent(now, self.link);
            if unsent.is_empty() {
                self.state = State::Writable;
                return Ok(());
            }
            match self.stream.write(unsent) {
                Ok(length) => core.sent(self.link, length),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.state = State::Full;
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}
