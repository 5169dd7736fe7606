//! Estimates what `MEMORY USAGE` reports on the server that wrote the file, for a 64-bit build with
//! jemalloc. The numbers are the sizes of that server's structures, as far as it counts them.

use safestr_core::types::Millis;

use crate::server::{Family, ServerVersion};

const OBJECT_BYTES: u64 = 16;
const DICT_ENTRY_BYTES: u64 = 24;
const POINTER_BYTES: u64 = 8;
/// A longer string is not in the allocation of its object, except on Valkey 9.1.
const MAX_EMBEDDED_STRING_LEN: u64 = 44;
/// Integers from 0 up to this can be shared objects.
const SHARED_INTEGER_COUNT: u16 = 10_000;

/// Where a value is, relative to the key's object.
#[derive(Clone, Copy)]
pub enum Storage {
    /// In the object's pointer.
    Integer(i64),
    /// A string of this length, which is embedded in the object if it is short.
    String(u64),
    /// In other allocations, of this total size.
    Separate(u64),
}

#[derive(Clone, Copy)]
pub struct MemoryModel {
    server: ServerVersion,
}

pub struct StreamLayout {
    pub stream_bytes: u64,
    /// `XADD` allocates the last listpack at its full size.
    pub last_listpack_capacity: u64,
    pub group_bytes: u64,
    pub consumer_bytes: u64,
    pub pending_entry_bytes: u64,
    /// A radix tree's header, each of its nodes, and each of its ids.
    pub tree_bytes: u64,
    pub tree_node_bytes: u64,
    pub tree_id_bytes: u64,
}

/// Returns jemalloc's size class for `len` bytes.
///
/// The server's own build has classes of 24, 40 and 56 bytes, and a distribution's jemalloc rounds
/// those up by 8. A file does not show which one wrote it, so this returns their mean.
pub fn get_allocation_bytes(len: u64) -> u64 {
    match len {
        ..=16 => len.next_multiple_of(8),
        17..=64 => (len.next_multiple_of(8) + len.next_multiple_of(16)) / 2,
        // Above that, there are four classes for each power of two.
        _ => len.next_multiple_of(1 << ((len - 1).ilog2() - 2)),
    }
}

/// Returns the length of the server's string type for `len` bytes, with its header and terminator.
fn get_sds_len(len: u64) -> u64 {
    len + match len {
        1..32 => 2,
        0 | 32..256 => 4,
        256..65_536 => 6,
        _ => 10,
    }
}

fn get_sds_bytes(len: u64) -> u64 {
    get_allocation_bytes(get_sds_len(len))
}

impl MemoryModel {
    pub const LISTPACK_TTL_HEADER_BYTES: u64 = 28;

    pub fn new(server: ServerVersion) -> Self {
        Self { server }
    }

    /// Whether the name and the deadline are in the object, which therefore cannot be shared.
    fn embeds_name(self) -> bool {
        self.server.is_redis_since(8, 2) || self.server.is_valkey_since(8, 1)
    }

    /// Whether collections use tables of 64-byte buckets, which have no entry objects.
    fn has_bucket_tables(self) -> bool {
        self.server.is_valkey_since(8, 1)
    }

    /// Whether the server reports the allocation of a packed collection, rather than its length.
    fn rounds_packed_len(self) -> bool {
        self.server.release >= (7, 0) && !self.server.is_redis_since(8, 4)
    }

    pub fn find_shareable_integer(self, storage: Storage) -> Option<u16> {
        let Storage::Integer(integer) = storage else { return None };
        let integer = u16::try_from(integer).ok()?;
        (integer < SHARED_INTEGER_COUNT && !self.embeds_name()).then_some(integer)
    }

    /// Returns the memory of a whole key.
    pub fn get_key_bytes(self, name_len: u64, deadline: Option<Millis>, storage: Storage) -> u64 {
        if self.embeds_name() {
            return self.get_keyed_object_bytes(name_len, deadline.is_some(), storage);
        }
        let entry_bytes = if self.server.is_valkey_since(8, 0) {
            // The entry has two pointers, and the name with the header that it had as an argument.
            get_allocation_bytes(2 * POINTER_BYTES + 1 + get_sds_len(name_len).max(name_len + 4))
        } else {
            DICT_ENTRY_BYTES + get_sds_bytes(name_len)
        };
        let object_bytes = match storage {
            Storage::Integer(_) => OBJECT_BYTES,
            Storage::String(len @ ..=MAX_EMBEDDED_STRING_LEN) if self.server.release < (7, 0) => {
                OBJECT_BYTES + len + 2
            }
            Storage::String(len @ ..=MAX_EMBEDDED_STRING_LEN) => {
                get_allocation_bytes(OBJECT_BYTES + len + 4)
            }
            Storage::String(len) => OBJECT_BYTES + get_sds_bytes(len),
            Storage::Separate(bytes) => OBJECT_BYTES + bytes,
        };
        entry_bytes + object_bytes
    }

    fn get_keyed_object_bytes(self, name_len: u64, has_deadline: bool, storage: Storage) -> u64 {
        let server = self.server;
        let deadline_len = if has_deadline { 8 } else { 0 };
        let object_len = OBJECT_BYTES + deadline_len + 1 + get_sds_len(name_len);
        let value_bytes = match storage {
            Storage::Integer(_) => 0,
            Storage::Separate(bytes) => bytes,
            Storage::String(len) => {
                let mut embedded_len = object_len + len + 4;
                // The server decides by this estimate, which is low for a long name.
                let estimated_len = OBJECT_BYTES + name_len + 3 + len + 4;
                let is_embedded = if server.is_valkey_since(9, 1) {
                    // The string replaces the object's pointer.
                    embedded_len = object_len.max(embedded_len - POINTER_BYTES);
                    embedded_len <= 128
                } else if server.is_valkey_since(9, 0) {
                    embedded_len <= 64
                } else if server.is_redis_since(8, 6) {
                    estimated_len <= 64
                } else {
                    estimated_len + deadline_len <= 64
                };
                if is_embedded {
                    return get_allocation_bytes(embedded_len);
                }
                get_sds_bytes(len)
            }
        };
        if (server.family, server.release) == (Family::Valkey, (8, 1)) && server.patch < 4 {
            // This server counts only the object's header, and a live audit adds the name.
            return OBJECT_BYTES + get_allocation_bytes(name_len + 2) + value_bytes;
        }
        get_allocation_bytes(object_len) + value_bytes
    }

    /// For a listpack, ziplist or intset of `len` bytes.
    pub fn get_packed_bytes(self, len: u64) -> u64 {
        if self.rounds_packed_len() { get_allocation_bytes(len) } else { len }
    }

    /// For a list, besides the packed contents of its nodes.
    pub fn get_quicklist_overhead(self, node_count: u64) -> u64 {
        match self.server.release {
            // A short list is a bare listpack, which the file presents as one node.
            (7, 2..) | (8.., _) if node_count == 1 => 0,
            (7.., _) => 40 + 40 * node_count,
            _ => 40 + 32 * node_count,
        }
    }

    /// For the lists of Redis 3.0 and earlier, with a node and an object for each element.
    pub fn get_linked_list_element_bytes(self, len: u64) -> u64 {
        3 * POINTER_BYTES + OBJECT_BYTES + get_sds_bytes(len)
    }

    /// For the hash table of a set, sorted set or hash, without its entries.
    pub fn get_table_bytes(self, element_count: u64) -> u64 {
        if self.has_bucket_tables() {
            // A bucket holds 7 elements. From half full to full, up to 40% need another bucket.
            let bucket_count = element_count.div_ceil(7).next_power_of_two();
            let overflow_count = (2 * element_count).saturating_sub(7 * bucket_count) / 20;
            return 80 + 64 * (bucket_count + overflow_count);
        }
        let header_bytes = if self.server.release < (7, 0) { 96 } else { 56 };
        let bucket_count = element_count.next_power_of_two().max(4);
        // A table that has doubled keeps its old buckets until enough commands have moved them, which
        // the file does not show. Soon after that point, half of the old buckets are counted.
        let is_recently_doubled = 4 * element_count < 3 * bucket_count;
        let old_bucket_count = if is_recently_doubled { bucket_count / 4 } else { 0 };
        header_bytes + POINTER_BYTES * (bucket_count + old_bucket_count)
    }

    /// For the table entry of a set member or a hash field.
    fn get_entry_bytes(self) -> u64 {
        match self.server {
            _ if self.has_bucket_tables() => 0,
            server if server.is_redis_since(8, 2) && !server.is_redis_since(8, 4) => 16,
            _ => DICT_ENTRY_BYTES,
        }
    }

    /// For a member of a set.
    pub fn get_member_bytes(self, len: u64) -> u64 {
        // Valkey 8.0 has no entry for the last member in a bucket, and 16 bytes for the others.
        let has_short_entries = self.server.is_valkey_since(8, 0) && !self.has_bucket_tables();
        get_sds_bytes(len) + if has_short_entries { 6 } else { self.get_entry_bytes() }
    }

    /// For the head of a sorted set's skiplist, or the first nodes of its B-tree.
    pub fn get_sorted_index_bytes(self) -> u64 {
        match self.server {
            server if server.is_valkey_since(9, 2) => 2_560,
            server if server.is_valkey_since(9, 1) => 544,
            _ => 688,
        }
    }

    /// For a member of a sorted set, with a skiplist node of the mean height.
    pub fn get_scored_member_bytes(self, len: u64) -> u64 {
        let entry_bytes = if self.has_bucket_tables() { 0 } else { DICT_ENTRY_BYTES };
        // Three nodes in four have one level of 16 bytes, and the others 2.3 levels on average.
        let get_node_bytes = |extra_len: u64| {
            (3 * get_allocation_bytes(32 + extra_len) + get_allocation_bytes(53 + extra_len)) / 4
        };
        if self.server.is_valkey_since(9, 2) {
            // The score precedes the member, and the B-tree's leaves are partly full.
            get_sds_bytes(8 + len) + 20
        } else if self.server.is_valkey_since(9, 1) {
            // The node embeds the member, after a byte with the length of its header.
            get_node_bytes(1 + get_sds_len(len))
        } else if self.server.is_redis_since(8, 6) {
            entry_bytes + get_node_bytes(get_sds_len(len))
        } else {
            entry_bytes + get_node_bytes(POINTER_BYTES) + get_sds_bytes(len)
        }
    }

    /// For a field of a hash, with its value.
    pub fn get_field_bytes(self, field_len: u64, value_len: u64, has_ttl: bool) -> u64 {
        const MAX_EMBEDDED_FIELD_LEN: u64 = 128;
        // The deadline is in the field's allocation. Valkey also counts an index of such fields.
        let (ttl_len, index_bytes) = match (has_ttl, self.server.family) {
            (false, _) => (0, 0),
            (true, Family::Redis) => (18, 0),
            (true, Family::Valkey) => (10, 22),
        };
        let field_len = get_sds_len(field_len) + ttl_len;
        let bytes = if !self.server.is_redis_since(8, 6) && !self.server.is_valkey_since(8, 1) {
            get_allocation_bytes(field_len) + get_sds_bytes(value_len)
        } else if field_len + value_len + 4 <= MAX_EMBEDDED_FIELD_LEN {
            get_allocation_bytes(field_len + value_len + 4)
        } else {
            get_allocation_bytes(POINTER_BYTES + field_len + 2) + get_sds_bytes(value_len)
        };
        bytes + index_bytes + self.get_entry_bytes()
    }

    /// Whether a hash that the file lists field by field is a listpack, under the default limits.
    pub fn may_pack_hash(self, field_count: u64, max_element_len: u64) -> bool {
        self.server.is_valkey_since(9, 2) && field_count <= 512 && max_element_len <= 64
    }

    /// For a path of Valkey's path hash, which shares its prefix with others, without its fields.
    pub fn get_path_bytes(self, path_len: u64) -> u64 {
        const TREE_NODE_BYTES: u64 = 48;
        TREE_NODE_BYTES + path_len / 2 + OBJECT_BYTES
    }

    pub fn get_stream_layout(self) -> StreamLayout {
        let server = self.server;
        let layout = StreamLayout {
            stream_bytes: if server.release < (7, 0) { 40 } else { 80 },
            last_listpack_capacity: if self.rounds_packed_len() { 4096 } else { 0 },
            group_bytes: 40,
            consumer_bytes: 32,
            pending_entry_bytes: 24,
            // Older servers do not measure a tree, and assume these sizes.
            tree_bytes: 0,
            tree_node_bytes: 244,
            tree_id_bytes: 16,
        };
        let measured_layout =
            StreamLayout { tree_bytes: 32, tree_node_bytes: 24, tree_id_bytes: 2, ..layout };
        if server.is_redis_since(8, 4) {
            StreamLayout {
                stream_bytes: 160,
                group_bytes: 160,
                consumer_bytes: 64,
                pending_entry_bytes: 96,
                ..measured_layout
            }
        } else if server.is_valkey_since(8, 1) {
            measured_layout
        } else {
            layout
        }
    }
}
