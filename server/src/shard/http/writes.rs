//! Puts, deletes, batches and updates. The node does what the client library would: it stamps a
//! write, and restamps it once if it is stale.

use http_body_util::Full;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use ringkv_env::Env;
use ringkv_wire::json::Record;
use ringkv_wire::limits::{BATCH_BYTES_MAX, VALUE_BYTES_MAX};
use ringkv_wire::message::{Answer, Stamping};
use ringkv_wire::state::{Change, Update};
use ringkv_wire::vitals::RequestKind;
use ringkv_wire::{Conflicts, Kind, Row, RowError, RowFields, Timestamp};

use super::Response;
use super::call::{Call, TIMEOUT, TIMESTAMP_HEADER, retrying, upload};
use super::problem::Problem;
use crate::error::unavailable;
use crate::shard::meter::Subject;

const SLOPPY_HEADER: &str = "ringkv-sloppy";

impl<E: Env> Call<'_, E> {
    /// A tombstone if there is no value. It has yet to be stamped.
    fn row_of(
        &self,
        sort: &[u8],
        value: Option<&[u8]>,
        terms: &[(String, Vec<u8>)],
    ) -> Result<Row, RowError> {
        let terms = &Vec::from_iter(terms.iter().map(|(name, term)| (name.as_bytes(), &term[..])));
        let kind = if value.is_some() { Kind::Value } else { Kind::Tombstone };
        let (table, key, value) = (self.table, &self.key, value.unwrap_or_default());
        RowFields { table, key, sort, kind, terms, value, ..Default::default() }.encode()
    }

    pub(super) async fn put(self, body: Incoming) -> Result<Response, Problem> {
        let (value, _room) =
            upload(self.shard, body, (VALUE_BYTES_MAX, RowError::ValueTooLarge)).await?;
        self.write(
            self.row_of(&self.parameters.sort, Some(&value), &self.parameters.index)?,
            Change::Row,
        )
        .await
    }

    pub(super) async fn delete(self) -> Result<Response, Problem> {
        self.write(self.row_of(&self.parameters.sort, None, &[])?, Change::Row).await
    }

    pub(super) async fn batch(self, body: Incoming) -> Result<Response, Problem> {
        let (records, _room) = self.records(body, "rows", Record::BATCH_FIELDS).await?;
        if records.len() * self.key.len() > BATCH_BYTES_MAX {
            return Err(RowError::BatchSize.into());
        }
        let rows = records.iter().map(|it| {
            self.row_of(&it.sort, it.values.first().map(|value| &value.0[..]), &it.terms)
        });
        let fields = RowFields { table: self.table, key: &self.key, ..Default::default() };
        self.write(fields.encode_batch(&rows.collect::<Result<Vec<_>, _>>()?)?, Change::Row).await
    }

    pub(super) async fn increment(self) -> Result<Response, Problem> {
        let change = Change::Increment(self.parameters.delta.unwrap_or(1));
        self.write(self.row_of(&self.parameters.sort, Some(&[]), &[])?, change).await
    }

    pub(super) async fn change_set(self) -> Result<Response, Problem> {
        let (add, remove) = (self.parameters.add.clone(), self.parameters.remove.clone());
        if add.is_empty() && remove.is_empty() {
            return Err(Problem::invalid("name members with add or remove"));
        }
        self.write(
            self.row_of(&self.parameters.sort, Some(&[]), &[])?,
            Change::Members { add, remove },
        )
        .await
    }

    async fn write(&self, mut row: Row, change: Change) -> Result<Response, Problem> {
        let (shard, source, parameters) = (self.shard, self.source()?, &self.parameters);
        let (_permit, deadline) = shard.admit(row.view().bytes().len(), TIMEOUT)?;
        let now = Timestamp(shard.env.wall_micros());
        let (mut stamping, mut timestamp) =
            parameters.timestamp.map_or((Stamping::Fresh, now), |own| (Stamping::Caller, own));
        let update = Update { change, context: parameters.context.clone() };
        // An `lww` write says why a timestamp or a batch is out of place.
        let fits_update = stamping == Stamping::Fresh && row.view().kind() != Kind::Batch;
        let is_update = update != Update::default() || self.conflicts != Conflicts::Lww;
        let is_update = is_update && (fits_update || self.conflicts == Conflicts::Lww);

        let is_sloppy = loop {
            row = row.restamped(timestamp, parameters.ttl.map(|ttl| now.later_by(ttl)));
            let attempt = async || {
                let plan = shard.plan(row.view().key(), source)?;
                match is_update {
                    true => Box::pin(shard.update(&plan, &row, &update, deadline)).await,
                    false => shard.write(&plan, &row, stamping, deadline).await,
                }
            };
            let kind = if is_update { RequestKind::Update } else { RequestKind::Write };
            match retrying(shard, Subject::row(kind, row.view().key()), deadline, attempt).await? {
                Answer::Done => break false,
                Answer::Sloppy => break true,
                // A raised stamp is not checked, so this does not go on.
                Answer::Stale { highest } => {
                    (stamping, timestamp) = (Stamping::Raised, highest.next())
                }
                Answer::Superseded => return Err(Problem::superseded()),
                _ => return Err(unavailable("the node's clock jumped; try again").into()),
            }
        };
        let mut response = Response::new(Full::default());
        *response.status_mut() = StatusCode::NO_CONTENT;
        if is_sloppy {
            response.headers_mut().insert(SLOPPY_HEADER, HeaderValue::from_static("true"));
        }
        if !is_update {
            response.headers_mut().insert(TIMESTAMP_HEADER, timestamp.0.into());
        }
        Ok(response)
    }
}
