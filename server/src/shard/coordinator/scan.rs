//! A range scan:
//!
//! 1. Ask as many replicas as are needed for a page, dead rows included.
//! 2. Merge the pages up to the nearest place that all have reached, and repair what differs.
//! 3. Go on until the page of live rows is full, or enough work has been done for one request.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use ringkv_env::Env;
use ringkv_wire::limits::{PAGE_BYTES, PAGE_ROWS_MAX};
use ringkv_wire::message::{Failure, Query, Target};
use ringkv_wire::peer::{Page, ReplicaOperation, Scan};
use ringkv_wire::{Cut, KeyRef, Replicas, Row, Span, encode_key, frame, key_at};

use super::gather::Questions;
use super::{Plan, ROWS_AT_ONCE, Source};
use crate::error::{invalid, misrouted, unavailable};
use crate::shard::Shard;
use crate::shard::outcome::Outcome;

pub(super) const ROUNDS_MAX: usize = 16;
/// What one replica is asked for at a time, at most, and at least once dead rows have been met.
const ROWS_PER_ROUND_MAX: usize = 1024;
const ROWS_PER_LATER_ROUND: usize = 256;

/// A page of live rows in the making.
pub(super) struct Filling {
    rows: Vec<Row>,
    limit: usize,
    bytes: usize,
}

impl Filling {
    pub(super) fn push(&mut self, row: Option<Row>) {
        self.bytes += row.as_ref().map_or(0, |row| row.view().bytes().len());
        self.rows.extend(row);
    }

    pub(super) fn room(&self) -> usize {
        if self.bytes < PAGE_BYTES { self.limit - self.rows.len() } else { 0 }
    }

    pub(super) fn rows_to_ask(&self, is_first_round: bool) -> u32 {
        self.room().clamp(if is_first_round { 1 } else { ROWS_PER_LATER_ROUND }, ROWS_PER_ROUND_MAX)
            as u32
    }

    pub(super) fn finish(self, reached: Option<Cut>) -> Page {
        Page { rows: self.rows, reached }
    }
}

/// What to set aside for it while it is served.
pub(in crate::shard) fn query_bytes(query: &Query) -> usize {
    let target = match &query.target {
        Target::Partition { to, .. } => to.as_ref().map_or(0, Vec::len),
        Target::Term { name, term } => name.len() + term.len(),
        Target::Tokens(_) => 0,
    };
    let cursor = query.cursor.as_ref().map_or(0, Cut::memory_bytes);
    target + cursor + PAGE_BYTES.min(1024 * query.limit as usize)
}

impl<E: Env> Shard<E> {
    pub(in crate::shard) async fn query(
        self: &Rc<Self>,
        key: KeyRef<'_>,
        query: &Query,
        source: Source,
        deadline: Duration,
    ) -> Result<Page, Failure> {
        let attempt = async |plan: &Plan<E>| self.answer_query(plan, key, query, deadline).await;
        self.across_moves(&self.plan(key, source)?, deadline, attempt).await
    }

    async fn answer_query(
        self: &Rc<Self>,
        plan: &Plan<E>,
        key: KeyRef<'_>,
        query: &Query,
        deadline: Duration,
    ) -> Result<Page, Failure> {
        if query.limit == 0 {
            return Err(invalid("a limit is at least 1"));
        }
        let filling =
            Filling { rows: Vec::new(), limit: query.limit.min(PAGE_ROWS_MAX) as usize, bytes: 0 };
        let (table, cursor) = (key.table(), query.cursor.clone());
        let (span, reverse) = match &query.target {
            Target::Term { name, term } => {
                plan.conflicts.require_indexes().map_err(invalid)?;
                return self
                    .lookup(table, (name.as_bytes(), term), cursor, filling, plan.source, deadline)
                    .await;
            }
            &Target::Tokens(tokens) => (tokens.into(), false),
            Target::Partition { to, reverse } => {
                let is_foreign = |cut: &Cut| {
                    cut.key()
                        .is_none_or(|at| (at.table(), at.partition()) != (table, key.partition()))
                };
                if cursor.as_ref().is_some_and(is_foreign) {
                    return Err(invalid("the cursor is of another scan"));
                }
                let mut span = Span::partition(key);
                // No key is below an empty one, so that means no bound, as it does for the start.
                if let Some(to) = to.as_ref().filter(|to| !to.is_empty()) {
                    let mut end = Vec::new();
                    encode_key(&mut end, table, key.partition(), to)?;
                    span.until = Cut::before_key(KeyRef::parse_prefix(&end)?);
                }
                (span, *reverse)
            }
        };
        let Some(span) = span.rest(cursor, reverse) else { return Ok(Page::default()) };
        self.scan(plan, Scan { table, span, reverse, rows_max: 0 }, filling, deadline).await
    }

    async fn scan(
        self: &Rc<Self>,
        plan: &Plan<E>,
        mut scan: Scan,
        mut filling: Filling,
        deadline: Duration,
    ) -> Result<Page, Failure> {
        let mut cursor = None;
        for round in 0..ROUNDS_MAX {
            scan.rows_max = filling.rows_to_ask(round == 0);
            let page = self.read_page(&scan, plan.source, deadline).await?;
            cursor = page.reached;
            for row in page.rows {
                if filling.room() == 0 {
                    let before = Cut::past(row.view().key(), !scan.reverse);
                    return Ok(filling.finish(Some(before)));
                }
                filling.push(self.if_live(plan, Some(row))?);
            }
            match cursor.clone().and_then(|cut| scan.span.clone().rest(Some(cut), scan.reverse)) {
                None => return Ok(filling.finish(None)),
                Some(_) if filling.room() == 0 => break,
                Some(rest) => scan.span = rest,
            }
        }
        Ok(filling.finish(cursor))
    }

    /// The first rows of a span, dead ones too, each of them on as many replicas as are needed.
    pub(super) async fn read_page(
        self: &Rc<Self>,
        scan: &Scan,
        source: Source,
        deadline: Duration,
    ) -> Result<Page, Failure> {
        let first = scan.span.tokens().first;
        let plan = self.plan_for(scan.table, first.slice(), source)?;
        let (view, mut scan, mut edge) = (&plan.routes.view, scan.clone(), None);
        if scan.span.until.token().slice() != first.slice() {
            let end = view.units().end_of_run(first.slice(), scan.table);
            edge = Some(Cut::after_token(end.last_token())).filter(|edge| *edge < scan.span.until);
            scan.span.until = edge.clone().unwrap_or(scan.span.until);
        }
        let body = frame::pack(&key_at(scan.table, first), &scan, &[]);
        let answers = self
            .gather(&plan, &body, Questions::same(ReplicaOperation::Scan), &plan.needed, deadline)
            .await?;
        let mut pages = Vec::new();
        for (member, outcome) in answers {
            let Outcome::Page(page) = outcome else {
                return Err(unavailable("a replica withheld its page"));
            };
            pages.push((member, *page));
        }

        let reached = pages.iter().filter_map(|(_, page)| page.reached.clone());
        let reached = if scan.reverse { reached.max() } else { reached.min() };
        if pages[1..].iter().all(|(_, page)| *page == pages[0].1) {
            return Ok(Page { rows: pages.swap_remove(0).1.rows, reached: reached.or(edge) });
        }
        let is_reached = |row: &Row| {
            reached.as_ref().is_none_or(|cut| cut.is_before(row.view().key()) == scan.reverse)
        };
        let copies = pages
            .into_iter()
            .flat_map(|(member, page)| page.rows.into_iter().map(move |row| (member, row)));
        let mut copies: Vec<_> = copies.filter(|(_, row)| is_reached(row)).collect();
        copies.sort_by(|a, b| a.1.view().key().order(b.1.view().key(), scan.reverse));
        let rows: Vec<_> = copies.chunk_by(|a, b| a.1.view().key() == b.1.view().key()).collect();

        let settle = async |copies: &&[(u16, Row)]| {
            let row =
                copies.iter().map(|it| it.1.clone()).reduce(Row::merge).expect("there is a copy");
            let holders =
                Replicas::from_iter(copies.iter().filter(|it| it.1 == row).map(|it| it.0));
            if !plan.needed.is_met(plan.seats(&holders)) {
                // The row's own slice has the same replicas, but may lie in another of their shards.
                let own = self.plan_of(row.view().key(), source)?;
                if own.cluster().placement_epoch != plan.cluster().placement_epoch {
                    return Err(misrouted());
                }
                self.spread(&own, &row, &holders, &own.needed, deadline).await?;
            }
            Ok::<_, Failure>(row)
        };
        let mut merged = Vec::new();
        for rows in rows.chunks(4 * ROWS_AT_ONCE) {
            for row in join_all(rows.iter().map(settle)).await {
                merged.push(row?);
            }
        }
        Ok(Page { rows: merged, reached: reached.or(edge) })
    }
}
