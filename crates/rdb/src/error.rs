//! The reasons to refuse a file. No message quotes its contents, which may be secret.

use std::io;

pub type Result<T> = std::result::Result<T, Error>;

/// An offset counts the bytes of the RDB, after any decompression.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it is not an RDB file: it starts with neither REDIS nor VALKEY")]
    NotRdb,
    #[error("it is an append-only file (AOF) or a part of one")]
    AppendOnlyFile,
    #[error("it has Valkey's whole-file compression: save it with rdbcompression yes")]
    WholeFileCompression,
    #[error("its RDB version {version} is too new: the latest supported is {max_version}")]
    UnsupportedVersion { version: u32, max_version: u32 },
    #[error("it has the unknown type {code} at offset {offset}: it is corrupt, or too new")]
    UnknownType { code: u8, offset: u64 },
    #[error("it is truncated: it ends at offset {offset}, before the end of the RDB data")]
    Truncated { offset: u64 },
    #[error("it is truncated or corrupt: the length {length} at offset {offset} exceeds the file")]
    LengthExceedsFile { length: u64, offset: u64 },
    #[error("it is corrupt: {cause} at offset {offset}")]
    Corrupt { cause: Corruption, offset: u64 },
    #[error(
        "it is corrupt: its checksum is {stored_checksum:016x}, but its data gives {computed_checksum:016x}"
    )]
    ChecksumMismatch { stored_checksum: u64, computed_checksum: u64 },
    #[error("it has bytes after the end of its RDB data, from offset {offset}")]
    TrailingBytes { offset: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Corruption {
    #[error("the length {length} exceeds the limit of {max_length}")]
    LengthExceedsLimit { length: u64, max_length: u64 },
    #[error("invalid {0}")]
    Invalid(&'static str),
}
