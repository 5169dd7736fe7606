//! Records that the journal may lack changes, so that an undo can report it even after a restart.
//!
//! Each marker is the name of an empty file, which a full disk usually still accepts:
//!
//! | Name | Meaning |
//! |---|---|
//! | `gap-<time>` | A record was lost, and its key may have its TTL until this Unix time in ms. |
//! | `unsynced-<time>` | The same if the process ends now. It is removed once all records are on disk. |
//! | `was-replica` | Keys came from a primary, whose changes are in that node's journal. |
//! | `peer-<id>` | Keys may have come from the primary with this cluster node id or replication id. |
//! | `self-<id>` | This node has been a primary with this replication id. |

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use safestr_core::types::Millis;

use crate::directory::{ignore_not_found, sync_directory};

const GAP_PREFIX: &str = "gap-";
const UNSYNCED_PREFIX: &str = "unsynced-";
const REPLICA_MARKER: &str = "was-replica";
const PEER_PREFIX: &str = "peer-";
const SELF_PREFIX: &str = "self-";

/// A set of journals is complete only if it includes those of all their peers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PrimaryId {
    Own(String),
    Peer(String),
}

pub struct GapMarkers {
    directory: PathBuf,
    gap_end_time: Option<Millis>,
    unsynced_end_time: Option<Millis>,
}

impl GapMarkers {
    /// An `unsynced` marker from an earlier process becomes a gap.
    pub fn load(directory: &Path) -> io::Result<Self> {
        let directory = PathBuf::from(directory);
        let entries = fs::read_dir(&directory)?.collect::<io::Result<Vec<_>>>()?;
        let mut markers = Self { directory, gap_end_time: None, unsynced_end_time: None };
        for entry in entries {
            let name = entry.file_name().to_string_lossy().into_owned();
            let time = name.strip_prefix(GAP_PREFIX).or(name.strip_prefix(UNSYNCED_PREFIX));
            if let Some(time) = time.and_then(|time| time.parse().ok()) {
                markers.add_gap(time)?;
                if entry.path() != markers.get_path(GAP_PREFIX, markers.gap_end_time.unwrap_or(0)) {
                    fs::remove_file(entry.path()).or_else(ignore_not_found)?;
                }
            }
        }
        Ok(markers)
    }

    /// Whether a marker shows that records of unexpired keys may be missing.
    pub fn has_gap(&self, now: Millis) -> bool {
        self.gap_end_time >= Some(now)
    }

    pub fn was_replica(&self) -> bool {
        self.directory.join(REPLICA_MARKER).exists()
    }

    pub fn add_primary_id(&self, id: &PrimaryId) -> io::Result<()> {
        File::create(self.directory.join(match id {
            PrimaryId::Own(id) => format!("{SELF_PREFIX}{id}"),
            PrimaryId::Peer(id) => format!("{PEER_PREFIX}{id}"),
        }))?;
        sync_directory(&self.directory)
    }

    pub fn list_primary_ids(&self) -> io::Result<Vec<PrimaryId>> {
        let mut ids = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            ids.extend(name.strip_prefix(SELF_PREFIX).map(|id| PrimaryId::Own(id.into())));
            ids.extend(name.strip_prefix(PEER_PREFIX).map(|id| PrimaryId::Peer(id.into())));
        }
        Ok(ids)
    }

    pub fn mark_replica(&self) -> io::Result<()> {
        File::create(self.directory.join(REPLICA_MARKER))?;
        sync_directory(&self.directory)
    }

    pub fn add_gap(&mut self, end_time: Millis) -> io::Result<()> {
        if self.gap_end_time < Some(end_time) {
            self.replace_marker(GAP_PREFIX, self.gap_end_time, end_time)?;
            self.gap_end_time = Some(end_time);
        }
        Ok(())
    }

    /// The marker covers twice the remaining time, so that it is rarely replaced.
    pub fn mark_unsynced(&mut self, end_time: Millis, now: Millis) -> io::Result<()> {
        if self.unsynced_end_time < Some(end_time) {
            let end_time = end_time.saturating_add(end_time.saturating_sub(now).max(0));
            self.replace_marker(UNSYNCED_PREFIX, self.unsynced_end_time, end_time)?;
            self.unsynced_end_time = Some(end_time);
        }
        Ok(())
    }

    pub fn mark_synced(&mut self) -> io::Result<()> {
        let path = self.unsynced_end_time.take().map(|time| self.get_path(UNSYNCED_PREFIX, time));
        path.map_or(Ok(()), fs::remove_file).or_else(ignore_not_found)
    }

    fn replace_marker(&self, prefix: &str, old: Option<Millis>, new: Millis) -> io::Result<()> {
        File::create(self.get_path(prefix, new))?;
        sync_directory(&self.directory)?;
        let old_path = old.map(|time| self.get_path(prefix, time));
        old_path.map_or(Ok(()), fs::remove_file).or_else(ignore_not_found)
    }

    fn get_path(&self, prefix: &str, time: Millis) -> PathBuf {
        self.directory.join(format!("{prefix}{time}"))
    }
}
