//! The driver's side of a core's connections: one multishot receive and at most one send each.

#![allow(unsafe_code, reason = "sends and receives lend memory to the kernel")]

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::task::Waker;

use io_uring::types::Fd;
use io_uring::{cqueue, opcode};
use slab::Slab;

use super::pool::Pool;
use crate::buffers::{self, ReceiveBuffers};
use crate::ring::{Addressee, Ring, result_of};

/// Receiving stops when this much has gone unread for a whole turn, so TCP holds the sender back.
const UNREAD_BYTES_MAX: usize = 64 << 10;

pub(crate) struct Sockets {
    ring: Rc<Ring>,
    buffers: ReceiveBuffers,
    pub(super) pool: Pool,
    pub(super) connections: RefCell<Slab<Connection>>,
    /// Connections that have bytes queued and no send in flight.
    pub(super) to_send: RefCell<Vec<usize>>,
    pub(super) unsent_bytes: Cell<usize>,
    turn: Cell<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receiving {
    Off,
    On,
    Cancelling,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sending {
    Off,
    /// Listed in `to_send`.
    Due,
    InFlight,
}

/// It stays in the slab, with its descriptor open, until it is released and the kernel is done.
pub(super) struct Connection {
    pub(super) stream: TcpStream,
    pub(super) released: bool,

    pub(super) receiving: Receiving,
    pub(super) unread: Vec<u8>,
    unread_since_turn: u64,
    pub(super) at_end: bool,
    pub(super) broken: Option<io::ErrorKind>,
    pub(super) reader: Option<Waker>,

    pub(super) sending: Sending,
    pub(super) queued: Vec<u8>,
    /// The kernel reads it from `sent_bytes` on, so it must not change while a send is in flight.
    in_flight: Vec<u8>,
    sent_bytes: usize,
    pub(super) writer: Option<Waker>,
}

impl Connection {
    pub(super) fn new(stream: TcpStream, unread: Vec<u8>) -> Self {
        Self {
            stream,
            released: false,
            receiving: Receiving::Off,
            unread,
            unread_since_turn: 0,
            at_end: false,
            broken: None,
            reader: None,
            sending: Sending::Off,
            queued: Vec::new(),
            in_flight: Vec::new(),
            sent_bytes: 0,
            writer: None,
        }
    }

    pub(super) fn unsent_bytes(&self) -> usize {
        match self.broken {
            Some(_) => 0,
            None => self.queued.len() + self.in_flight.len() - self.sent_bytes,
        }
    }

    fn fd(&self) -> Fd {
        Fd(self.stream.as_raw_fd())
    }
}

impl Sockets {
    pub(crate) fn new(ring: Rc<Ring>) -> io::Result<Self> {
        let buffers = ReceiveBuffers::register(&ring)?;
        let (pool, connections, to_send, unsent_bytes, turn) = Default::default();
        Ok(Self { ring, buffers, pool, connections, to_send, unsent_bytes, turn })
    }

    pub(super) fn start_receiving(&self, index: usize, connection: &mut Connection) {
        if connection.receiving == Receiving::Off {
            connection.receiving = Receiving::On;
            let entry = opcode::RecvMulti::new(connection.fd(), buffers::GROUP).build();
            // SAFETY: the connection is kept until the last completion, and the buffers for ever.
            unsafe { self.ring.push(entry, Addressee::Receive(index)) };
        }
    }

    pub(super) fn stop_receiving(&self, index: usize, connection: &mut Connection) {
        if connection.receiving == Receiving::On {
            connection.receiving = Receiving::Cancelling;
            self.ring.cancel(Addressee::Receive(index));
        }
    }

    pub(crate) fn received(&self, index: usize, completion: &cqueue::Entry) {
        let mut connections = self.connections.borrow_mut();
        let connection = &mut connections[index];
        if let Some(id) = cqueue::buffer_select(completion.flags()) {
            if connection.unread.is_empty() {
                connection.unread_since_turn = self.turn.get();
                self.pool.lend(&mut connection.unread);
            }
            let length = completion.result().max(0) as usize;
            // SAFETY: both come from this completion.
            unsafe { self.buffers.consume(id, length, &mut connection.unread) };
        }
        match -completion.result() {
            0 => connection.at_end = true,
            // The reader starts a new receive when it next runs dry.
            ..0 | libc::ENOBUFS | libc::ECANCELED => {}
            errno => self.fail(connection, io::Error::from_raw_os_error(errno).kind()),
        }

        if !cqueue::more(completion.flags()) {
            connection.receiving = Receiving::Off;
        } else if connection.unread.len() > UNREAD_BYTES_MAX
            && connection.unread_since_turn != self.turn.get()
        {
            self.stop_receiving(index, connection);
        }
        connection.reader.take().into_iter().for_each(Waker::wake);
        Self::remove_if_done(&mut connections, index);
    }

    pub(crate) fn start_sends(&self) {
        self.turn.set(self.turn.get() + 1);
        let mut connections = self.connections.borrow_mut();
        for index in self.to_send.borrow_mut().drain(..) {
            let connection = &mut connections[index];
            if connection.in_flight.is_empty() {
                std::mem::swap(&mut connection.in_flight, &mut connection.queued);
            }
            if connection.unsent_bytes() == 0 {
                connection.sending = Sending::Off;
                Self::remove_if_done(&mut connections, index);
                continue;
            }
            connection.sending = Sending::InFlight;
            let rest = &connection.in_flight[connection.sent_bytes..];
            let length = rest.len().min(i32::MAX as usize) as u32;
            let send = opcode::Send::new(connection.fd(), rest.as_ptr(), length);
            // SAFETY: `in_flight` and the connection are left alone until the completion.
            unsafe {
                self.ring.push(send.flags(libc::MSG_NOSIGNAL).build(), Addressee::Send(index))
            };
        }
    }

    pub(crate) fn sent(&self, index: usize, code: i32) {
        let mut connections = self.connections.borrow_mut();
        let connection = &mut connections[index];
        match result_of(code) {
            _ if connection.broken.is_some() => {}
            // A send is short when the socket's buffer fills. The rest goes with the next turn.
            Ok(bytes) => {
                connection.sent_bytes += bytes;
                self.unsent_bytes.set(self.unsent_bytes.get() - bytes);
            }
            Err(error) => self.fail(connection, error.kind()),
        }
        if connection.sent_bytes == connection.in_flight.len() {
            connection.sent_bytes = 0;
            self.pool.reclaim(&mut connection.in_flight);
        }

        connection.sending = Sending::Off;
        if connection.unsent_bytes() > 0 {
            connection.sending = Sending::Due;
            self.to_send.borrow_mut().push(index);
        }
        connection.writer.take().into_iter().for_each(Waker::wake);
        Self::remove_if_done(&mut connections, index);
    }

    /// Shutting the socket down also ends whatever the kernel has in flight on it.
    pub(super) fn fail(&self, connection: &mut Connection, kind: io::ErrorKind) {
        if connection.broken.is_none() {
            self.unsent_bytes.set(self.unsent_bytes.get() - connection.unsent_bytes());
            connection.broken = Some(kind);
            self.pool.reclaim(&mut connection.queued);
            let _ = connection.stream.shutdown(Shutdown::Both);
            connection
                .reader
                .take()
                .into_iter()
                .chain(connection.writer.take())
                .for_each(Waker::wake);
        }
    }

    pub(super) fn remove_if_done(connections: &mut Slab<Connection>, index: usize) {
        let Connection { released, receiving, sending, .. } = connections[index];
        if released && receiving == Receiving::Off && sending == Sending::Off {
            connections.remove(index);
        }
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        // A send may still be reading its buffer.
        self.connections.take().drain().for_each(|left| std::mem::forget(left.in_flight));
    }
}
