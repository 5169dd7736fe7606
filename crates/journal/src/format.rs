//! The files of the journal. This is a stored format: later releases must read it.
//!
//! A file is a line with the version, and then blocks. A block is a marker, a checksum, a header
//! and its records, with every number in little-endian order:
//!
//! | Bytes | Contents |
//! |---|---|
//! | 4 | `SSJB` |
//! | 8 | the XXH3 of the rest of the block |
//! | 8 | the number of records |
//! | 8 | when the first of them was created, in Unix milliseconds |
//! | 8 | when the last of their keys will have expired |
//! | 16 each | an [`UndoRecord`]: its fingerprint and its previous deadline |
//!
//! Versions 1 and 2 differ only in how a fingerprint is computed.
//!
//! A reader skips anything that is not a valid block, and continues at the next marker.

use safestr_core::expiry::undo_record::{JournalPartition, UndoRecord};
use safestr_core::types::Millis;
use xxhash_rust::xxh3::xxh3_64;

pub const VERSION_LINE: &[u8] = b"safestr journal 2\n";
pub const VERSION_1_LINE: &[u8] = b"safestr journal 1\n";
pub const RECORD_LEN: usize = 16;
const BLOCK_MARKER: &[u8] = b"SSJB";
const HEADER_LEN: usize = 24;
const BLOCK_OVERHEAD: usize = BLOCK_MARKER.len() + 8 + HEADER_LEN;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub time: Millis,
    pub retention_deadline: Millis,
    pub records: Vec<UndoRecord>,
}

impl Block {
    pub fn encode(&self) -> Vec<u8> {
        let header = [self.records.len() as i64, self.time, self.retention_deadline];
        let to_numbers =
            |record: &UndoRecord| [record.fingerprint as i64, record.previous_deadline];
        let records = self.records.iter().flat_map(to_numbers);
        let body: Vec<_> = header.into_iter().chain(records).map(i64::to_le_bytes).collect();
        [BLOCK_MARKER, &xxh3_64(body.as_flattened()).to_le_bytes(), body.as_flattened()].concat()
    }

    /// Parses the bytes after a marker. Returns the block and its length.
    fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        let (checksum, body) = bytes.split_first_chunk()?;
        let count = usize::try_from(u64::from_le_bytes(*body.first_chunk()?)).ok()?;
        let body = body.get(..count.checked_mul(RECORD_LEN)?.checked_add(HEADER_LEN)?)?;
        if xxh3_64(body) != u64::from_le_bytes(*checksum) {
            return None;
        }
        let numbers = body.as_chunks().0;
        let get_number = |index: usize| i64::from_le_bytes(numbers[index]);
        let parse_record = |index| UndoRecord {
            fingerprint: get_number(3 + 2 * index) as u64,
            previous_deadline: get_number(4 + 2 * index),
        };
        let records = (0..count).map(parse_record).collect();
        let block = Self { time: get_number(1), retention_deadline: get_number(2), records };
        Some((block, checksum.len() + body.len()))
    }
}

/// The valid blocks of a file. A file of another version has none.
pub fn parse_blocks(file: &[u8]) -> impl Iterator<Item = Block> {
    let body = file.strip_prefix(VERSION_LINE).or(file.strip_prefix(VERSION_1_LINE));
    let mut remaining_bytes = body.unwrap_or_default();
    std::iter::from_fn(move || {
        loop {
            remaining_bytes = &remaining_bytes
                [memchr::memmem::find(remaining_bytes, BLOCK_MARKER)? + BLOCK_MARKER.len()..];
            if let Some((block, len)) = Block::decode(remaining_bytes) {
                remaining_bytes = &remaining_bytes[len..];
                return Some(block);
            }
        }
    })
}

/// Adds those records of `file` that belong to `partition`, and leaves them unsorted.
pub fn extend_partition(partition: &mut JournalPartition, file: &[u8]) {
    let (index, count) = (partition.index, partition.count);
    let records = parse_blocks(file).flat_map(|block| block.records);
    partition.records.extend(records.filter(|record| record.get_partition_index(count) == index));
    partition.has_version_1_records |= file.starts_with(VERSION_1_LINE);
}

/// Whether `file` is valid up to a last block that was not written in full.
pub fn has_only_torn_tail(file: &[u8]) -> bool {
    let Some(mut remaining_bytes) = file.strip_prefix(VERSION_LINE) else {
        return VERSION_LINE.starts_with(file);
    };
    while let Some((_, len)) = remaining_bytes.strip_prefix(BLOCK_MARKER).and_then(Block::decode) {
        remaining_bytes = &remaining_bytes[BLOCK_MARKER.len() + len..];
    }
    let Some(count) = remaining_bytes.get(BLOCK_MARKER.len() + 8..).and_then(<[u8]>::first_chunk)
    else {
        return true;
    };
    let records_len = u64::from_le_bytes(*count).saturating_mul(RECORD_LEN as u64);
    let is_block_truncated =
        (remaining_bytes.len().saturating_sub(BLOCK_OVERHEAD) as u64) < records_len;
    is_block_truncated && parse_blocks(&[VERSION_LINE, remaining_bytes].concat()).next().is_none()
}

/// Whether a file has bytes outside its valid blocks, or is of another version.
pub fn is_damaged(file: &[u8]) -> bool {
    let get_len = |block: Block| BLOCK_OVERHEAD + block.records.len() * RECORD_LEN;
    file.len() != VERSION_LINE.len() + parse_blocks(file).map(get_len).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_version_1_opens_and_its_fingerprints_still_match() {
        let expected = Block {
            time: 1_800_000_000_000,
            retention_deadline: 1_800_003_600_000,
            records: vec![
                UndoRecord::new_version_1(
                    0,
                    b"session:1",
                    1_800_003_599_999,
                    UndoRecord::NO_TTL_SENTINEL,
                ),
                UndoRecord::new_version_1(3, b"cache:\xff", 1_800_003_600_000, 1_900_000_000_000),
                UndoRecord::new_version_1(
                    -1,
                    &[b'k'; 300],
                    1_800_003_000_000,
                    UndoRecord::CLIENT_DEADLINE_SENTINEL,
                ),
            ],
        };
        let stored_file = include_bytes!("../../../tests/stored/journal-1");
        assert_eq!(parse_blocks(stored_file).collect::<Vec<_>>(), [expected]);
    }

    #[test]
    fn a_file_of_version_2_opens_and_its_fingerprints_still_match() {
        let records = vec![
            UndoRecord::new(0, b"session:1", 1_800_003_599_999, UndoRecord::NO_TTL_SENTINEL),
            UndoRecord::new(3, b"cache:\xff", 1_800_003_600_000, 1_900_000_000_000),
        ];
        let expected =
            Block { time: 1_800_000_000_000, retention_deadline: 1_800_003_600_000, records };
        let stored_file = include_bytes!("../../../tests/stored/journal-2");
        assert_eq!(parse_blocks(stored_file).collect::<Vec<_>>(), [expected]);
    }

    #[test]
    fn damage_loses_only_the_damaged_block() {
        let create_block = |time| {
            let records = vec![UndoRecord::new(0, b"k", time, 0)];
            Block { time, retention_deadline: 9, records }
        };
        let blocks = [1, 2, 3].map(|time| create_block(time).encode());
        let file = [VERSION_LINE, &blocks.concat()].concat();
        for index in VERSION_LINE.len()..file.len() {
            let damaged_time = ((index - VERSION_LINE.len()) / blocks[0].len()) as Millis + 1;
            let mut damaged_file = file.clone();
            damaged_file[index] ^= 0x81;
            let intact_times = (1..=3).filter(|&time| time != damaged_time);
            assert!(parse_blocks(&damaged_file).eq(intact_times.map(create_block)));
            assert!(has_only_torn_tail(&file[..index]));
            assert!(damaged_time == 3 || !has_only_torn_tail(&damaged_file));
            assert!(parse_blocks(&file[..index]).eq((1..damaged_time).map(create_block)));
        }
    }
}
