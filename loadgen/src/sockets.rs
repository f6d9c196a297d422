//! TCP on io_uring: one system call sends on every socket, waits, and receives on every socket.
//!
//! The kernel works in a socket's buffers while an operation is pending. So they are on the heap,
//! where the slab's growth does not move them; they are left alone until the operation completes;
//! and a closed socket keeps its slot until it has none pending.
#![allow(unsafe_code, reason = "io_uring borrows buffers in a way that Rust cannot check")]

use std::collections::VecDeque;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{io, mem};

use io_uring::types::{Fd, SubmitArgs};
use io_uring::{IoUring, cqueue, opcode};
use slab::Slab;
use socket2::{Domain, SockAddr, Type};

const RING_ENTRIES: u32 = 4096;
const RECEIVE_BYTES_MAX: usize = 256 << 10;
/// `IORING_RECVSEND_POLL_FIRST`: wait for data without first trying a receive that would fail.
const POLL_FIRST: u16 = 1;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SocketId(usize);

#[derive(Debug)]
pub(crate) enum Event<'a> {
    /// The socket has connected, or has sent all that it was given.
    Writable,
    Received(&'a [u8]),
    /// The owner must close it.
    Failed(io::Error),
}

#[derive(Clone, Copy)]
enum Operation {
    Connect,
    Send,
    Receive,
}

const OPERATIONS: [Operation; 3] = [Operation::Connect, Operation::Send, Operation::Receive];

struct Socket<Owner> {
    handle: socket2::Socket,
    /// `None` once closed.
    owner: Option<Owner>,
    address: Box<SockAddr>,
    inbox: Vec<u8>,
    /// Whether the last receive left bytes behind.
    readable: bool,
    outbox: Vec<u8>,
    outbox_sent: usize,
    writable: bool,
    pending: u8,
}

pub(crate) struct Sockets<Owner: Copy> {
    ring: IoUring,
    sockets: Slab<Socket<Owner>>,
    /// Operations that are pending, but not yet shown to the kernel.
    queued: VecDeque<(usize, Operation)>,
}

impl<Owner: Copy> Sockets<Owner> {
    pub(crate) fn new() -> io::Result<Self> {
        let ring =
            IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(RING_ENTRIES)?;
        Ok(Self { ring, sockets: Slab::new(), queued: VecDeque::new() })
    }

    pub(crate) fn connect(&mut self, address: SocketAddr, owner: Owner) -> io::Result<SocketId> {
        let handle = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        handle.set_tcp_nodelay(true)?;
        let index = self.sockets.insert(Socket {
            handle,
            owner: Some(owner),
            address: Box::new(address.into()),
            inbox: Vec::with_capacity(RECEIVE_BYTES_MAX),
            readable: false,
            outbox: Vec::new(),
            outbox_sent: 0,
            writable: false,
            pending: 0,
        });
        self.start(index, Operation::Connect);
        Ok(SocketId(index))
    }

    /// Sends what `fill` puts in an empty buffer. If the socket is busy, `fill` is not called, and
    /// [`Event::Writable`] will follow.
    pub(crate) fn send(&mut self, SocketId(index): SocketId, fill: impl FnOnce(&mut Vec<u8>)) {
        let socket = &mut self.sockets[index];
        if !socket.writable {
            return;
        }
        socket.outbox.clear();
        socket.outbox_sent = 0;
        fill(&mut socket.outbox);
        if !socket.outbox.is_empty() {
            socket.writable = false;
            self.start(index, Operation::Send);
        }
    }

    pub(crate) fn close(&mut self, SocketId(index): SocketId) {
        let socket = &mut self.sockets[index];
        socket.owner = None;
        // This ends whatever is pending. It fails only on a socket that has nothing to end.
        socket.handle.shutdown(Shutdown::Both).ok();
        if socket.pending == 0 {
            self.sockets.remove(index);
        }
    }

    fn start(&mut self, index: usize, operation: Operation) {
        self.sockets[index].pending += 1;
        self.queued.push_back((index, operation));
    }

    /// Starts what is queued, and does not wait.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.fill_ring()?;
        self.ring.submit().map(drop)
    }

    /// Starts what is queued, and sleeps until there is an event or the time has passed.
    pub(crate) fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        self.fill_ring()?;
        let timeout = timeout.into();
        match self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout)) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR)) => Ok(()),
            result => result.map(drop),
        }
    }

    fn fill_ring(&mut self) -> io::Result<()> {
        while let Some(&(index, operation)) = self.queued.front() {
            let socket = &mut self.sockets[index];
            let fd = Fd(socket.handle.as_raw_fd());
            let entry = match operation {
                _ if socket.owner.is_none() => opcode::Nop::new().build(),
                Operation::Connect => {
                    let address = &socket.address;
                    opcode::Connect::new(fd, address.as_ptr().cast(), address.len()).build()
                }
                Operation::Send => {
                    let rest = &socket.outbox[socket.outbox_sent..];
                    let bytes = rest.len().min(i32::MAX as usize) as u32;
                    opcode::Send::new(fd, rest.as_ptr(), bytes).build()
                }
                Operation::Receive => {
                    opcode::Recv::new(fd, socket.inbox.as_mut_ptr(), RECEIVE_BYTES_MAX as u32)
                        .ioprio(if socket.readable { 0 } else { POLL_FIRST })
                        .build()
                }
            };
            let entry = entry.user_data((index * OPERATIONS.len() + operation as usize) as u64);
            // SAFETY: the descriptor and the memory belong to a socket that counts this operation
            // as pending, and so stay as they are until it completes (see the top of the file).
            if unsafe { self.ring.submission().push(&entry) }.is_ok() {
                self.queued.pop_front();
            } else {
                self.ring.submit()?;
            }
        }
        Ok(())
    }

    /// The next event that has arrived. The next receive on its socket is only queued, and cannot
    /// reach the kernel while the event borrows `self`.
    pub(crate) fn next_event(&mut self) -> Option<(Owner, Event<'_>)> {
        loop {
            let completion = self.ring.completion().next()?;
            let tag = completion.user_data() as usize;
            let (index, operation) = (tag / OPERATIONS.len(), OPERATIONS[tag % OPERATIONS.len()]);
            let socket = &mut self.sockets[index];
            socket.pending -= 1;
            let Some(owner) = socket.owner else {
                self.close(SocketId(index));
                continue;
            };
            let Ok(bytes) = usize::try_from(completion.result()) else {
                let error = io::Error::from_raw_os_error(-completion.result());
                return Some((owner, Event::Failed(error)));
            };
            let event = match operation {
                Operation::Connect => {
                    socket.writable = true;
                    self.start(index, Operation::Receive);
                    Event::Writable
                }
                Operation::Send if socket.outbox_sent + bytes < socket.outbox.len() => {
                    socket.outbox_sent += bytes;
                    self.start(index, Operation::Send);
                    continue;
                }
                Operation::Send => {
                    socket.writable = true;
                    Event::Writable
                }
                Operation::Receive if bytes == 0 => {
                    Event::Failed(io::Error::other("the server closed the connection"))
                }
                Operation::Receive => {
                    // SAFETY: the kernel has written this many bytes, within the capacity.
                    unsafe { socket.inbox.set_len(bytes) };
                    socket.readable = cqueue::sock_nonempty(completion.flags());
                    self.start(index, Operation::Receive);
                    Event::Received(&self.sockets[index].inbox)
                }
            };
            return Some((owner, event));
        }
    }
}

impl<Owner: Copy> Drop for Sockets<Owner> {
    /// The kernel may use the buffers even after the ring is closed. The process is about to end,
    /// so they are left to it.
    fn drop(&mut self) {
        mem::forget(mem::take(&mut self.sockets));
    }
}
