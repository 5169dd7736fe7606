//! Collects statistics during a count pass.

mod keyspace_stats;
mod observations;
mod persistent_sample;
mod probe;
mod related_keys;
mod shape_stats;
mod timestamp;

pub use keyspace_stats::KeyspaceStats;
pub use observations::{ObservedCounts, count_observations};
pub use probe::{KeyMetadata, Probe, SamplingMode};
pub use probe::{MAX_EMBEDDED_USAGE, add_name_to_usage};
pub use related_keys::RelatedKeyStats;
pub use shape_stats::{ShapeRuleStats, ShapeStats, truncate_retained_name};
pub use timestamp::WindowPosition;
