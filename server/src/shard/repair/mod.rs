//! A shard's part in a repair: it feeds the control core hashes and rows, and stores what it lacks.

mod page;

use ringkv_env::{Env, PlantedBug};
use ringkv_wire::message::Failure;
use ringkv_wire::repair::{FETCH_BYTES_MAX, RepairReply, RepairRequest, Scope, Summary};
use ringkv_wire::{Cut, KeyRef, RowRef, Span, TableId, Timestamp};

use self::page::Page;
use super::Shard;
use super::throttle::Throttle;
use crate::error::{changed, declined, invalid};

const ROWS_PER_LOOK_AT_CLOCK: u64 = 64;
/// One log record.
const STORE_BYTES: usize = 64 << 10;

/// Ends a request early, with this answer.
type Stop = Result<RepairReply, Failure>;

impl<E: Env> Shard<E> {
    pub(super) async fn repair(
        &self,
        scope: &Scope,
        request: RepairRequest,
    ) -> Result<RepairReply, Failure> {
        let work = async {
            self.guard(scope)?;
            // Writes of an earlier placement are refused from now on, and those accepted must show.
            self.engine.settle().await.map_err(|error| Err(declined(&error)))?;
            let reply = match request {
                RepairRequest::Summarize { spans, level } => {
                    RepairReply::Summary(self.summarize(scope, &spans, level).await.map_err(Err)?)
                }
                RepairRequest::Fetch(keys) => RepairReply::Rows(self.fetch(&keys).await),
                RepairRequest::Store(rows) => self.store_rows(scope, &rows).await?,
            };
            // Other replicas will purge on the word that this one has these rows.
            self.engine.settle().await.map_err(|error| Err(declined(&error)))?;
            self.guard(scope).map(|()| reply)
        };
        work.await.or_else(|stop: Stop| stop)
    }

    /// The leader must mean the same tables, and leave out all that may have been purged here.
    fn guard(&self, scope: &Scope) -> Result<(), Stop> {
        if scope.epoch != self.epoch() {
            self.notice_other_epoch();
            return Err(Err(changed()));
        }
        match self.floors.get().safe_point.join(scope.horizon) {
            horizon if horizon == scope.horizon => Ok(()),
            horizon => Err(Ok(RepairReply::Horizon(horizon))),
        }
    }

    async fn summarize(
        &self,
        scope: &Scope,
        spans: &[Span],
        level: u8,
    ) -> Result<Summary, Failure> {
        let view = self.routes().view.clone();
        let floor = |table: TableId| -> Option<Timestamp> {
            let table = view.cluster.table(table)?;
            scope.tables.binary_search(&table.id).is_ok().then(|| scope.horizon.floor(table))
        };
        let lost = || self.engine.lost_tokens(|table| floor(table).is_some());
        let lost_before = lost();
        let skips_deletes = self.env.has_bug(PlantedBug::RepairSkipsDeletes);
        let mut page = Page::new(spans, level).ok_or_else(|| invalid("no spans were named"))?;
        let (mut throttle, mut visits, mut is_cut_short) = (Throttle::new(self), 0, true);
        while let Some(Span { after, .. }) = page.next_span().filter(|_| is_cut_short) {
            is_cut_short = false;
            let first = after.as_ref().map(Cut::next_token).unwrap_or_default();
            let scan = self.engine.scan(first, after.as_ref().and_then(Cut::key), async |row| {
                let counts = floor(row.key.table()).is_some_and(|floor| {
                    row.dead_since.is_none_or(|since| since >= floor && !skips_deletes)
                });
                visits += 1;
                if visits % ROWS_PER_LOOK_AT_CLOCK == 0 {
                    throttle.rest().await;
                }
                let flow = page.visit(row, counts);
                is_cut_short = flow.is_break();
                flow
            });
            scan.await.map_err(|error| declined(&error))?;
        }
        Ok(page.finish([lost_before, lost()].concat()))
    }

    async fn fetch(&self, keys: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let (mut rows, mut bytes, mut throttle) = (Vec::new(), 0, Throttle::new(self));
        for key in keys.iter().filter_map(|key| KeyRef::parse_prefix(key).ok()) {
            if bytes < FETCH_BYTES_MAX
                && let Ok(Some(row)) = self.engine.get_surviving(key).await
            {
                bytes += row.view().bytes().len();
                rows.push(row.view().bytes().to_vec());
            }
            self.env.pace().await;
            throttle.rest().await;
        }
        rows
    }

    async fn store_rows(&self, scope: &Scope, rows: &[Vec<u8>]) -> Result<RepairReply, Stop> {
        let (mut rows, mut throttle) = (rows.iter().peekable(), Throttle::new(self));
        while rows.peek().is_some() {
            self.guard(scope)?;
            let (mut record, mut bytes) = (Vec::new(), 0);
            while let Some(row) = rows.next_if(|_| bytes < STORE_BYTES) {
                bytes += row.len();
                let row = RowRef::parse(row).map_err(|error| Err(error.into()))?;
                self.may_serve(self.routes().view.cluster.placement_epoch, row.key())
                    .map_err(Err)?;
                record.push(row);
            }
            let commit = async { self.engine.write(&record)?.await };
            commit.await.map_err(|error| Err(declined(&error)))?;
            throttle.rest().await;
        }
        Ok(RepairReply::Stored)
    }
}
