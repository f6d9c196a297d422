//! Validates and copies a request. Its table id is a guess, which is mended once the table is known.

use ringkv_wire::limits::{STATE_BYTES_MAX, TERM_BYTES_MAX};
use ringkv_wire::message::{Admin, Query, Stamping, Target};
use ringkv_wire::state::{Change, Update};
use ringkv_wire::{
    Kind, Level, Row, RowError, RowFields, TableId, TableSpec, Token, Tokens, encode_key,
};
use smallvec::SmallVec;

use super::operation::{Work, Write};
use super::{Core, Now, Request};
use crate::{BatchRow, Error, PageOptions, Rows, WriteOptions};

#[inline]
fn encode(
    fields: RowFields<'_>,
    BatchRow { sort, value, index }: BatchRow<'_>,
) -> Result<Row, RowError> {
    let terms =
        &SmallVec::<_, 4>::from_iter(index.iter().map(|&(name, term)| (name.as_bytes(), term)));
    let kind = if value.is_some() { Kind::Value } else { Kind::Tombstone };
    RowFields { sort, kind, terms, value: value.unwrap_or_default(), ..fields }.encode()
}

impl<T> Core<T> {
    pub(super) fn prepare(&mut self, now: Now, request: Request<'_>) -> Result<Work, Error> {
        let admin = |admin| Work::Admin(Box::new(admin));
        Ok(match request {
            Request::Get { key, options } => {
                if options.replica.is_some() && options.min_timestamp.is_some() {
                    return Err(Error::invalid(
                        "a read of one replica's copy takes no minimum timestamp",
                    ));
                }
                let (key, at_least) = (
                    self.key(options.table, key, options.sort)?,
                    options.min_timestamp.unwrap_or_default(),
                );
                Work::Get { key, level: options.level, replica: options.replica, at_least }
            }
            Request::Put { key, value, options } => {
                let row = BatchRow { sort: options.sort, value: Some(value), index: options.index };
                self.prepare_write(now, key, Change::Row, options, |fields| encode(fields, row))?
            }
            Request::Delete { key, options } => {
                let row = BatchRow { sort: options.sort, ..Default::default() };
                self.prepare_write(now, key, Change::Row, options, |fields| {
                    encode(RowFields { expiry: None, ..fields }, row)
                })?
            }
            Request::Update { key, change, options } => {
                let row = BatchRow { sort: options.sort, value: Some(&[]), index: options.index };
                self.prepare_write(now, key, change.clone(), options, |fields| encode(fields, row))?
            }
            Request::Batch { options, .. }
                if !options.sort.is_empty() || !options.index.is_empty() =>
            {
                return Err(Error::invalid(
                    "in a batch, each row has its own sort key and index terms",
                ));
            }
            Request::Batch { key, rows, options } => {
                self.prepare_write(now, key, Change::Row, options, |fields| {
                    let rows = rows.iter().map(|&row| encode(fields, row));
                    fields.encode_batch(&rows.collect::<Result<Vec<_>, _>>()?)
                })?
            }
            Request::Page { rows, options } => self.prepare_query(rows, options)?,
            Request::Locate { key, .. } => {
                encode_key(&mut Vec::new(), TableId::default(), key, &[])?;
                Work::Locate(Token::of(key).slice())
            }
            Request::Describe => Work::Describe,
            Request::Status => admin(Admin::Status),
            Request::CreateTable(spec) => {
                spec.validate().map_err(Error::invalid)?;
                admin(Admin::CreateTable(spec.clone()))
            }
            Request::DropTable(name) => {
                TableSpec::new(name).validate().map_err(Error::invalid)?;
                admin(Admin::DropTable { name: name.into() })
            }
            Request::Order(order) => admin(Admin::Order(order.clone())),
            Request::Grant(grant) => admin(Admin::Grant(grant.clone())),
            Request::Revoke(id) => admin(Admin::Revoke(id)),
            Request::Restore { table, row } => Work::Write(Write {
                row: row.clone().in_table(self.table_id(table)),
                level: Some(Level::All),
                stamping: Stamping::Restored,
                clock_corrections: self.clock.corrections,
                skew_refused: false,
                ttl: None,
                update: None,
            }),
            Request::Vitals(_) => admin(Admin::Vitals),
            Request::Flush(_) => admin(Admin::Flush),
            Request::Compact(_) => admin(Admin::Compact),
            Request::AcceptLoss(_) => admin(Admin::AcceptLoss),
            Request::Repair(_) => admin(Admin::Repair),
        })
    }

    #[inline]
    fn prepare_write(
        &mut self,
        now: Now,
        key: &[u8],
        change: Change,
        options: WriteOptions<'_>,
        encode: impl FnOnce(RowFields<'_>) -> Result<Row, RowError>,
    ) -> Result<Work, Error> {
        let WriteOptions { table, level, timestamp, ttl, expires_at, context, .. } = options;
        let update = Some(Update { change, context: context.cloned() })
            .filter(|it| *it != Update::default());
        if ttl.is_some_and(|ttl| ttl.is_zero()) {
            return Err(Error::invalid("a TTL of zero would expire at once; delete the row"));
        } else if update.is_some() && timestamp.is_some() {
            return Err(Error::invalid(
                "a timestamp is for lww tables, and goes with no context, increment or member",
            ));
        } else if update.as_ref().is_some_and(|update| update.size() > STATE_BYTES_MAX) {
            return Err(Error::invalid(format!(
                "a set holds at most {STATE_BYTES_MAX} bytes (2 MiB); spread it over sort keys"
            )));
        }
        let (timestamp, stamping) = match timestamp {
            Some(timestamp) => (timestamp, Stamping::Caller),
            None => (self.clock.stamp(now.wall), Stamping::Fresh),
        };
        let by_ttl = ttl.map(|ttl| self.clock.read(now.wall).later_by(ttl));
        let expiry = by_ttl.into_iter().chain(expires_at).min();
        Ok(Work::Write(Write {
            row: encode(RowFields {
                table: self.table_id(table),
                key,
                timestamp,
                expiry,
                ..Default::default()
            })?,
            level,
            stamping,
            clock_corrections: self.clock.corrections,
            skew_refused: false,
            ttl: ttl.filter(|_| expiry == by_ttl),
            update: update.map(Box::new),
        }))
    }

    /// A lookup's key, and a table's, only spread the work of coordinating.
    fn prepare_query(&mut self, rows: Rows<'_>, options: PageOptions<'_>) -> Result<Work, Error> {
        let PageOptions { table, level, limit, cursor } = options;
        let (key, target) = match rows {
            Rows::Partition { key, range } => {
                self.key(table, key, range.to.unwrap_or_default())?;
                (
                    self.key(table, key, range.from)?,
                    Target::Partition { to: range.to.map(Into::into), reverse: range.reverse },
                )
            }
            Rows::Term { name, term } if name.len().max(term.len()) > TERM_BYTES_MAX => {
                return Err(RowError::TermsTooLarge.into());
            }
            Rows::Term { name, term } => (
                self.key(table, &Token::of(term).0.to_le_bytes(), &[])?,
                Target::Term { name: name.into(), term: term.into() },
            ),
            Rows::Table { part, parts } if part < parts => {
                let start = |part: u32| (u128::from(part) << 64) / u128::from(parts);
                let tokens = Tokens {
                    first: Token(start(part) as u64),
                    last: Token((start(part + 1) - 1) as u64),
                };
                (self.key(table, &part.to_le_bytes(), &[])?, Target::Tokens(tokens))
            }
            Rows::Table { part, parts } => {
                return Err(Error::invalid(format!("there is no part {part} of {parts}")));
            }
        };
        Ok(Work::Query {
            key,
            level,
            query: Query { target, limit, cursor: cursor.cloned() }.into(),
        })
    }

    #[inline]
    fn key(&mut self, table: &str, key: &[u8], sort: &[u8]) -> Result<SmallVec<u8, 64>, RowError> {
        let table = self.table_id(table);
        self.key_scratch.clear();
        encode_key(&mut self.key_scratch, table, key, sort)?;
        Ok(SmallVec::from(&self.key_scratch[..]))
    }

    fn table_id(&self, name: &str) -> TableId {
        let known = self.topology.as_ref().and_then(|topology| topology.table(name));
        known.map_or_else(TableId::default, |table| table.id)
    }
}
