//! The reader on files of real servers, which `fixtures/generate.sh` writes, and on damaged copies.
//! The tool's tests compare it with each running server.

use std::collections::BTreeMap;
use std::io::Read;

use safestr_core::types::KeyType;
use safestr_rdb::{Corruption, Error, Metadata, Reader};

const FIXTURES: [(&str, &[u8]); 7] = [
    ("Redis 2.6", include_bytes!("fixtures/redis-2.8.rdb")),
    ("Redis 4.0", include_bytes!("fixtures/redis-4.0.rdb")),
    ("Redis 6.2", include_bytes!("fixtures/redis-6.2.rdb")),
    ("Redis 7.0", include_bytes!("fixtures/redis-7.0.rdb")),
    ("Redis 8.8", include_bytes!("fixtures/redis-8.8.rdb")),
    ("Valkey 9.1", include_bytes!("fixtures/valkey-9.1.rdb")),
    ("Valkey 9.2", include_bytes!("fixtures/valkey-9.2.rdb")),
];
const CHECKSUM_LEN: usize = 8;

/// The database, type, length, deadline and `has_field_ttl` of a key.
type KeySummary = (i32, KeyType, Option<u64>, Option<i64>, bool);
type DumpContents = (Metadata, BTreeMap<String, KeySummary>);

fn read_source(source: impl Read, source_len: Option<u64>) -> Result<DumpContents, Error> {
    let (mut reader, mut keys) = (Reader::new(source, source_len)?, BTreeMap::new());
    while let Some((key, _)) = reader.read_key()? {
        let summary = (key.db, key.key_type, key.length, key.deadline, key.has_field_ttl);
        keys.insert(String::from_utf8_lossy(key.name).into(), summary);
    }
    Ok((*reader.metadata(), keys))
}

fn read_file(bytes: &[u8]) -> Result<DumpContents, Error> {
    read_source(bytes, Some(bytes.len() as u64))
}

/// Returns a file without a checksum that has these records.
fn create_file(records: &[u8]) -> Vec<u8> {
    [b"REDIS0012", records, b"\xff", &[0; CHECKSUM_LEN]].concat()
}

struct OneByteReader<'a>(&'a [u8]);

impl Read for OneByteReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(&mut buffer[..1])
    }
}

fn list_expected_keys(server: &str) -> BTreeMap<String, KeySummary> {
    use KeyType::{Hash, List, Other, Set, Stream, ZSet};
    let long_name = format!("string:{}", "ab".repeat(50));
    let has_streams = server > "Redis 5";
    let has_field_ttls = server > "Redis 8";
    let keys = [
        ("string:plain", KeyType::String, Some(5), true),
        ("string:compressed", KeyType::String, Some(100), true),
        (&long_name, KeyType::String, Some(5), true),
        ("-12345", KeyType::String, Some(6), true),
        ("string:expiring", KeyType::String, Some(1), true),
        ("string:other-db", KeyType::String, Some(5), true),
        ("list:packed", List, Some(3), true),
        ("list:long", List, Some(2), true),
        ("set:integers", Set, Some(3), true),
        ("set:packed", Set, Some(2), true),
        ("set:table", Set, Some(2), true),
        ("zset:packed", ZSet, Some(2), true),
        ("zset:skiplist", ZSet, Some(3), true),
        ("hash:packed", Hash, Some(2), true),
        ("hash:table", Hash, Some(2), true),
        ("hash:packed-ttl", Hash, Some(2), true),
        ("hash:table-ttl", Hash, Some(2), true),
        ("stream", Stream, Some(2), has_streams),
        ("stream:idempotent", Stream, Some(1), server == "Redis 8.8"),
        ("array", Other, None, server == "Redis 8.8"),
        ("vectors", Other, None, server == "Redis 8.8"),
        ("paths", Other, None, server == "Valkey 9.2"),
    ];
    let create_entry = |(name, key_type, length, _): (&str, _, _, _)| {
        let db = if name.ends_with("other-db") { 3 } else { 0 };
        let deadline = name.ends_with("expiring").then_some(4_102_444_800_000);
        (name.into(), (db, key_type, length, deadline, has_field_ttls && name.ends_with("-ttl")))
    };
    keys.into_iter().filter(|&(.., has_key)| has_key).map(create_entry).collect()
}

#[test]
fn reads_every_key_of_each_server_at_any_read_size() {
    for (server, bytes) in FIXTURES {
        for result in [read_file(bytes), read_source(OneByteReader(bytes), None)] {
            let (metadata, keys) = result.unwrap();
            assert_eq!(keys, list_expected_keys(server), "{server}");
            // RDB 6 has no aux fields, so the reader assumes the first release that wrote it.
            assert_eq!(metadata.server.to_string(), server);
            assert_eq!(metadata.creation_seconds.is_some(), server != "Redis 2.6");
            assert!(metadata.has_checksum && !metadata.has_cluster_records);
        }
    }
}

#[test]
fn reads_the_zipmap_and_the_deadline_in_seconds_of_rdb_2() {
    let file = b"REDIS0002\xfe\x01\xfd\x10\x00\x00\x00\x09\x01h\x07\x01\x01f\x01\x00v\xff\xff";
    let (metadata, keys) = read_file(file).unwrap();
    assert_eq!(keys, [("h".into(), (1, KeyType::Hash, Some(1), Some(16_000), false))].into());
    assert!(!metadata.has_checksum);
}

#[test]
fn every_truncation_is_refused_as_such() {
    for (server, bytes) in FIXTURES {
        for len in b"VALKEY".len()..bytes.len() {
            let error = read_source(&bytes[..len], None).unwrap_err();
            assert!(
                matches!(error, Error::Truncated { offset } if offset == len as u64),
                "{error}"
            );
            let message = read_file(&bytes[..len]).unwrap_err().to_string();
            assert!(message.starts_with("it is truncated"), "{server}, {len}: {message}");
        }
    }
}

#[test]
fn a_change_to_any_byte_is_refused() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (server, bytes) in FIXTURES {
        for offset in 0..bytes.len() {
            let mut damaged_bytes = bytes.to_vec();
            damaged_bytes[offset] ^= rng.u8(1..);
            assert!(read_file(&damaged_bytes).is_err(), "{server}, offset {offset}");
        }
    }
}

#[test]
fn mutations_without_a_checksum_give_one_result_for_files_and_streams() {
    const INSERTIONS: [&[u8]; 4] =
        [b"\x81\xff\xff\xff\xff\xff\xff\xff\xff", b"\x80\xff\xff\xff\xff", b"\xc3", b"\x00"];
    let mut rng = fastrand::Rng::with_seed(2);
    let mut accepted_count = 0;
    for _ in 0..10_000 {
        let (_, bytes) = rng.choice(FIXTURES).unwrap();
        let mut bytes = bytes[..bytes.len() - CHECKSUM_LEN].to_vec();
        for _ in 0..rng.usize(1..4) {
            let offset = rng.usize(9..bytes.len());
            match rng.u8(..3) {
                0 => bytes[offset] = rng.u8(..),
                1 => bytes[offset] = rng.u8(..30),
                _ => _ = bytes.splice(offset..=offset, rng.choice(INSERTIONS).unwrap().to_vec()),
            }
        }
        bytes.extend([0; CHECKSUM_LEN]);
        let [from_file, from_stream] = [read_file(&bytes), read_source(&bytes[..], None)]
            .map(|result| result.ok().map(|(_, keys)| keys));
        assert_eq!(from_file, from_stream);
        accepted_count += usize::from(from_file.is_some());
    }
    assert!((500..9_500).contains(&accepted_count), "{accepted_count}");
}

#[test]
fn oversized_length_is_refused_before_its_data_is_read() {
    for (records, expected_length) in [
        (&b"\x00\x01k\x81\x10\0\0\0\0\0\0\0"[..], 1 << 60),
        (b"\x02\x01k\x81\xff\xff\xff\xff\xff\xff\xff\xff", u64::MAX),
        (b"\x00\x80\x7f\xff\xff\xff", i32::MAX as u64),
        // Two compressed bytes cannot yield this many.
        (b"\x00\xc3\x02\x80\x10\0\0\0", 1 << 28),
    ] {
        let unbounded_source = b"REDIS0012".chain(records).chain(std::io::repeat(0));
        let error = read_source(unbounded_source, None).unwrap_err();
        let Error::Corrupt { cause: Corruption::LengthExceedsLimit { length, .. }, .. } = error
        else {
            panic!("{error}")
        };
        assert_eq!(length, expected_length);
    }
    let error = read_file(&create_file(b"\x00\x01k\x80\x10\0\0\0")).unwrap_err();
    assert!(matches!(error, Error::LengthExceedsFile { length: 0x1000_0000, offset: 17 }));
}

#[test]
fn each_refusal_names_its_cause() {
    let (_, valid_bytes) = FIXTURES[2];
    let mut wrong_checksum = valid_bytes.to_vec();
    *wrong_checksum.last_mut().unwrap() ^= 1;
    for (bytes, cause) in [
        (vec![], "it is empty"),
        (b"session:* repair ttl 1h".into(), "not an RDB file"),
        (b"*2\r\n$6\r\nSELECT\r\n".into(), "append-only file"),
        (create_file(b"\xfa\x08aof-base\xc0\x01"), "append-only file"),
        (b"VCS\x01".into(), "whole-file compression"),
        (b"REDIS0099".into(), "version 99 is too new"),
        (b"VALKEY082".into(), "version 82 is too new"),
        (create_file(b"\x63"), "unknown type 99 at offset 9"),
        // Each family has its own meaning for this code, and Redis's is from a release candidate.
        (create_file(b"\x16\x01k\x00"), "unknown type 22"),
        (create_file(b"\x07\x01k\x01\x09"), "invalid tag in a module's data"),
        (create_file(b"\x10\x01k\x03abc"), "invalid header of a packed collection"),
        (create_file(b"\x00\xc3\x02\x09\x20\x05\x00"), "invalid LZF data"),
        (create_file(b"\xfe\x80\xff\xff\xff\xff"), "invalid database index"),
        (create_file(b"\xfa\x05ctime\x03now"), "invalid creation time"),
        (wrong_checksum, "its checksum is"),
        ([valid_bytes, valid_bytes].concat(), "bytes after the end"),
    ] {
        let message = read_file(&bytes).unwrap_err().to_string();
        assert!(message.contains(cause), "{message} lacks {cause}");
    }
}

#[test]
fn records_between_keys_are_skipped() {
    let key = b"\x00\x01k\x01v";
    let key_metadata = b"\xf3\x01abcd\x02\x07\x05\x01x\x00";
    let file = create_file(&[&b"\xf9\x05"[..], key_metadata, key].concat());
    assert_eq!(read_file(&file).unwrap().1.len(), 1);

    let slot_import = b"\xf3\x03job\x02\x00\x05\x09\x09";
    let file = [&b"VALKEY080"[..], slot_import, key, b"\xff", &[0; CHECKSUM_LEN]].concat();
    let (metadata, keys) = read_file(&file).unwrap();
    assert!(metadata.has_cluster_records && keys.len() == 1);
}
