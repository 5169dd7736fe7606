//! The records of a file: its header, the opcodes between keys, and its end.

use std::io::Read;

use safestr_core::types::{Db, KeyType, Millis};

use crate::error::{Error, Result};
use crate::input::Input;
use crate::memory::MemoryModel;
use crate::module::read_module_data;
use crate::server::{Family, ServerVersion};
use crate::value::{self, Encoding};

/// Redis 8.12 and Valkey 9.2. A release adds types and never changes the existing ones.
const MAX_REDIS_RDB_VERSION: u32 = 17;
const MAX_VALKEY_RDB_VERSION: u32 = 81;
const FIRST_VERSION_WITH_CHECKSUM: u32 = 5;
/// The server's default `proto-max-bulk-len`.
const MAX_NAME_LEN: u64 = 512 << 20;
/// The aux fields that the reader interprets have shorter names and values.
const MAX_AUX_LEN: usize = 32;
/// The end of the year 9999.
const MAX_CREATION_SECONDS: i64 = 253_402_300_799;
/// `redis-cli --rdb -` leaves the replication stream's end mark, in hex digits, after the RDB.
const END_MARK_LEN: usize = 40;
/// A command, a timestamp annotation, and a line of a manifest.
const AOF_PREFIXES: [&[u8]; 3] = [b"*", b"#TS:", b"file "];

mod opcode {
    pub const REDIS_NO_EVICT: u8 = 241;
    pub const REDIS_KEY_METADATA: u8 = 243;
    pub const VALKEY_SLOT_IMPORT: u8 = 243;
    pub const SLOT_INFO: u8 = 244;
    pub const FUNCTION: u8 = 245;
    pub const MODULE_AUX: u8 = 247;
    pub const IDLE_TIME: u8 = 248;
    pub const FREQUENCY: u8 = 249;
    pub const AUX: u8 = 250;
    pub const RESIZE_DB: u8 = 251;
    pub const DEADLINE_MS: u8 = 252;
    pub const DEADLINE_SECONDS: u8 = 253;
    pub const SELECT_DB: u8 = 254;
    pub const END: u8 = 255;
}

pub struct Reader<R> {
    input: Input<R>,
    /// The family of the signature, which defines the type codes. Valkey 8 writes Redis's.
    format: Family,
    rdb_version: u32,
    metadata: Metadata,
    db: Db,
    name: Vec<u8>,
    is_finished: bool,
}

/// The properties of the file, from the records read so far.
#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub server: ServerVersion,
    /// The Unix time of the snapshot, rounded down. Redis 3.0 and earlier do not record it.
    pub creation_seconds: Option<i64>,
    /// The server's `used_memory`.
    pub used_memory: Option<u64>,
    /// If false, the file may still be a cluster node's: see [`ServerVersion::records_slots`].
    pub has_cluster_records: bool,
    pub has_checksum: bool,
    /// The server had replicated some data. A file does not show whether as primary or as replica.
    pub may_be_replica: bool,
    pub has_module_values: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key<'a> {
    pub name: &'a [u8],
    pub db: Db,
    pub key_type: KeyType,
    /// The Unix time at which the key expires.
    pub deadline: Option<Millis>,
    /// The server records it only under an LRU `maxmemory-policy`.
    pub idle_seconds: Option<u64>,
    /// The value, if the server may keep one object, with one idle time, for all keys that have it.
    pub shareable_integer: Option<u16>,
    /// A string's byte count or a collection's element count.
    pub length: Option<u64>,
    /// An estimate of `MEMORY USAGE` outside cluster mode, always including the name.
    pub memory_bytes: u64,
    pub has_field_ttl: bool,
}

impl<R: Read> Reader<R> {
    /// Reads the signature. With `source_len`, a length that exceeds the file is refused at once.
    pub fn new(source: R, source_len: Option<u64>) -> Result<Self> {
        let mut input = Input::new(source, source_len);
        let (format, rdb_version) = read_signature(&mut input)?;
        let metadata = Metadata {
            server: ServerVersion::from_rdb_version(format, rdb_version),
            creation_seconds: None,
            used_memory: None,
            has_cluster_records: false,
            has_checksum: false,
            may_be_replica: false,
            has_module_values: false,
        };
        let name = Vec::new();
        Ok(Self { input, format, rdb_version, metadata, db: 0, name, is_finished: false })
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Returns the next key, and the metadata that precedes it. Returns `None` after it has verified
    /// the checksum and the end of the input.
    pub fn read_key(&mut self) -> Result<Option<(Key<'_>, &Metadata)>> {
        let (mut deadline, mut idle_seconds) = (None, None);
        while !self.is_finished {
            let input = &mut self.input;
            match input.read_byte()? {
                opcode::DEADLINE_MS => deadline = Some(input.read_timestamp()?),
                opcode::DEADLINE_SECONDS => {
                    deadline = Some(i64::from(i32::from_le_bytes(input.read_array()?)) * 1000);
                }
                opcode::IDLE_TIME => idle_seconds = Some(input.read_length()?),
                code => match Encoding::from_code(code, self.format) {
                    Some(encoding) => {
                        return self.read_entry(encoding, deadline, idle_seconds).map(Some);
                    }
                    None => self.read_record(code)?,
                },
            }
        }
        Ok(None)
    }

    fn read_entry(
        &mut self,
        encoding: Encoding,
        deadline: Option<Millis>,
        idle_seconds: Option<u64>,
    ) -> Result<(Key<'_>, &Metadata)> {
        self.input.read_string(&mut self.name, MAX_NAME_LEN)?;
        let model = MemoryModel::new(self.metadata.server);
        let value = value::read_value(&mut self.input, encoding, model)?;
        self.metadata.has_module_values |= matches!(encoding, Encoding::Module);
        let key = Key {
            name: &self.name,
            db: self.db,
            key_type: value.key_type,
            deadline,
            idle_seconds,
            shareable_integer: model.find_shareable_integer(value.storage),
            length: value.length,
            memory_bytes: model.get_key_bytes(self.name.len() as u64, deadline, value.storage),
            has_field_ttl: value.has_field_ttl,
        };
        Ok((key, &self.metadata))
    }

    /// Reads a record that adds nothing to the next key.
    fn read_record(&mut self, code: u8) -> Result<()> {
        let input = &mut self.input;
        match (code, self.format) {
            (opcode::FREQUENCY, _) => input.skip_bytes(1)?,
            (opcode::SELECT_DB, _) => {
                let db = input.read_number()?.try_into();
                self.db = db.map_err(|_| input.create_error("database index"))?;
            }
            (opcode::RESIZE_DB, _) => input.skip_numbers(2)?,
            (opcode::AUX, _) => self.read_aux_field()?,
            (opcode::MODULE_AUX, _) => {
                input.skip_numbers(1)?;
                read_module_data(input)?;
            }
            (opcode::FUNCTION, _) => _ = input.skip_string()?,
            (opcode::SLOT_INFO, _) => {
                input.skip_numbers(3)?;
                self.metadata.has_cluster_records = true;
            }
            (opcode::VALKEY_SLOT_IMPORT, Family::Valkey) => {
                input.skip_string()?;
                (0..input.read_count()?).try_for_each(|_| input.skip_numbers(2))?;
                self.metadata.has_cluster_records = true;
            }
            (opcode::REDIS_KEY_METADATA, Family::Redis) => {
                for _ in 0..input.read_count()? {
                    let _class_id: [u8; 4] = input.read_array()?;
                    read_module_data(input)?;
                }
            }
            (opcode::REDIS_NO_EVICT, Family::Redis) => {}
            (opcode::END, _) => self.read_end()?,
            _ => return Err(Error::UnknownType { code, offset: input.get_offset() - 1 }),
        }
        Ok(())
    }

    fn read_aux_field(&mut self) -> Result<()> {
        let (name, value) = (self.read_aux_text()?, self.read_aux_text()?);
        let metadata = &mut self.metadata;
        let parse_server =
            |family| ServerVersion::parse_release(family, &value).unwrap_or(metadata.server);
        match &*name {
            "redis-ver" => metadata.server = parse_server(Family::Redis),
            "valkey-ver" => metadata.server = parse_server(Family::Valkey),
            "used-mem" => metadata.used_memory = value.parse().ok(),
            "repl-offset" => metadata.may_be_replica = value != "0",
            "ctime" => {
                let is_valid = |seconds: &i64| (0..=MAX_CREATION_SECONDS).contains(seconds);
                let seconds = value.parse().ok().filter(is_valid);
                metadata.creation_seconds =
                    Some(seconds.ok_or_else(|| self.input.create_error("creation time"))?);
            }
            "aof-preamble" | "aof-base" if value != "0" => return Err(Error::AppendOnlyFile),
            "slot-info" | "cluster-asm-task" => metadata.has_cluster_records = true,
            _ => {}
        }
        Ok(())
    }

    fn read_aux_text(&mut self) -> Result<String> {
        let (len, prefix) = self.input.read_string_prefix::<MAX_AUX_LEN>()?;
        Ok(String::from_utf8_lossy(&prefix[..len.min(MAX_AUX_LEN as u64) as usize]).into())
    }

    fn read_end(&mut self) -> Result<()> {
        if self.rdb_version >= FIRST_VERSION_WITH_CHECKSUM {
            let computed_checksum = self.input.compute_checksum();
            let stored_checksum = u64::from_le_bytes(self.input.read_array()?);
            // Under `rdbchecksum no`, the server writes 0.
            self.metadata.has_checksum = stored_checksum != 0;
            if self.metadata.has_checksum && stored_checksum != computed_checksum {
                return Err(Error::ChecksumMismatch { stored_checksum, computed_checksum });
            }
        }
        let offset = self.input.get_offset();
        let remaining_bytes = self.input.peek_bytes(END_MARK_LEN + 1)?;
        let is_end_mark = remaining_bytes.len() == END_MARK_LEN
            && remaining_bytes.iter().all(u8::is_ascii_hexdigit);
        if !remaining_bytes.is_empty() && !is_end_mark {
            return Err(Error::TrailingBytes { offset });
        }
        self.is_finished = true;
        Ok(())
    }
}

/// Reads a family and an RDB version, as in `REDIS0011` or `VALKEY080`.
fn read_signature(input: &mut Input<impl Read>) -> Result<(Family, u32)> {
    let (family, prefix, max_version) = match input.peek_bytes(6)? {
        [] => return Err(Error::Empty),
        b"REDIS0" => (Family::Redis, "REDIS", MAX_REDIS_RDB_VERSION),
        b"VALKEY" => (Family::Valkey, "VALKEY", MAX_VALKEY_RDB_VERSION),
        start if start.starts_with(b"VCS") => return Err(Error::WholeFileCompression),
        start if AOF_PREFIXES.iter().any(|prefix| start.starts_with(prefix)) => {
            return Err(Error::AppendOnlyFile);
        }
        _ => return Err(Error::NotRdb),
    };
    let signature: [u8; 9] = input.read_array()?;
    match String::from_utf8_lossy(&signature[prefix.len()..]).parse() {
        Ok(0) | Err(_) => Err(input.create_error("RDB version")),
        Ok(version) if version <= max_version => Ok((family, version)),
        Ok(version) => Err(Error::UnsupportedVersion { version, max_version }),
    }
}
