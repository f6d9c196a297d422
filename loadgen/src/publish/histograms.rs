//! Latencies as an HdrHistogram interval log, which that project's own tools read too.
//!
//! Each step is one interval, in nanoseconds, tagged `closed-loop` or with its offered rate. If
//! freezes were watched for, a second has the same tag and `-outside-freezes`.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::interval_log::{
    IntervalLogIterator, IntervalLogWriterBuilder, LogEntry, Tag,
};
use hdrhistogram::serialization::{Deserializer, V2DeflateSerializer};

use crate::report::{Latencies, histogram};

const CLOSED_LOOP: &str = "closed-loop";
const OUTSIDE_FREEZES: &str = "-outside-freezes";
const NANOS_PER_MILLI: f64 = 1e6;
const NOT_A_LOG: &str = "it is not a latency.hlog that --report wrote";

pub(super) fn encode(steps: &[&Latencies]) -> Vec<u8> {
    let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut writer = IntervalLogWriterBuilder::new()
        .add_comment("ringkv-loadgen: nanoseconds, tagged with the requests offered a second")
        .with_max_value_divisor(NANOS_PER_MILLI)
        .begin_log_with(&mut log, &mut serializer)
        .expect("memory takes every write");
    let mut start = Duration::ZERO;
    for step in steps {
        let pace = step.rate.map_or(CLOSED_LOOP.into(), |rate| rate.to_string());
        let outside = step.outside_freezes.as_ref().map(|outside| (outside, OUTSIDE_FREEZES));
        for (histogram, suffix) in [(&step.all, "")].into_iter().chain(outside) {
            writer
                .write_histogram(histogram, start, step.length, Tag::new(&(pace.clone() + suffix)))
                .expect("memory takes every write");
        }
        start += step.length;
    }
    log
}

/// Adds a log's requests to `steps`, where those of one offered rate become one step.
pub(super) fn pool(log: &[u8], steps: &mut Vec<Latencies>) -> Result<(), String> {
    let mut is_empty = true;
    for entry in IntervalLogIterator::new(log) {
        let LogEntry::Interval(interval) = entry.map_err(|_| NOT_A_LOG)? else { continue };
        let tag = interval.tag().ok_or(NOT_A_LOG)?;
        let outside = tag.as_str().strip_suffix(OUTSIDE_FREEZES);
        let rate = match outside.unwrap_or(tag.as_str()) {
            CLOSED_LOOP => None,
            digits => Some(digits.parse().map_err(|_| NOT_A_LOG)?),
        };
        let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).map_err(|_| NOT_A_LOG)?;
        let read: Histogram<u64> =
            Deserializer::new().deserialize(&mut &bytes[..]).map_err(|_| NOT_A_LOG)?;

        let at = steps.iter().position(|step| step.rate == rate).unwrap_or_else(|| {
            steps.push(Latencies { rate, ..Latencies::default() });
            steps.len() - 1
        });
        let step = &mut steps[at];
        let pooled = if outside.is_some() {
            step.outside_freezes.get_or_insert_with(histogram)
        } else {
            step.length = step.length.saturating_add(interval.duration());
            &mut step.all
        };
        pooled.add(read).map_err(|_| NOT_A_LOG)?;
        is_empty = false;
    }
    if is_empty { Err(NOT_A_LOG.into()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logs_read_back_exactly_and_pool_by_rate() {
        let step = |rate, nanos: &[u64]| {
            let (mut all, mut outside) = (histogram(), histogram());
            nanos.iter().for_each(|&nanos| all.record(nanos).unwrap());
            outside.record(nanos[0]).unwrap();
            Latencies { rate, length: Duration::from_secs(2), all, outside_freezes: Some(outside) }
        };
        let (peak, slow) = (step(None, &[7, 9_000_000]), step(Some(500), &[1, 2, 3]));
        let mut steps = Vec::new();
        pool(&encode(&[&peak, &slow]), &mut steps).unwrap();
        pool(&encode(&[&slow]), &mut steps).unwrap();

        let [first, second] = &steps[..] else { panic!("{} steps", steps.len()) };
        assert_eq!((first.rate, &first.all), (None, &peak.all));
        assert_eq!(first.outside_freezes, peak.outside_freezes);
        assert_eq!((second.rate, second.all.len(), second.served()), (Some(500), 6, 1.5));
    }

    #[test]
    fn other_files_are_refused() {
        for log in
            ["", "# Results\n", "{}\n", "Tag=fast,0.0,1.0,1.0,AAAA\n", "Tag=5,0.0,1.0,1.0,AAAA\n"]
        {
            assert_eq!(pool(log.as_bytes(), &mut Vec::new()), Err(NOT_A_LOG.into()), "{log}");
        }
    }
}
