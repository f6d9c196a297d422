//! One page of a range scan: the merged rows of a span, dead ones too, for a bounded amount of work.

use futures_util::future::join_all;
use ringkv_wire::peer::{Page, Scan};
use ringkv_wire::{Cut, KeyRef, Row, TableId};

use crate::read::merge;
use crate::shard::Shard;
use crate::table::{Found, Walk};
use crate::values::Pointer;
use crate::{Error, Host};

/// Rows of other tables count too.
const VISITS_MAX: usize = 4096;

/// A row of the page that may be a large one.
struct Unread {
    at: usize,
    key: Vec<u8>,
    pointers: Vec<Pointer>,
}

impl<E: Host> Shard<E> {
    /// Of `tables`, which are in order, and not of the scan's own.
    pub(crate) async fn read_page(
        &self,
        scan: &Scan,
        tables: &[TableId],
        bytes_max: usize,
    ) -> Result<Page, Error> {
        let rows_max = (scan.rows_max as usize).clamp(1, VISITS_MAX);
        // A page from the memtables waits for nothing else, and one request may ask for many.
        self.pace().await?;
        self.order_memtables().await?;
        // Taken together, they miss no row that a flush moves.
        let (recent, version) =
            (self.recent_rows(&scan.span, scan.reverse, rows_max + 1), self.version());
        let walks = join_all(version.runs.iter().map(|run| Walk::open(self, run, scan))).await;
        let mut walks = walks.into_iter().collect::<Result<Vec<_>, _>>()?;
        let has_more_recent = recent.len() > rows_max;
        let mut recent = recent.into_iter().peekable();

        let (mut rows, mut unread, mut bytes) =
            (Vec::<Option<Row>>::with_capacity(rows_max), Vec::new(), 0);
        let (mut last, mut reached) = (Vec::new(), None);
        for visits in 0.. {
            walks.retain(|walk| walk.key().is_some());
            let is_recent_spent = has_more_recent && recent.peek().is_none();
            let heads = walks.iter().filter_map(Walk::key);
            let next = heads
                .chain(recent.peek().map(|row| row.view().key()))
                .min_by(|a, b| a.order(*b, scan.reverse));
            let is_full = rows.len() >= rows_max || bytes >= bytes_max || visits >= VISITS_MAX;
            if is_recent_spent || is_full && next.is_some() {
                reached = Some(Cut::past(key_in(&last), scan.reverse));
                break;
            }
            let Some(next) = next else { break };
            next.bytes().clone_into(&mut last);

            let (key, mut pointers) = (key_in(&last), Vec::new());
            let is_wanted = tables.binary_search(&key.table()).is_ok();
            let mut best = recent.next_if(|row| row.view().key() == key).filter(|_| is_wanted);
            for walk in walks.iter_mut().filter(|walk| walk.key() == Some(key)) {
                match walk.found().filter(|_| is_wanted) {
                    None => {}
                    Some(Found::Row(row)) => best = merge(best, Some(row)),
                    Some(Found::Pointer(to)) => {
                        pointers.extend(version.values.contains_key(&to.file).then_some(to))
                    }
                }
                walk.step().await?;
            }
            if let Some(largest) = pointers.iter().map(|to| to.row_bytes as usize).max() {
                unread.push(Unread { at: rows.len(), key: last.clone(), pointers });
                bytes += largest;
            } else if best.is_none() {
                continue;
            }
            bytes += best.as_ref().map_or(0, |row| row.view().bytes().len());
            rows.push(best);
        }

        let loads = unread.iter().map(|it| {
            self.merge_large_rows(&version, key_in(&it.key), rows[it.at].clone(), &it.pointers)
        });
        for (row, loaded) in unread.iter().zip(join_all(loads).await) {
            rows[row.at] = loaded?;
        }
        let covered = reached
            .as_ref()
            .and_then(|cut| scan.span.clone().rest(Some(cut.clone()), !scan.reverse));
        let tokens = covered.as_ref().unwrap_or(&scan.span).tokens();
        let now = self.version();
        match version
            .damage
            .iter()
            .chain(&now.damage)
            .find(|damage| tables.iter().any(|&table| damage.may_hide_any(table, tokens)))
        {
            Some(damage) => Err(self.loss(damage)),
            None => Ok(Page { rows: rows.into_iter().flatten().collect(), reached }),
        }
    }
}

fn key_in(bytes: &[u8]) -> KeyRef<'_> {
    KeyRef::parse_prefix(bytes).expect("it was copied from a key")
}
