//! Skips a stream with its consumer groups, and estimates its memory.

use std::io::Read;

use crate::error::Result;
use crate::input::Input;
use crate::memory::{MemoryModel, StreamLayout};

const ID_LEN: usize = 16;

// The first revision of the format that has each feature.
const READ_COUNTERS: u8 = 2;
const CONSUMER_ACTIVE_TIME: u8 = 3;
const IDEMPOTENT_PRODUCERS: u8 = 4;
const RELEASED_ENTRIES: u8 = 5;

/// Counts the nodes of a compressed radix tree, given its entry ids in ascending order.
#[derive(Default)]
struct IdTree {
    id_count: u64,
    node_count: u64,
    last_id: u128,
    /// Bit `n` is set if the path of `last_id` has a branch at byte `n`.
    branch_mask: u32,
}

/// Returns the entry count and the memory.
pub fn read_stream(
    input: &mut Input<impl Read>,
    revision: u8,
    model: MemoryModel,
) -> Result<(u64, u64)> {
    let layout = model.get_stream_layout();
    let (mut tree, mut bytes) = (IdTree::default(), layout.stream_bytes);
    for remaining_count in (0..input.read_count()?).rev() {
        let (id_len, id) = input.read_string_prefix()?;
        if id_len != ID_LEN as u64 {
            return Err(input.create_error("stream entry id"));
        }
        tree.add_id(id);
        let min_len = if remaining_count == 0 { layout.last_listpack_capacity } else { 0 };
        bytes += model.get_packed_bytes(input.skip_string()?.max(min_len));
    }
    bytes += tree.get_bytes(&layout);
    let length = input.read_length()?;
    // The last id; then the first id, the highest deleted id and the count of added entries.
    input.skip_numbers(if revision >= READ_COUNTERS { 7 } else { 2 })?;
    for _ in 0..input.read_count()? {
        bytes += read_group(input, revision, &layout)?;
    }
    if revision >= IDEMPOTENT_PRODUCERS {
        bytes += read_producers(input)?;
    }
    Ok((length, bytes))
}

fn read_group(input: &mut Input<impl Read>, revision: u8, layout: &StreamLayout) -> Result<u64> {
    input.skip_string()?;
    // The last delivered id, and the count of read entries.
    input.skip_numbers(if revision >= READ_COUNTERS { 3 } else { 2 })?;
    let mut pending_ids = IdTree::default();
    for _ in 0..input.read_count()? {
        pending_ids.add_id(input.read_array()?);
        let (_delivery_time, _delivery_count) = (input.read_timestamp()?, input.read_number()?);
    }
    let mut bytes = layout.group_bytes + pending_ids.get_bytes(layout);
    bytes += pending_ids.id_count * layout.pending_entry_bytes;
    for _ in 0..input.read_count()? {
        bytes += layout.consumer_bytes + input.skip_string()?;
        input.skip_bytes(if revision >= CONSUMER_ACTIVE_TIME { 16 } else { 8 })?;
        bytes += read_ids(input)?.get_bytes(layout);
    }
    if revision >= RELEASED_ENTRIES {
        read_ids(input)?;
    }
    Ok(bytes)
}

fn read_ids(input: &mut Input<impl Read>) -> Result<IdTree> {
    let mut tree = IdTree::default();
    for _ in 0..input.read_count()? {
        tree.add_id(input.read_array()?);
    }
    Ok(tree)
}

fn read_producers(input: &mut Input<impl Read>) -> Result<u64> {
    const PRODUCER_BYTES: u64 = 64;
    const MESSAGE_BYTES: u64 = 36;
    let mut bytes = 0;
    // The retention time and the maximum count of message ids.
    input.skip_numbers(2)?;
    for _ in 0..input.read_count()? {
        bytes += PRODUCER_BYTES + input.skip_string()?;
        for _ in 0..input.read_count()? {
            bytes += MESSAGE_BYTES + input.skip_string()?;
            input.skip_numbers(2)?;
        }
    }
    // The counts of added and of duplicate messages.
    input.skip_numbers(2)?;
    Ok(bytes)
}

impl IdTree {
    fn add_id(&mut self, id: [u8; ID_LEN]) {
        const LAST_BYTE: u32 = ID_LEN as u32 - 1;
        let id = u128::from_be_bytes(id);
        if self.id_count == 0 {
            // The root holds the whole id, and points to a leaf.
            self.node_count = 2;
        } else {
            let depth = ((id ^ self.last_id).leading_zeros() / 8).min(LAST_BYTE);
            let is_compressed = |depth: u32| self.branch_mask & 1 << depth == 0;
            if is_compressed(depth) {
                // The new branch splits a compressed node, which leaves a node on either side.
                self.node_count += u64::from(depth > 0 && is_compressed(depth - 1))
                    + u64::from(depth < LAST_BYTE && is_compressed(depth + 1));
            }
            self.node_count += 1 + u64::from(depth < LAST_BYTE);
            self.branch_mask = self.branch_mask & ((1 << depth) - 1) | 1 << depth;
        }
        (self.id_count, self.last_id) = (self.id_count + 1, id);
    }

    fn get_bytes(&self, layout: &StreamLayout) -> u64 {
        let node_bytes = self.node_count.max(1) * layout.tree_node_bytes;
        layout.tree_bytes + node_bytes + self.id_count * layout.tree_id_bytes
    }
}
