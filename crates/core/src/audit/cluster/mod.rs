//! Mines templates from a sample of key names, and finds the shape of each key.
//!
//! The two possible errors are asymmetric. Treating an id as a literal gives too many shapes, and
//! possibly no rule. Treating a literal as an id puts permanent data in the shape of a leak. So a
//! word remains a literal unless the evidence is strong.

mod affixes;
mod byte_set;
mod catalog;
mod counts;
mod lexer;
mod miner;
mod outliers;
mod round;
mod segment;
mod shape_index;
mod slot;
mod template;

pub use byte_set::ByteSet;
pub use catalog::{Catalog, KeyPartition, ShapeEntry, ShapeId};
pub use counts::TtlCounts;
pub use lexer::IdFormat;
pub use miner::SampleKey;
pub use outliers::AffixOutliers;
pub use round::{ClusteringRound, UnclassifiedSample};
pub use slot::Slot;
pub use template::{Template, TemplatePart, truncate_name};
