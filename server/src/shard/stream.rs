//! Rows on their way to a new replica, a page at a time, straight from shard to shard.

use std::rc::Rc;

use ringkv_env::Env;
use ringkv_wire::limits::PAGE_BYTES;
use ringkv_wire::message::Failure;
use ringkv_wire::peer::{Page, ReplicaOperation, ReplicaRequest, Stream};
use ringkv_wire::{Row, Span, frame, key_at};

use super::Shard;
use super::outcome::{Inbox, Outcome};
use crate::error::{declined, invalid, misrouted, unavailable};
use crate::mail::{Intake, Streamed};

fn bytes_of(rows: &[Row]) -> usize {
    rows.iter().map(|row| row.view().bytes().len()).sum()
}

impl<E: Env> Shard<E> {
    /// Fetches one page and syncs it.
    pub(super) async fn take_in(
        &self,
        Intake { placement_epoch, source, stream }: Intake,
    ) -> Result<Streamed, Failure> {
        let (routes, inbox, first) =
            (self.routes(), Rc::<Inbox>::default(), stream.spans[0].tokens().first);
        let source = routes.view.place_of(source).ok_or_else(misrouted)?;
        let request = ReplicaRequest {
            placement_epoch,
            ..ReplicaRequest::new(&routes.view.cluster, ReplicaOperation::Stream)
        };
        let body = frame::pack(&key_at(stream.tables[0], first), &stream, &[]);
        routes.peer(source).call(first.slice(), request, &body, inbox.caller());
        let Page { rows, reached } = match inbox.next().await {
            Outcome::Page(page) => *page,
            Outcome::Failed(failure) => return Err(*failure),
            _ => Page::default(),
        };
        let reached = reached.ok_or_else(|| unavailable("a replica withheld its page"))?;
        let record = Vec::from_iter(rows.iter().map(Row::view));
        record.iter().try_for_each(|row| self.may_serve(placement_epoch, row.key()))?;
        if !record.is_empty() {
            let commit = async { self.engine.write(&record)?.await };
            commit.await.map_err(|error| declined(&error))?;
        }
        Ok(Streamed { reached, bytes: bytes_of(&rows) as u64 })
    }

    /// Spans that go on into the next shard are read only up to there.
    pub(super) async fn stream_here(&self, packed: &[u8]) -> Result<Outcome, Failure> {
        let (Stream { mut tables, spans, bytes }, _) = frame::unpack(packed)?;
        tables.extend(Vec::from_iter(tables.iter().map(|table| table.index())));
        let (own, mut room, mut all) =
            (Span::from(self.tokens()), (bytes as usize).clamp(1, PAGE_BYTES), Page::default());
        for span in spans.iter().map_while(|span| span.overlap(&own)) {
            let end = span.until.clone();
            let page = self
                .engine
                .read_rows(span, &tables, room)
                .await
                .map_err(|error| declined(&error))?;
            room =
                if page.reached.is_some() { 0 } else { room.saturating_sub(bytes_of(&page.rows)) };
            all.rows.extend(page.rows);
            all.reached = page.reached.or(Some(end));
            if room == 0 {
                break;
            }
        }
        all.reached
            .is_some()
            .then(|| Outcome::Page(all.into()))
            .ok_or_else(|| invalid("the span is not this shard's"))
    }
}
