//! A replica's side of a repair. The leader knows nothing of shards, so their answers are joined.

use std::collections::BTreeMap;

use ringkv_env::Env;
use ringkv_wire::message::Failure;
use ringkv_wire::repair::{FETCH_BYTES_MAX, ROWS_MAX, RepairReply, RepairRequest, Scope, Summary};
use ringkv_wire::{KeyRef, Slice, Span, Tokens};

use crate::control::Control;
use crate::error::invalid;
use crate::mail::Duty;

/// No further shard is asked once an answer has this many chunks.
const CHUNKS_MAX: usize = 256;

impl<E: Env> Control<E> {
    pub(in crate::control) async fn serve_repair(
        &self,
        scope: Scope,
        request: RepairRequest,
    ) -> Result<RepairReply, Failure> {
        let (items, is_fetch) = match request {
            RepairRequest::Summarize { spans, level } => {
                return self.summarize(&scope, &spans, level).await;
            }
            RepairRequest::Fetch(keys) => (keys, true),
            RepairRequest::Store(rows) => (rows, false),
        };
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        for item in items {
            let shard = KeyRef::parse_prefix(&item)?.token().slice().shard(self.shards.count());
            by_shard.entry(shard).or_default().push(item);
        }
        let mut fetched = Vec::new();
        for (shard, items) in by_shard {
            let request =
                if is_fetch { RepairRequest::Fetch(items) } else { RepairRequest::Store(items) };
            match self.ask_shard(shard, &scope, request).await? {
                RepairReply::Rows(rows) => fetched.extend(rows),
                RepairReply::Stored => {}
                other => return Ok(other),
            }
            if fetched.iter().map(Vec::len).sum::<usize>() >= FETCH_BYTES_MAX {
                break;
            }
        }
        Ok(if is_fetch { RepairReply::Rows(fetched) } else { RepairReply::Stored })
    }

    async fn summarize(
        &self,
        scope: &Scope,
        spans: &[Span],
        level: u8,
    ) -> Result<RepairReply, Failure> {
        let reached = spans.last().ok_or_else(|| invalid("no spans were named"))?.until.clone();
        let mut all = Summary { chunks: Vec::new(), reached, rows: 0, lost: Vec::new() };
        for shard in 0..self.shards.count() {
            let own = Span::from(Tokens::from(Slice::of_shard(shard, self.shards.count())));
            let spans: Vec<_> = spans.iter().filter_map(|span| span.overlap(&own)).collect();
            let Some(end) = spans.last().map(|span| span.until.clone()) else { continue };
            let page = match self
                .ask_shard(shard, scope, RepairRequest::Summarize { spans, level })
                .await?
            {
                RepairReply::Summary(page) => page,
                other => return Ok(other),
            };
            all.chunks.extend(page.chunks);
            all.lost.extend(page.lost);
            all.rows += page.rows;
            if page.reached < end || all.rows >= ROWS_MAX || all.chunks.len() >= CHUNKS_MAX {
                all.reached = page.reached;
                break;
            }
        }
        Ok(RepairReply::Summary(all))
    }

    async fn ask_shard(
        &self,
        shard: u16,
        scope: &Scope,
        request: RepairRequest,
    ) -> Result<RepairReply, Failure> {
        self.shards.ask(shard, |reply| Duty::Repair(scope.clone(), request, reply)).await?
    }
}
