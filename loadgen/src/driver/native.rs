//! ringkv's own protocol, through the same core that applications use.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ringkv_client::core::{self, Config, Core, LinkId, Now, Output, Request};
use ringkv_client::{
    Credentials, ErrorKind, GetOptions, Level, PageOptions, Range, Rows, WriteOptions,
};

use super::{Action, Driver};
use crate::answer::Answer;
use crate::checker::{Kind, Ticket};
use crate::layout::Layout;
use crate::options::Options;
use crate::value::Value;

pub(crate) struct Native {
    core: Core<Ticket>,
    timeout: Duration,
    layout: Layout,
    value: Vec<u8>,
}

impl Native {
    pub(crate) fn new(
        seeds: Vec<SocketAddr>,
        credentials: Credentials,
        random_seed: u64,
        options: &Options,
    ) -> Self {
        // The runner limits what is in flight. A refusal by the core would be blamed on the server.
        let config = Config {
            operations_max: usize::MAX,
            bytes_max: usize::MAX,
            credentials,
            ..Config::new(seeds, random_seed)
        };
        Self {
            core: Core::new(config),
            timeout: options.timeout,
            layout: Layout::of(options),
            value: Vec::new(),
        }
    }

    fn drain(&mut self, mut end: impl FnMut(Ticket, Answer<'_>)) {
        while let Some((ticket, result)) = self.core.poll_completion() {
            match result {
                Ok(Output::Absent) => end(ticket, Answer::Absent),
                Ok(Output::Page(page)) => end(ticket, Answer::Page(&page)),
                Ok(Output::Written(_)) => end(ticket, Answer::Done),
                Ok(other) => unreachable!("{other:?} cannot end a put or a borrowed get"),
                Err(error) if error.kind() == ErrorKind::Unknown => {
                    end(ticket, Answer::Unknown(&error.to_string()));
                }
                Err(error) => end(ticket, Answer::Refused(&error.to_string())),
            }
        }
    }
}

impl Driver for Native {
    type Link = LinkId;

    fn slot(link: LinkId) -> usize {
        link.index()
    }

    fn submit(&mut self, now: Now, ticket: Ticket, value: Option<Value>, level: Option<Level>) {
        let (name, partition) = (ticket.key().bytes(), self.layout.partition(ticket.key));
        let (key, sort) =
            partition.as_ref().map_or((&name, &[][..]), |partition| (partition, &name));
        let isin = self.layout.isin(ticket.key);
        let index = isin.as_ref().map(|isin| ("isin", &isin[..]));
        let request = match (value, ticket.kind) {
            (Some(value), _) => {
                self.value.clear();
                value.append_to(&mut self.value);
                let options =
                    WriteOptions { sort, level, index: index.as_slice(), ..Default::default() };
                Request::Put { key, value: &self.value, options }
            }
            (None, Kind::Scan(limit)) => {
                let reverse = self.layout.scans_backwards();
                let range = Range { from: if reverse { &[] } else { sort }, to: None, reverse };
                Request::Page {
                    rows: Rows::Partition { key, range },
                    options: PageOptions { level, limit, ..Default::default() },
                }
            }
            (None, _) => {
                Request::Get { key, options: GetOptions { sort, level, ..Default::default() } }
            }
        };
        self.core.submit(now, request, self.timeout, ticket);
    }

    fn poll_action(&mut self) -> Option<Action<LinkId>> {
        self.core.poll_action().map(|action| match action {
            core::Action::Connect(link, address) => Action::Connect(link, address),
            core::Action::Send(link) => Action::Send(link),
            core::Action::Close(link) => Action::Close(link),
        })
    }

    fn take_unsent(&mut self, now: Now, link: LinkId, out: &mut Vec<u8>) {
        out.extend_from_slice(self.core.unsent(now, link));
        self.core.sent(link, out.len());
    }

    fn receive(
        &mut self,
        now: Now,
        link: LinkId,
        bytes: &[u8],
        mut end: impl FnMut(Ticket, Answer<'_>),
    ) {
        self.core.receive_borrowed(now, link, bytes, |ticket, row| {
            end(ticket, Answer::Found(row.value()));
        });
        self.drain(end);
    }

    fn failed(&mut self, now: Now, link: LinkId, error: io::Error) {
        self.core.closed(now, link, error);
    }

    fn tick(&mut self, now: Now, end: impl FnMut(Ticket, Answer<'_>)) {
        self.core.tick(now);
        self.drain(end);
    }

    fn next_timer(&self) -> Option<Duration> {
        self.core.next_timer()
    }
}
