//! Two byte streams, and how they end.
//!
//! Bytes wait in the sender's queue until the window has room, travel in segments that arrive in
//! order after a delay, and fill the window until the receiver takes them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem::{replace, take};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{Flow, Host, Loss, Network};
use crate::Random;

/// What both kernels together hold of one stream.
const WINDOWS_BYTES: [usize; 3] = [16 << 10, 64 << 10, 256 << 10];
/// From `send` until the kernel takes the bytes, which stands for the rest of the turn.
const SEND_DELAY: Duration = Duration::from_micros(5);
const SEGMENTS_PER_SPLIT: usize = 8;

pub(super) struct Connection {
    pub(super) hosts: [Host; 2],
    network: Network,
    window_bytes: usize,
    /// Stream `n` goes from side `n` to the other.
    streams: [RefCell<Stream>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Close,
    Reset,
}

#[derive(Default)]
struct Stream {
    queue: Vec<u8>,
    /// The sending core's sum over its sockets, which includes `queue`.
    queued_on_core: Rc<Cell<usize>>,
    transmit_scheduled: bool,
    /// The sender discards what it is given.
    shut: bool,
    sender: Option<Waker>,

    /// The bytes from offset `received` on that the kernel has taken.
    window: VecDeque<u8>,
    received: usize,
    arrived: usize,
    /// Would have arrived over an open link.
    due: usize,
    last_arrival: Duration,
    /// A cut has swallowed something.
    gap: bool,

    end_due: Option<End>,
    end_arrived: Option<End>,
    receiver_gone: bool,
    receiver: Option<Waker>,
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

impl Stream {
    fn dequeue(&mut self, bytes: usize) {
        self.queue.drain(..bytes);
        self.queued_on_core.set(self.queued_on_core.get() - bytes);
        wake(&mut self.sender);
    }

    fn shut(&mut self) {
        self.shut = true;
        self.dequeue(self.queue.len());
    }

    fn taken(&self) -> usize {
        self.received + self.window.len()
    }

    fn lose_suffix(&mut self, random: &Random) {
        let kept = random.within(self.arrived..=self.taken());
        self.window.truncate(kept - self.received);
    }

    fn end_now(&mut self, end: End) {
        self.end_arrived.get_or_insert(end);
        wake(&mut self.receiver);
    }
}

impl Connection {
    pub(super) fn new(network: &Network, hosts: [Host; 2]) -> Rc<Self> {
        let window_bytes = *network.0.executor.random.pick(&WINDOWS_BYTES);
        let streams = Default::default();
        let connection = Rc::new(Self { hosts, network: network.clone(), window_bytes, streams });
        network.register(&connection);
        connection
    }

    fn random(&self) -> &Random {
        &self.network.0.executor.random
    }

    pub(super) fn move_to_core(&self, side: usize, queued_on_core: &Rc<Cell<usize>>) {
        let mut stream = self.streams[side].borrow_mut();
        assert!(stream.queue.is_empty());
        stream.queued_on_core = queued_on_core.clone();
    }

    pub(super) fn unsent_bytes(&self, side: usize) -> usize {
        self.streams[side].borrow().queue.len()
    }

    pub(super) fn poll_drained(&self, side: usize, cx: &Context<'_>, bytes_max: usize) -> Poll<()> {
        if self.unsent_bytes(side) <= bytes_max {
            return Poll::Ready(());
        }
        self.streams[side].borrow_mut().sender = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn send(self: &Rc<Self>, side: usize, append: impl FnOnce(&mut Vec<u8>)) {
        let stream = &mut *self.streams[side].borrow_mut();
        let before = stream.queue.len();
        append(&mut stream.queue);
        stream.queued_on_core.set(stream.queued_on_core.get() + stream.queue.len() - before);
        if stream.shut {
            stream.shut();
        }
        self.transmit_soon(side, stream);
    }

    fn transmit_soon(self: &Rc<Self>, side: usize, stream: &mut Stream) {
        let can_send = !stream.queue.is_empty() && stream.window.len() < self.window_bytes;
        if can_send && !replace(&mut stream.transmit_scheduled, true) {
            let (this, executor) = (self.clone(), &self.network.0.executor);
            executor.call_at(executor.now() + SEND_DELAY, move || this.transmit(side));
        }
    }

    fn transmit(self: &Rc<Self>, side: usize) {
        let stream = &mut *self.streams[side].borrow_mut();
        stream.transmit_scheduled = false;
        let length = stream.queue.len().min(self.window_bytes - stream.window.len());
        if length == 0 {
            return;
        }
        if self.network.take_flip(self.hosts[side], self.hosts[1 - side]) {
            stream.queue[self.random().within(0..=length - 1)] ^= 1 << self.random().within(0..=7);
        }
        self.network.count(self.hosts[side], self.hosts[1 - side], length as u64);
        self.network.0.executor.trace_bytes(&stream.queue[..length]);
        let mut offset = stream.taken();
        stream.window.extend(&stream.queue[..length]);
        stream.dequeue(length);
        while offset < stream.taken() {
            let split = self.random().one_in(SEGMENTS_PER_SPLIT);
            let first = if split { offset + 1 } else { stream.taken() };
            offset = self.random().within(first..=stream.taken());
            self.travel(side, stream, move |stream| stream.due = offset);
        }
    }

    fn travel(
        self: &Rc<Self>,
        side: usize,
        stream: &mut Stream,
        on_arrival: impl FnOnce(&mut Stream) + 'static,
    ) {
        let arrival = self.network.arrival(self.hosts[side], self.hosts[1 - side]);
        stream.last_arrival = stream.last_arrival.max(arrival);
        let this = self.clone();
        self.network.0.executor.call_at(stream.last_arrival, move || {
            on_arrival(&mut this.streams[side].borrow_mut());
            this.deliver(side);
        });
    }

    fn send_end(self: &Rc<Self>, side: usize, end: End) {
        let stream = &mut *self.streams[side].borrow_mut();
        self.travel(side, stream, move |stream| stream.end_due = Some(end));
    }

    /// Hands the receiver what is due, if the link lets it through.
    pub(super) fn deliver(self: &Rc<Self>, side: usize) {
        let mut stream = self.streams[side].borrow_mut();
        let due = stream.due.min(stream.taken());
        let has_bytes = due > stream.arrived;
        if !has_bytes && stream.end_due.is_none() {
            return;
        }
        match self.network.flow(self.hosts[side], self.hosts[1 - side]) {
            Flow::Open => {}
            Flow::Stalled => return,
            Flow::Cut => return stream.gap = true,
        }
        let mut end = stream.end_due.take();
        let gap = take(&mut stream.gap);
        if gap {
            let arrived = stream.arrived - stream.received;
            stream.window.truncate(arrived);
            stream.shut();
            end = Some(End::Reset);
        } else if stream.end_arrived.is_none() || stream.receiver_gone {
            stream.arrived = stream.arrived.max(due);
            wake(&mut stream.receiver);
        }
        let answer_with_reset = gap || (has_bytes && stream.receiver_gone);
        end.into_iter().for_each(|end| stream.end_now(end));
        drop(stream);
        if end == Some(End::Reset) {
            self.streams[1 - side].borrow_mut().shut();
        }
        if answer_with_reset {
            self.send_end(1 - side, End::Reset);
        }
    }

    pub(super) fn poll_receive(
        self: &Rc<Self>,
        side: usize,
        cx: &Context<'_>,
        into: &mut Vec<u8>,
    ) -> Poll<io::Result<usize>> {
        let stream = &mut *self.streams[1 - side].borrow_mut();
        let length = stream.arrived - stream.received;
        if stream.receiver_gone {
            return Poll::Ready(Err(ErrorKind::ConnectionAborted.into()));
        }
        if length > 0 {
            into.extend_from_slice(&stream.window.make_contiguous()[..length]);
            return Poll::Ready(Ok(self.consume(1 - side, stream)));
        }
        stream.receiver = Some(cx.waker().clone());
        match stream.end_arrived {
            Some(End::Close) => Poll::Ready(Ok(0)),
            Some(End::Reset) => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
            None => Poll::Pending,
        }
    }

    /// Gives the number of unread bytes, or `None` if this side had stopped before.
    fn stop_receiving(self: &Rc<Self>, side: usize) -> Option<usize> {
        let incoming = &mut *self.streams[1 - side].borrow_mut();
        wake(&mut incoming.receiver);
        // With room in the window the peer sends again, and so learns that nobody is there.
        let unread = self.consume(1 - side, incoming);
        (!replace(&mut incoming.receiver_gone, true)).then_some(unread)
    }

    fn consume(self: &Rc<Self>, side: usize, stream: &mut Stream) -> usize {
        let length = stream.arrived - replace(&mut stream.received, stream.arrived);
        stream.window.drain(..length);
        self.transmit_soon(side, stream);
        length
    }

    /// As on Linux, closing with unread bytes is a reset.
    pub(super) fn close(self: &Rc<Self>, side: usize) {
        if let Some(unread) = self.stop_receiving(side) {
            self.streams[side].borrow_mut().shut();
            self.send_end(side, if unread > 0 { End::Reset } else { End::Close });
        }
    }

    pub(super) fn abort(self: &Rc<Self>, side: usize, loss: Loss) {
        if self.stop_receiving(side).is_some() {
            self.break_stream(side);
            if loss == Loss::Announced {
                self.send_end(side, End::Reset);
            }
        }
    }

    /// A reset from the middle of the network.
    pub(super) fn reset(self: &Rc<Self>) {
        for side in 0..2 {
            self.break_stream(side);
            self.send_end(side, End::Reset);
        }
    }

    fn break_stream(&self, side: usize) {
        let mut stream = self.streams[side].borrow_mut();
        stream.shut();
        stream.lose_suffix(self.random());
    }
}
