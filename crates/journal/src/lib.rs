//! The undo journals and backups on disk. It reads no clock and writes no log.
#![forbid(unsafe_code)]

pub mod backup;
mod directory;
mod format;
mod gaps;
mod store;
pub mod write_ahead;

pub use format::{Block, extend_partition, parse_blocks};
pub use gaps::PrimaryId;
pub use store::{JournalListing, JournalStatus, KeysInGrace, PartitionQuery, Store};
