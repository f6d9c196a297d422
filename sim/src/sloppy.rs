//! Writes at SLOPPY_QUORUM, which are not linearizable. Each key is put once and perhaps deleted or
//! replaced by a value that expires, so what it must hold in the end is plain.

use std::time::Duration;

use ringkv_client::core::{Output, Request};
use ringkv_client::{Error, ErrorKind, Level, Timestamp, WriteOptions};

use crate::workload::TABLE;
use crate::{Client, Path, Testbed};

const KEYS: u32 = 6;
const TIMEOUT: Duration = Duration::from_secs(1);

/// Each key, and whether it must be there. Those that may go either way are left out.
pub(crate) async fn write(
    bed: &Testbed<'_>,
    client: &Client,
    true_time: impl Fn() -> Timestamp,
    end: Duration,
) -> Vec<(Vec<u8>, bool)> {
    let (random, mut expected) = (bed.world.random(), Vec::new());
    let pause = Duration::ZERO..=(end - bed.world.now()) / KEYS;
    let options =
        WriteOptions { table: TABLE, level: Some(Level::SloppyQuorum), ..Default::default() };
    let attempt = async |request: Request<'_>| {
        bed.world.sleep(random.duration(pause.clone())).await;
        match client.call_within(TIMEOUT, request).await {
            Ok(Output::Written(receipt)) => {
                bed.paths.add(Path::StandInCounted, receipt.sloppy.into());
                Ok(receipt.timestamp)
            }
            other => Err(other.as_ref().map_err(Error::kind).expect_err("a write gives a receipt")),
        }
    };
    for key in (0..KEYS).map(|number| format!("sloppy{number}").into_bytes()) {
        let mut is_there = match attempt(Request::Put { key: &key, value: &key, options }).await {
            Err(ErrorKind::Unknown) => continue,
            put => put.ok(),
        };
        if let Some(put_at) = is_there.filter(|_| random.one_in(2)) {
            let options = WriteOptions { timestamp: Some(put_at.next()), ..options };
            let expiring =
                WriteOptions { expires_at: Some(true_time().later_by(TIMEOUT)), ..options };
            let endings = [
                Request::Delete { key: &key, options },
                Request::Put { key: &key, value: b"", options: expiring },
            ];
            match attempt(*random.pick(&endings)).await {
                Ok(_) => is_there = None,
                Err(ErrorKind::Unknown) => continue,
                Err(_) => {}
            }
        }
        expected.push((key, is_there.is_some()));
    }
    expected
}
