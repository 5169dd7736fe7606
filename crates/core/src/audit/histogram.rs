//! Key counts by duration, for TTLs and for idle times.

use crate::policy::duration::{DAY, HOUR, MINUTE};
use crate::types::Millis;

const BUCKET_LABELS: [&str; 6] = ["<1m", "<1h", "<1d", "<7d", "<30d", ">=30d"];
const BUCKET_LIMITS_MS: [Millis; 5] = [MINUTE, HOUR, DAY, 7 * DAY, 30 * DAY];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Histogram([u64; BUCKET_LABELS.len()]);

impl Histogram {
    pub fn add_duration(&mut self, duration: Millis) {
        self.0[find_bucket(duration)] += 1;
    }

    pub fn add_histogram(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, other_count)| *count += other_count);
    }

    /// Yields each bucket's label and count.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + Clone + use<> {
        BUCKET_LABELS.into_iter().zip(self.0)
    }

    /// Sums the bucket of `duration` and the later ones.
    pub fn count_durations_from(&self, duration: Millis) -> u64 {
        self.0[find_bucket(duration)..].iter().sum()
    }

    /// Returns the same distribution with a sum of exactly `total`, or `None` if it is empty.
    pub fn scale_to_total(self, total: u64) -> Option<Self> {
        let sample_count = u128::from(self.count_durations_from(0));
        let scale_count = |count: u64| u128::from(count) * u128::from(total) / sample_count;
        let mut cumulative_count = 0;
        (sample_count > 0).then(|| {
            Self(self.0.map(|count| {
                cumulative_count += count;
                (scale_count(cumulative_count) - scale_count(cumulative_count - count)) as u64
            }))
        })
    }
}

fn find_bucket(duration: Millis) -> usize {
    BUCKET_LIMITS_MS.partition_point(|&limit| limit <= duration)
}
