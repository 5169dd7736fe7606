//! The tool's journal, in which each block is on disk before its changes are sent to a server.
//!
//! A process appends only to files that it created, so several may share a directory. The files
//! have the format of [`crate::format`], and their names are a stored format too:
//!
//! | Name | Meaning |
//! |---|---|
//! | `sweep-<time>-<server>-<random>.open` | Its writer holds a lock on it, or was killed. An incomplete last block was never applied. |
//! | `sweep-<time>-<server>-<random>.<length>` | It is finished, and has this many bytes. |
//! | `tool-journal` | It is empty. A sweep has used the directory, though it may have no records. |
//! | `primary-<id>` | It is empty. At its modification time, a primary had this replication id. |
//!
//! `<server>` is a number that the caller chooses, in hexadecimal.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use safestr_core::types::Millis;
use xxhash_rust::xxh3::xxh3_64;

use crate::directory::{ignore_not_found, sync_directory};
use crate::format::{Block, VERSION_LINE, has_only_torn_tail, is_damaged, parse_blocks};
use crate::store::{MAX_FILE_BYTES, read_file};

const FILE_PREFIX: &str = "sweep-";
const MARKER_FILE: &str = "tool-journal";
const PRIMARY_PREFIX: &str = "primary-";
const OPEN_EXTENSION: &str = "open";

pub struct Appender {
    directory: PathBuf,
    server_id: u64,
    file: Option<OpenFile>,
}

struct OpenFile {
    handle: File,
    path: PathBuf,
    /// The length of the part that is synced.
    len: u64,
}

pub struct StoredFile {
    pub path: PathBuf,
    pub len: u64,
    /// `None` for a file that was copied from a module's journal.
    pub server_id: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileState {
    Intact,
    /// A running sweep appends to it.
    InUse,
    /// It may lack records of changes that were applied.
    Damaged,
}

/// Creates `directory` and its parents, and marks it as a journal.
pub fn create_directory(directory: &Path) -> io::Result<()> {
    let directory = std::path::absolute(directory)?;
    let new_count = directory.ancestors().take_while(|path| !path.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    directory.ancestors().skip(1).take(new_count).try_for_each(sync_directory)?;
    File::create(directory.join(MARKER_FILE)).map(drop)
}

pub fn is_journal(directory: &Path) -> bool {
    directory.join(MARKER_FILE).exists()
}

/// Records that a primary has `replication_id` now.
pub fn mark_primary(directory: &Path, replication_id: &str) -> io::Result<()> {
    File::create(get_primary_path(directory, replication_id))?.set_modified(SystemTime::now())
}

/// The time since the last [`mark_primary`] for `replication_id`.
pub fn get_primary_mark_age(directory: &Path, replication_id: &str) -> Option<Duration> {
    let metadata = get_primary_path(directory, replication_id).metadata().ok()?;
    Some(metadata.modified().ok()?.elapsed().unwrap_or_default())
}

/// The id comes from a server, so it is hashed to a valid file name.
fn get_primary_path(directory: &Path, replication_id: &str) -> PathBuf {
    directory.join(format!("{PRIMARY_PREFIX}{:x}", xxh3_64(replication_id.as_bytes())))
}

pub fn list_files(directory: &Path) -> io::Result<Vec<StoredFile>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(FILE_PREFIX) || name.starts_with("repair-") {
            let server_id = match name.splitn(4, '-').collect::<Vec<_>>()[..] {
                [_, _, server_id, _] => u64::from_str_radix(server_id, 16).ok(),
                _ => None,
            };
            // Another process may have renamed it. Reading it then reports that.
            let len = path.metadata().map(|metadata| metadata.len()).or_else(ignore_not_found)?;
            files.push(StoredFile { path, len, server_id });
        }
    }
    Ok(files)
}

/// Deletes the finished files whose keys all expired before `time`.
pub fn delete_expired_files(directory: &Path, time: Millis) -> io::Result<()> {
    for file in list_files(directory)?.iter().filter(|file| file.get_final_len().is_some()) {
        let bytes = read_file(&file.path).or_else(ignore_not_found)?;
        let is_expired = parse_blocks(&bytes).all(|block| block.retention_deadline < time);
        if is_expired && file.is_intact(&bytes) {
            fs::remove_file(&file.path).or_else(ignore_not_found)?;
        }
    }
    Ok(())
}

impl StoredFile {
    pub fn read_bytes(&self) -> io::Result<(Vec<u8>, FileState)> {
        let is_in_use = self.is_open()
            && flock(File::open(&self.path)?, FlockOperation::NonBlockingLockShared)
                == Err(Errno::WOULDBLOCK);
        let bytes = read_file(&self.path)?;
        let state = match is_in_use {
            true => FileState::InUse,
            false if self.is_intact(&bytes) => FileState::Intact,
            false => FileState::Damaged,
        };
        Ok((bytes, state))
    }

    fn is_intact(&self, bytes: &[u8]) -> bool {
        match self.is_open() {
            true => has_only_torn_tail(bytes),
            false => {
                !is_damaged(bytes) && self.get_final_len().is_none_or(|len| len == bytes.len())
            }
        }
    }

    fn is_open(&self) -> bool {
        self.path.extension() == Some(OPEN_EXTENSION.as_ref())
    }

    fn get_final_len(&self) -> Option<usize> {
        self.path.extension()?.to_str()?.parse().ok()
    }
}

impl Appender {
    /// Creates no file until the first block.
    pub fn new(directory: &Path, server_id: u64) -> Self {
        Self { directory: directory.into(), server_id, file: None }
    }

    /// Returns when `block` is on disk. After an error, none of its changes may be applied.
    pub fn append_block(&mut self, block: &Block) -> io::Result<()> {
        let mut file = match self.file.take() {
            Some(file) if file.len < MAX_FILE_BYTES => file,
            // The full file stays locked until its successor is, so a running sweep always shows.
            _full_file => self.create_file(block.time)?,
        };
        let bytes = [if file.len == 0 { VERSION_LINE } else { &[] }, &block.encode()].concat();
        file.handle.write_all(&bytes)?;
        file.handle.sync_data()?;
        file.len += bytes.len() as u64;
        self.file = Some(file);
        Ok(())
    }

    fn create_file(&self, time: Millis) -> io::Result<OpenFile> {
        let (handle, path) = tempfile::Builder::new()
            .prefix(&format!("{FILE_PREFIX}{time}-{:x}-", self.server_id))
            .suffix(&format!(".{OPEN_EXTENSION}"))
            .tempfile_in(&self.directory)?
            .keep()?;
        flock(&handle, FlockOperation::LockExclusive)?;
        sync_directory(&self.directory)?;
        Ok(OpenFile { handle, path, len: 0 })
    }
}

/// If a step fails, the file keeps its name, under which it is also valid.
impl Drop for OpenFile {
    fn drop(&mut self) {
        if self.len == 0 {
            _ = fs::remove_file(&self.path);
        } else if self.handle.set_len(self.len).and_then(|()| self.handle.sync_data()).is_ok() {
            _ = fs::rename(&self.path, self.path.with_extension(self.len.to_string()));
        }
    }
}

#[cfg(test)]
mod tests {
    use safestr_core::expiry::undo_record::UndoRecord;

    use super::*;

    fn create_block(retention_deadline: Millis) -> Block {
        Block {
            time: 1,
            retention_deadline,
            records: vec![UndoRecord::new(0, b"k", retention_deadline, 0)],
        }
    }

    fn list_states(directory: &Path) -> Vec<FileState> {
        list_files(directory).unwrap().iter().map(|file| file.read_bytes().unwrap().1).collect()
    }

    #[test]
    fn a_finished_file_is_damaged_by_any_truncation() {
        let directory = tempfile::tempdir().unwrap();
        let mut appender = Appender::new(directory.path(), 0xab);
        (0..2).for_each(|_| appender.append_block(&create_block(9)).unwrap());
        assert_eq!(list_states(directory.path()), [FileState::InUse]);
        drop(appender);
        assert_eq!(list_states(directory.path()), [FileState::Intact]);
        let file = list_files(directory.path()).unwrap().remove(0);
        assert_eq!(file.server_id, Some(0xab));
        for len in (0..file.len).rev() {
            File::options().write(true).open(&file.path).unwrap().set_len(len).unwrap();
            assert_eq!(list_states(directory.path()), [FileState::Damaged]);
        }
    }

    #[test]
    fn only_finished_files_whose_keys_have_expired_are_deleted() {
        let directory = tempfile::tempdir().unwrap();
        let [_open_appender, finished_appenders @ ..] = [5, 5, 20].map(|retention_deadline| {
            let mut appender = Appender::new(directory.path(), retention_deadline as u64);
            appender.append_block(&create_block(retention_deadline)).unwrap();
            appender
        });
        drop(finished_appenders);
        delete_expired_files(directory.path(), 10).unwrap();
        let files = list_files(directory.path()).unwrap();
        let mut remaining_files: Vec<_> =
            files.iter().map(|file| (file.server_id, file.is_open())).collect();
        remaining_files.sort();
        assert_eq!(remaining_files, [(Some(5), true), (Some(20), false)]);
    }
}
