//! Skips a value, and derives its length and memory from the lengths of its parts.

use std::io::Read;

use safestr_core::types::KeyType;

use crate::error::Result;
use crate::input::Input;
use crate::memory::{MemoryModel, Storage};
use crate::server::Family;
use crate::{array, listpack, module, stream};

const MAX_PACKED_HEADER_LEN: usize = 10;
/// It holds a field and its value under a `hash-max-listpack-value` of up to 1,000. The default is 64.
const FIRST_FIELD_PREFIX_LEN: usize = 2 << 10;

/// How a value is serialized, which also gives its encoding in the server's memory.
#[derive(Clone, Copy)]
pub enum Encoding {
    String,
    /// One string that holds all elements.
    Packed(KeyType, Packing),
    /// Redis's listpack of fields, values and deadlines.
    ListpackHashWithTtls,
    LinkedList,
    Quicklist(Packing),
    Set,
    SortedSet(ScoreFormat),
    Hash(FieldTtlFormat),
    /// The revision of the format, from 1.
    Stream(u8),
    Array,
    PathHash,
    Module,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    Zipmap,
    Ziplist,
    Listpack,
    Intset,
}

#[derive(Clone, Copy)]
pub enum ScoreFormat {
    Text,
    Binary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldTtlFormat {
    None,
    /// The earliest deadline comes first. Before each field is its offset from that, or 0.
    Redis,
    /// After each value is its deadline, or -1.
    Valkey,
}

pub struct Value {
    pub key_type: KeyType,
    pub length: Option<u64>,
    pub storage: Storage,
    pub has_field_ttl: bool,
}

impl Encoding {
    pub fn from_code(code: u8, format: Family) -> Option<Self> {
        Some(match (code, format) {
            (0, _) => Self::String,
            (1, _) => Self::LinkedList,
            (2, _) => Self::Set,
            (3, _) => Self::SortedSet(ScoreFormat::Text),
            (4, _) => Self::Hash(FieldTtlFormat::None),
            (5, _) => Self::SortedSet(ScoreFormat::Binary),
            (7, _) => Self::Module,
            (9, _) => Self::Packed(KeyType::Hash, Packing::Zipmap),
            (10, _) => Self::Packed(KeyType::List, Packing::Ziplist),
            (11, _) => Self::Packed(KeyType::Set, Packing::Intset),
            (12, _) => Self::Packed(KeyType::ZSet, Packing::Ziplist),
            (13, _) => Self::Packed(KeyType::Hash, Packing::Ziplist),
            (14, _) => Self::Quicklist(Packing::Ziplist),
            (15, _) => Self::Stream(1),
            (16, _) => Self::Packed(KeyType::Hash, Packing::Listpack),
            (17, _) => Self::Packed(KeyType::ZSet, Packing::Listpack),
            (18, _) => Self::Quicklist(Packing::Listpack),
            (19, _) => Self::Stream(2),
            (20, _) => Self::Packed(KeyType::Set, Packing::Listpack),
            (21, _) => Self::Stream(3),
            (22, Family::Valkey) => Self::Hash(FieldTtlFormat::Valkey),
            (23, Family::Valkey) => Self::PathHash,
            (24, Family::Redis) => Self::Hash(FieldTtlFormat::Redis),
            (25, Family::Redis) => Self::ListpackHashWithTtls,
            (26, Family::Redis) => Self::Stream(4),
            (27, Family::Redis) => Self::Stream(5),
            (28, Family::Redis) => Self::Array,
            _ => return None,
        })
    }
}

impl Value {
    fn new(key_type: KeyType, length: Option<u64>, memory_bytes: u64) -> Self {
        Self { key_type, length, storage: Storage::Separate(memory_bytes), has_field_ttl: false }
    }
}

pub fn read_value(
    input: &mut Input<impl Read>,
    encoding: Encoding,
    model: MemoryModel,
) -> Result<Value> {
    Ok(match encoding {
        Encoding::String => {
            let (len, integer) = input.skip_string_or_read_integer()?;
            let storage = integer.map_or(Storage::String(len), Storage::Integer);
            Value { key_type: KeyType::String, length: Some(len), storage, has_field_ttl: false }
        }
        Encoding::Packed(key_type, packing) => {
            let (len, entry_count) = read_packed_value(input, packing)?;
            let has_pairs =
                matches!(key_type, KeyType::Hash | KeyType::ZSet) && packing != Packing::Zipmap;
            let length = entry_count.map(|count| if has_pairs { count / 2 } else { count });
            Value::new(key_type, length, model.get_packed_bytes(len))
        }
        Encoding::ListpackHashWithTtls => {
            let min_deadline = input.read_timestamp()?;
            let (len, prefix) = input.read_string_prefix::<FIRST_FIELD_PREFIX_LEN>()?;
            let entry_count = parse_entry_count(input, Packing::Listpack, len, &prefix)?;
            // The hash keeps this encoding, and may keep `min_deadline`, after its last field TTL is
            // removed. Fields with a TTL come first, each as its name, its value and its deadline.
            let has_field_ttl = listpack::find_entry_encoding(&prefix, 2)
                .map_or(min_deadline != 0, |encoding| encoding != listpack::ZERO_ENTRY);
            let (length, bytes) = (entry_count.map(|count| count / 3), model.get_packed_bytes(len));
            let bytes = bytes + MemoryModel::LISTPACK_TTL_HEADER_BYTES;
            Value { has_field_ttl, ..Value::new(KeyType::Hash, length, bytes) }
        }
        Encoding::LinkedList => {
            let (length, bytes) = sum_elements(input, |input| {
                Ok(model.get_linked_list_element_bytes(input.skip_string()?))
            })?;
            Value::new(KeyType::List, Some(length), bytes)
        }
        Encoding::Quicklist(packing) => read_quicklist(input, packing, model)?,
        Encoding::Set => {
            let (length, bytes) =
                sum_elements(input, |input| Ok(model.get_member_bytes(input.skip_string()?)))?;
            Value::new(KeyType::Set, Some(length), bytes + model.get_table_bytes(length))
        }
        Encoding::SortedSet(score_format) => {
            let (length, bytes) = sum_elements(input, |input| {
                let member_len = input.skip_string()?;
                skip_score(input, score_format)?;
                Ok(model.get_scored_member_bytes(member_len))
            })?;
            let bytes = bytes + model.get_table_bytes(length) + model.get_sorted_index_bytes();
            Value::new(KeyType::ZSet, Some(length), bytes)
        }
        Encoding::Hash(ttl_format) => {
            let (length, bytes, has_field_ttl) = read_hash(input, ttl_format, model)?;
            Value { has_field_ttl, ..Value::new(KeyType::Hash, Some(length), bytes) }
        }
        Encoding::Stream(revision) => {
            let (length, bytes) = stream::read_stream(input, revision, model)?;
            Value::new(KeyType::Stream, Some(length), bytes)
        }
        Encoding::Array => Value::new(KeyType::Other, None, array::read_array(input)?),
        Encoding::PathHash => {
            let (_, bytes) = sum_elements(input, |input| {
                let path_len = input.skip_string()?;
                let (_, hash_bytes, _) = read_hash(input, FieldTtlFormat::None, model)?;
                Ok(model.get_path_bytes(path_len) + hash_bytes)
            })?;
            Value::new(KeyType::Other, None, bytes)
        }
        Encoding::Module => Value::new(KeyType::Other, None, module::read_module_value(input)?),
    })
}

/// Reads a count and that many elements. Returns the count and the sum of `read_element`.
fn sum_elements<R: Read>(
    input: &mut Input<R>,
    mut read_element: impl FnMut(&mut Input<R>) -> Result<u64>,
) -> Result<(u64, u64)> {
    let count = input.read_count()?;
    Ok((count, (0..count).map(|_| read_element(input)).sum::<Result<_>>()?))
}

/// Returns the byte count, and the entry count unless it exceeds the range of the header's field.
fn read_packed_value(input: &mut Input<impl Read>, packing: Packing) -> Result<(u64, Option<u64>)> {
    let (len, header) = input.read_string_prefix::<MAX_PACKED_HEADER_LEN>()?;
    Ok((len, parse_entry_count(input, packing, len, &header)?))
}

/// `header` is the start of a packed collection of `len` bytes, which `input` has just passed.
fn parse_entry_count(
    input: &Input<impl Read>,
    packing: Packing,
    len: u64,
    header: &[u8],
) -> Result<Option<u64>> {
    let get_u16 = |offset: usize| u64::from(header[offset]) | u64::from(header[offset + 1]) << 8;
    let get_u32 = |offset: usize| get_u16(offset) | get_u16(offset + 2) << 16;
    let (declared_len, entry_count, max_entry_count) = match packing {
        Packing::Zipmap => (len, header[0].into(), 253),
        Packing::Ziplist => (get_u32(0), get_u16(8), 0xfffe),
        Packing::Listpack => (get_u32(0), get_u16(4), 0xfffe),
        Packing::Intset => ((get_u32(0) * get_u32(4)).saturating_add(8), get_u32(4), u64::MAX),
    };
    if declared_len != len {
        return Err(input.create_error("header of a packed collection"));
    }
    Ok((entry_count <= max_entry_count).then_some(entry_count))
}

fn read_quicklist(
    input: &mut Input<impl Read>,
    packing: Packing,
    model: MemoryModel,
) -> Result<Value> {
    const PLAIN_NODE: u64 = 1;
    const PACKED_NODE: u64 = 2;
    let mut length = Some(0);
    let (node_count, bytes) = sum_elements(input, |input| {
        let container =
            if packing == Packing::Listpack { input.read_number()? } else { PACKED_NODE };
        let (len, entry_count) = match container {
            PLAIN_NODE => (input.skip_string()?, Some(1)),
            PACKED_NODE => read_packed_value(input, packing)?,
            _ => return Err(input.create_error("list node type")),
        };
        length = length.zip(entry_count).map(|(length, entry_count)| length + entry_count);
        Ok(model.get_packed_bytes(len))
    })?;
    Ok(Value::new(KeyType::List, length, bytes + model.get_quicklist_overhead(node_count)))
}

/// Returns the field count, the memory, and whether a field has a TTL.
fn read_hash(
    input: &mut Input<impl Read>,
    ttl_format: FieldTtlFormat,
    model: MemoryModel,
) -> Result<(u64, u64, bool)> {
    if ttl_format == FieldTtlFormat::Redis {
        input.read_timestamp()?;
    }
    let (mut ttl_count, mut total_len, mut max_len) = (0, 0, 0);
    let (length, bytes) = sum_elements(input, |input| {
        let mut has_ttl = ttl_format == FieldTtlFormat::Redis && input.read_number()? != 0;
        let (field_len, value_len) = (input.skip_string()?, input.skip_string()?);
        has_ttl |= ttl_format == FieldTtlFormat::Valkey && input.read_timestamp()? != -1;
        ttl_count += u64::from(has_ttl);
        total_len += field_len + value_len;
        max_len = max_len.max(field_len).max(value_len);
        Ok(model.get_field_bytes(field_len, value_len, has_ttl))
    })?;
    let bytes = if model.may_pack_hash(length, max_len) {
        // A listpack's header, the lengths around each field and value, and the deadlines.
        model.get_packed_bytes(7 + total_len + 4 * length + 10 * ttl_count)
    } else {
        bytes + model.get_table_bytes(length)
    };
    Ok((length, bytes, ttl_count > 0))
}

fn skip_score(input: &mut Input<impl Read>, score_format: ScoreFormat) -> Result<()> {
    let len = match score_format {
        ScoreFormat::Binary => 8,
        ScoreFormat::Text => match input.read_byte()? {
            // NaN and the two infinities.
            253.. => 0,
            len => len,
        },
    };
    input.skip_bytes(len.into())
}
