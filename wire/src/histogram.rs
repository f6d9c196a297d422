//! Counts of durations, small enough to send and exact to add and subtract.

use std::iter::zip;
use std::time::Duration;

/// Each doubling is cut into this many buckets, as a power of two.
const STEP_BITS: u32 = 2;
const STEPS: usize = 1 << STEP_BITS;

/// In whole microseconds. A bucket is at most a quarter as wide as its start.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Histogram {
    counts: Vec<u64>,
    nanos: u64,
}

#[inline]
fn bucket_of(micros: u32) -> usize {
    let shift = (micros | 1).ilog2().saturating_sub(STEP_BITS);
    STEPS * shift as usize + (micros >> shift) as usize
}

fn start_of(bucket: usize) -> Duration {
    let shift = (bucket / STEPS).saturating_sub(1).min(u32::BITS as usize);
    Duration::from_micros(((bucket - STEPS * shift) as u64) << shift)
}

impl Histogram {
    #[inline]
    pub fn record(&mut self, time: Duration) {
        self.add(time, 1);
    }

    /// Records `time` so many times.
    #[inline]
    pub fn add(&mut self, time: Duration, count: u64) {
        let nanos = time.as_nanos() as u64;
        let bucket = bucket_of((nanos / 1000).try_into().unwrap_or(u32::MAX));
        if bucket >= self.counts.len() {
            self.counts.resize(bucket + 1, 0);
        }
        self.counts[bucket] += count;
        self.nanos = self.nanos.wrapping_add(nanos.wrapping_mul(count));
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.nanos)
    }

    /// Exact if `micros` is a power of two.
    pub fn count_below(&self, micros: u32) -> u64 {
        self.counts.iter().take(bucket_of(micros)).sum()
    }

    /// The end of the bucket that holds it. `None` if nothing was recorded.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let (rank, mut seen) = ((share * self.count() as f64).ceil().max(1.0) as u64, 0);
        let is_reached = |count: &u64| {
            seen += count;
            seen >= rank
        };
        self.counts.iter().position(is_reached).map(|bucket| start_of(bucket + 1))
    }

    /// What was recorded since it was `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let mut counts = self.counts.clone();
        zip(&mut counts, &earlier.counts).for_each(|(now, was)| *now = now.saturating_sub(*was));
        Self { counts, nanos: self.nanos.wrapping_sub(earlier.nanos) }
    }
}

impl<'a> std::iter::Sum<&'a Self> for Histogram {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut sum, part| {
            sum.counts.resize(sum.counts.len().max(part.counts.len()), 0);
            zip(&mut sum.counts, &part.counts).for_each(|(sum, count)| *sum += count);
            Self { nanos: sum.nanos.wrapping_add(part.nanos), ..sum }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_holds_its_times_closely() {
        for micros in (0..5000).chain([1 << 20, u32::MAX]) {
            let (bucket, time) = (bucket_of(micros), Duration::from_micros(micros.into()));
            assert!((start_of(bucket)..start_of(bucket + 1)).contains(&time), "{micros}");
            assert!(start_of(bucket + 1) <= time * 5 / 4 + Duration::from_micros(1));
        }
    }

    #[test]
    fn quantiles_follow_sums_and_differences() {
        let [mut fast, mut slow] = <[Histogram; 2]>::default();
        (0..98).for_each(|_| fast.record(Duration::from_micros(100)));
        (0..2).for_each(|_| slow.record(Duration::from_micros(4096)));
        let both: Histogram = [&fast, &slow].into_iter().sum();
        assert_eq!(
            [0.5, 0.98, 0.99].map(|share| both.quantile(share).unwrap().as_micros()),
            [112, 112, 5120]
        );
        assert_eq!([64, 128, 4096, 8192].map(|micros| both.count_below(micros)), [0, 98, 98, 100]);
        assert_eq!((both.since(&fast), fast.since(&fast).quantile(0.5)), (slow, None));
    }
}
