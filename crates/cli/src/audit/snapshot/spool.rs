//! Stores the metadata of a snapshot's keys, because an audit makes several passes and a stream can
//! be read only once. Key names may be secrets, so the file has no name.
//!
//! The spool is a sequence of blocks. A block has a header with its database and its length, and
//! then the records of a few hundred keys.

use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use safestr_core::types::{Db, KeyType};
use safestr_rdb::Key;
use tempfile::SpooledTempFile;

/// A smaller spool stays in memory.
const MAX_MEMORY_LEN: usize = 4 << 20;
const MIN_BLOCK_LEN: usize = 16 << 10;
const HEADER_LEN: usize = 8;
/// Unlike `/tmp`, it is by convention on a disk and not in memory.
const DEFAULT_DIRECTORY: &str = "/var/tmp";

pub struct Spool {
    file: SpooledTempFile,
    directory: PathBuf,
    file_len: u64,
    /// The keys that are not in `file` yet.
    last_block: SpoolBlock,
}

#[derive(Default)]
pub struct SpoolBlock {
    db: Db,
    records: Vec<u8>,
}

impl Spool {
    pub fn new() -> Self {
        let directory = std::env::var_os("TMPDIR").filter(|directory| !directory.is_empty());
        let directory = PathBuf::from(directory.unwrap_or(DEFAULT_DIRECTORY.into()));
        let file = SpooledTempFile::new_in(MAX_MEMORY_LEN, &directory);
        Self { file, directory, file_len: 0, last_block: SpoolBlock::default() }
    }

    pub fn append_key(&mut self, key: &Key) -> Result<()> {
        if key.db != self.last_block.db || self.last_block.records.len() >= MIN_BLOCK_LEN {
            self.finish_block()?;
            self.last_block.db = key.db;
        }
        encode_key(key, &mut self.last_block.records);
        Ok(())
    }

    /// Writes the appended keys, and returns the offset at which the next block will start.
    pub fn finish_block(&mut self) -> Result<u64> {
        let SpoolBlock { db, records } = &mut self.last_block;
        if !records.is_empty() {
            let header = [db.to_le_bytes(), u32::try_from(records.len())?.to_le_bytes()];
            (self.file.seek(SeekFrom::Start(self.file_len)))
                .and_then(|_| self.file.write_all(header.as_flattened()))
                .and_then(|()| self.file.write_all(records))
                .with_context(|| {
                    let directory = self.directory.display();
                    format!("cannot write a temporary file in {directory} (TMPDIR names another)")
                })?;
            self.file_len += (HEADER_LEN + records.len()) as u64;
            records.clear();
        }
        Ok(self.file_len)
    }

    /// Reads the first block in `range` whose database passes `db_filter`, and moves the start of
    /// `range` past it.
    pub fn read_block(
        &mut self,
        range: &mut Range<u64>,
        db_filter: impl Fn(Db) -> bool,
    ) -> Result<Option<SpoolBlock>> {
        while !range.is_empty() {
            let mut header = [[0; 4]; 2];
            self.file.seek(SeekFrom::Start(range.start))?;
            self.file.read_exact(header.as_flattened_mut())?;
            let (db, len) = (Db::from_le_bytes(header[0]), u32::from_le_bytes(header[1]) as usize);
            range.start += (HEADER_LEN + len) as u64;
            if db_filter(db) {
                let mut records = vec![0; len];
                self.file.read_exact(&mut records)?;
                return Ok(Some(SpoolBlock { db, records }));
            }
        }
        Ok(None)
    }
}

impl SpoolBlock {
    pub fn iter_keys(&self) -> impl Iterator<Item = Key<'_>> {
        let mut records = &self.records[..];
        std::iter::from_fn(move || (!records.is_empty()).then(|| decode_key(&mut records, self.db)))
    }
}

/// A record has a byte of flags, the numbers that are present, and the name.
fn encode_key(key: &Key, output: &mut Vec<u8>) {
    let optional_numbers = [
        key.deadline.map(i64::cast_unsigned),
        key.idle_seconds,
        key.shareable_integer.map(u64::from),
        key.length,
    ];
    let mut flags = key.key_type as u8 | u8::from(key.has_field_ttl) << 3;
    for (index, number) in optional_numbers.iter().enumerate() {
        flags |= u8::from(number.is_some()) << (4 + index);
    }
    output.push(flags);
    optional_numbers.into_iter().flatten().for_each(|number| encode_varint(number, output));
    encode_varint(key.memory_bytes, output);
    encode_varint(key.name.len() as u64, output);
    output.extend_from_slice(key.name);
}

fn decode_key<'a>(input: &mut &'a [u8], db: Db) -> Key<'a> {
    let flags = take_bytes(input, 1)[0];
    let [deadline, idle_seconds, shareable_integer, length] =
        std::array::from_fn(|index| (flags >> (4 + index) & 1 == 1).then(|| decode_varint(input)));
    let (memory_bytes, name_len) = (decode_varint(input), decode_varint(input));
    Key {
        name: take_bytes(input, name_len as usize),
        db,
        key_type: KeyType::ALL[usize::from(flags & 7)],
        deadline: deadline.map(u64::cast_signed),
        idle_seconds,
        shareable_integer: shareable_integer.map(|integer| integer as u16),
        length,
        memory_bytes,
        has_field_ttl: flags >> 3 & 1 == 1,
    }
}

fn encode_varint(mut number: u64, output: &mut Vec<u8>) {
    while number >= 0x80 {
        output.push(number as u8 | 0x80);
        number >>= 7;
    }
    output.push(number as u8);
}

fn decode_varint(input: &mut &[u8]) -> u64 {
    let (mut number, mut shift) = (0, 0);
    loop {
        let byte = take_bytes(input, 1)[0];
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return number;
        }
        shift += 7;
    }
}

fn take_bytes<'a>(input: &mut &'a [u8], len: usize) -> &'a [u8] {
    input.split_off(..len).expect("a block has only whole records")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spool_returns_the_keys_of_the_selected_databases() {
        let name = vec![b'n'; 300];
        let create_key = |index: usize| Key {
            name: &name[..index % 301],
            db: (index / 10_000) as Db,
            key_type: KeyType::ALL[index % KeyType::ALL.len()],
            deadline: [None, Some(-1), Some(i64::MAX)][index % 3],
            idle_seconds: (index % 2 == 1).then_some(index as u64),
            shareable_integer: (index % 5 == 1).then_some(9_999),
            length: (index % 11 > 1).then_some(1 << (index % 64)),
            memory_bytes: index as u64,
            has_field_ttl: index % 13 == 1,
        };
        let mut spool = Spool::new();
        (0..30_000).for_each(|index| spool.append_key(&create_key(index)).unwrap());
        let mut range = 0..spool.finish_block().unwrap();
        assert!(spool.file.is_rolled());

        let mut expected_keys = (0..30_000).map(create_key).filter(|key| key.db != 1);
        while let Some(block) = spool.read_block(&mut range, |db| db != 1).unwrap() {
            block.iter_keys().for_each(|key| assert_eq!(Some(key), expected_keys.next()));
        }
        assert_eq!(expected_keys.next(), None);
    }
}
