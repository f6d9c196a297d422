//! The protocols. A driver turns requests into bytes and bytes into answers, keeps deadlines and
//! says which sockets it wants. It does no I/O and reads no clock.

mod http;
mod native;
mod pipelined;
mod resp;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ringkv_client::Level;
use ringkv_client::core::Now;

pub(crate) use self::http::Http;
pub(crate) use self::native::Native;
pub(crate) use self::pipelined::Pipelined;
pub(crate) use self::resp::Resp;
use crate::answer::Answer;
use crate::checker::Ticket;
use crate::value::Value;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action<Link> {
    Connect(Link, SocketAddr),
    Send(Link),
    /// One follows every `Connect`, also when the socket has failed.
    Close(Link),
}

/// One client of the target. Each ticket comes back exactly once, within the timeout.
pub(crate) trait Driver {
    /// Names one of its connections.
    type Link: Copy;

    /// A small number that no other open link of this driver has.
    fn slot(link: Self::Link) -> usize;

    /// A put if there is a value, and otherwise the ticket's read.
    fn submit(&mut self, now: Now, ticket: Ticket, value: Option<Value>, level: Option<Level>);

    fn poll_action(&mut self) -> Option<Action<Self::Link>>;

    /// Moves the link's next bytes into `out`, which is empty. From then on they count as sent.
    fn take_unsent(&mut self, now: Now, link: Self::Link, out: &mut Vec<u8>);

    fn receive(
        &mut self,
        now: Now,
        link: Self::Link,
        bytes: &[u8],
        end: impl FnMut(Ticket, Answer<'_>),
    );

    fn failed(&mut self, now: Now, link: Self::Link, error: io::Error);

    /// Does what is due, and ends the requests that `receive` did not.
    fn tick(&mut self, now: Now, end: impl FnMut(Ticket, Answer<'_>));

    fn next_timer(&self) -> Option<Duration>;
}
