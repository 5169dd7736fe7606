//! The file of `safestr sweep --backup`. This is a stored format: later releases must read it.
//!
//! It is a line with the version, and then blocks. Every number has 8 bytes, in little-endian order.
//!
//! | Part | Contents |
//! |---|---|
//! | a block's header | the length of its entries, their XXH3, and the XXH3 of those two numbers |
//! | an entry | the database, the new deadline, the previous deadline or 0, the name's length and the value's; then the name, and the value as `DUMP` returned it |
//!
//! The first block may be one entry with the database -1, whose name is the swept server's address.

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use safestr_core::types::{Db, Millis};
use xxhash_rust::xxh3::xxh3_64;

use crate::directory::sync_directory;

const VERSION_LINE: &[u8] = b"safestr backup 1\n";
const HEADER_LEN: u64 = 24;
const FILE_MODE: u32 = 0o600;
const SOURCE_DB: Db = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackupEntry<'a> {
    pub db: Db,
    pub name: &'a [u8],
    pub deadline: Millis,
    pub previous_deadline: Option<Millis>,
    pub dump: &'a [u8],
}

/// Encoded entries.
#[derive(Default)]
pub struct BackupBlock(Vec<u8>);

pub struct BackupWriter {
    file: File,
    len: u64,
}

pub struct BackupReader {
    file: File,
    /// Oldest first.
    blocks: Vec<BlockLocation>,
    pub ending: Ending,
}

struct BlockLocation {
    offset: u64,
    len: u64,
    checksum: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Complete,
    /// The file ends within a block.
    Truncated,
    /// A header is damaged, so the blocks after it cannot be found.
    Damaged,
}

impl BackupBlock {
    pub fn add_entry(&mut self, entry: BackupEntry) {
        let BackupEntry { db, name, deadline, previous_deadline, dump } = entry;
        let (name_len, dump_len) = (name.len() as i64, dump.len() as i64);
        let numbers = [db.into(), deadline, previous_deadline.unwrap_or(0), name_len, dump_len];
        for part in [numbers.map(i64::to_le_bytes).as_flattened(), name, dump] {
            self.0.extend_from_slice(part);
        }
    }

    pub fn get_byte_count(&self) -> usize {
        self.0.len()
    }

    pub fn iter_entries(&self) -> impl Iterator<Item = BackupEntry<'_>> {
        self.parse_entries().filter(|entry| entry.db != SOURCE_DB)
    }

    fn parse_entries(&self) -> impl Iterator<Item = BackupEntry<'_>> {
        let mut remaining_bytes = &self.0[..];
        std::iter::from_fn(move || {
            let [db, deadline, previous_deadline, name_len, dump_len] =
                parse_numbers(remaining_bytes.split_off(..40)?);
            let name = remaining_bytes.split_off(..name_len as usize)?;
            let dump = remaining_bytes.split_off(..dump_len as usize)?;
            let previous_deadline = (previous_deadline != 0).then_some(previous_deadline as Millis);
            let (db, deadline) = (db as Db, deadline as Millis);
            Some(BackupEntry { db, name, deadline, previous_deadline, dump })
        })
    }
}

fn parse_numbers<const N: usize>(bytes: &[u8]) -> [u64; N] {
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}

impl BackupWriter {
    /// Creates the file, or appends to an earlier backup, whose keys may have expired by now.
    /// `source` is the server's address. A file has only one, since an undo restores all its keys.
    pub fn open(path: &Path, source: &str) -> io::Result<Self> {
        let file =
            File::options().read(true).append(true).create(true).mode(FILE_MODE).open(path)?;
        match flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Err(io::Error::other("another sweep is writing it")),
            result => result?,
        }
        let reader = BackupReader::from_file(file)?;
        if let Some(other_source) = reader.read_source()?.filter(|address| address != source) {
            return Err(io::Error::other(format!(
                "it has the keys of {other_source}, which an undo would restore on {source}: name a new file"
            )));
        }
        let BackupReader { file, blocks, ending } = reader;
        if ending == Ending::Damaged {
            return Err(io::Error::other("it is damaged: keep it, and name a new file"));
        }
        file.set_permissions(Permissions::from_mode(FILE_MODE))?;
        // The keys of an incomplete block never got their TTL.
        let len = blocks.last().map_or(0, |block| block.offset + block.len);
        file.set_len(len)?;
        let mut writer = Self { file, len };
        if len == 0 {
            writer.append_parts(&[VERSION_LINE])?;
            let (mut block, name) = (BackupBlock::default(), source.as_bytes());
            block.add_entry(BackupEntry {
                db: SOURCE_DB,
                name,
                deadline: 0,
                previous_deadline: None,
                dump: b"",
            });
            writer.append_block(&block)?;
        }
        std::path::absolute(path)?.parent().map_or(Ok(()), sync_directory)?;
        Ok(writer)
    }

    /// Returns when `block` is on disk.
    pub fn append_block(&mut self, block: &BackupBlock) -> io::Result<()> {
        let numbers = [block.0.len() as u64, xxh3_64(&block.0)].map(u64::to_le_bytes);
        let numbers = numbers.as_flattened();
        self.append_parts(&[numbers, &xxh3_64(numbers).to_le_bytes(), &block.0])
    }

    fn append_parts(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        // An earlier failure may have left a part of a block.
        self.file.set_len(self.len)?;
        let result = parts.iter().try_for_each(|part| self.file.write_all(part));
        result
            .and_then(|()| self.file.sync_data())
            .inspect_err(|_| _ = self.file.set_len(self.len))?;
        self.len += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        Ok(())
    }
}

impl BackupReader {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::from_file(File::open(path)?)
    }

    fn from_file(file: File) -> io::Result<Self> {
        let (metadata, mut version_line) = (file.metadata()?, Vec::new());
        if metadata.is_file() {
            (&file).take(VERSION_LINE.len() as u64).read_to_end(&mut version_line)?;
        }
        if !metadata.is_file() || !VERSION_LINE.starts_with(&version_line) {
            return Err(io::Error::other("it is not a backup file that this release can read"));
        }
        let (mut blocks, mut offset) = (Vec::new(), VERSION_LINE.len() as u64);
        let ending = loop {
            if offset == metadata.len() {
                break Ending::Complete;
            } else if offset + HEADER_LEN > metadata.len() {
                break Ending::Truncated;
            }
            let mut header = [0; HEADER_LEN as usize];
            file.read_exact_at(&mut header, offset)?;
            offset += HEADER_LEN;
            let [len, checksum, header_checksum] = parse_numbers(&header);
            if xxh3_64(&header[..16]) != header_checksum {
                break Ending::Damaged;
            } else if len > metadata.len() - offset {
                break Ending::Truncated;
            }
            blocks.push(BlockLocation { offset, len, checksum });
            offset += len;
        };
        Ok(Self { file, blocks, ending })
    }

    /// Yields the newest block first, and `None` for a damaged one.
    pub fn iter_blocks(&self) -> impl Iterator<Item = io::Result<Option<BackupBlock>>> {
        self.blocks.iter().rev().map(|location| self.read_block(location))
    }

    /// The address of the server whose keys the file has, if it records one.
    pub fn read_source(&self) -> io::Result<Option<String>> {
        let Some(location) = self.blocks.first() else { return Ok(None) };
        let block = self.read_block(location)?.unwrap_or_default();
        let entry = block.parse_entries().find(|entry| entry.db == SOURCE_DB);
        Ok(entry.map(|entry| String::from_utf8_lossy(entry.name).into_owned()))
    }

    fn read_block(&self, location: &BlockLocation) -> io::Result<Option<BackupBlock>> {
        let mut bytes = vec![0; location.len as usize];
        self.file.read_exact_at(&mut bytes, location.offset)?;
        Ok((xxh3_64(&bytes) == location.checksum).then_some(BackupBlock(bytes)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const ENTRIES: [BackupEntry; 2] = [
        BackupEntry { db: 0, name: b"a", deadline: 7, previous_deadline: None, dump: b"\0first" },
        BackupEntry { db: 3, name: b"\xff", deadline: 8, previous_deadline: Some(9), dump: b"" },
    ];
    const STORED_FILE: &[u8] = include_bytes!("../../../tests/stored/backup-1");

    fn append_entry(path: &Path, entry: BackupEntry) {
        let mut block = BackupBlock::default();
        block.add_entry(entry);
        BackupWriter::open(path, "host:6379").unwrap().append_block(&block).unwrap();
    }

    fn read_blocks(path: &Path) -> io::Result<(Vec<Option<BackupBlock>>, Ending)> {
        let reader = BackupReader::open(path)?;
        Ok((reader.iter_blocks().collect::<io::Result<_>>()?, reader.ending))
    }

    #[test]
    fn a_file_of_version_1_opens_with_its_newest_entry_first() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, STORED_FILE).unwrap();
        let (blocks, ending) = read_blocks(file.path()).unwrap();
        let entries: Vec<_> = blocks.iter().flatten().flat_map(BackupBlock::iter_entries).collect();
        assert_eq!((entries, ending), (vec![ENTRIES[1], ENTRIES[0]], Ending::Complete));
    }

    #[test]
    fn appending_replaces_an_incomplete_last_block() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for missing_len in [1, 41, 50] {
            fs::write(&file, &STORED_FILE[..STORED_FILE.len() - missing_len]).unwrap();
            assert_eq!(read_blocks(file.path()).unwrap().1, Ending::Truncated);
            append_entry(file.path(), ENTRIES[1]);
            assert_eq!(fs::read(&file).unwrap(), STORED_FILE);
        }
    }

    #[test]
    fn any_damaged_byte_is_detected() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for index in 0..STORED_FILE.len() {
            let mut bytes = STORED_FILE.to_vec();
            bytes[index] ^= 0x81;
            fs::write(&file, bytes).unwrap();
            let is_accepted = read_blocks(file.path()).is_ok_and(|(blocks, ending)| {
                ending != Ending::Damaged && blocks.iter().all(Option::is_some)
            });
            assert!(!is_accepted, "byte {index}");
        }
    }
}
