//! Skips an array of Redis 8.8, and estimates its memory under the default `array-*` settings.

use std::io::Read;

use crate::error::Result;
use crate::input::Input;
use crate::memory::get_allocation_bytes;

/// The server stores this many consecutive indexes in a slice, and this many slices in a block.
const SLICE_LEN: u64 = 4096;
const BLOCK_LEN: u64 = 2048;
/// A slice with more elements is a window of pointers, and otherwise a list of them.
const MAX_SPARSE_COUNT: u64 = 10;
const ARRAY_HEADER_BYTES: u64 = 80;
const SLICE_HEADER_BYTES: u64 = 32;
const POINTER_BYTES: u64 = 8;

struct Slice {
    first_index: u64,
    last_index: u64,
    element_count: u64,
}

/// Returns the memory. The elements are in ascending order of their indexes.
pub fn read_array(input: &mut Input<impl Read>) -> Result<u64> {
    let element_count = input.read_count()?;
    match input.read_number()? {
        0 => {}
        1 => _ = input.read_number()?,
        _ => return Err(input.create_error("insert position of an array")),
    }
    let (mut bytes, mut block_count) = (ARRAY_HEADER_BYTES, 0);
    let mut current_slice: Option<Slice> = None;
    for _ in 0..element_count {
        let index = input.read_number()?;
        // Only a long string is outside the element's pointer.
        match input.read_number()? {
            0 => bytes += get_allocation_bytes(input.skip_string()? + 2),
            1 | 2 => input.skip_bytes(8)?,
            3 => _ = input.skip_string()?,
            _ => return Err(input.create_error("type of an array element")),
        }
        let last_index = current_slice.as_ref().map(|slice| slice.last_index);
        if last_index >= Some(index) {
            return Err(input.create_error("order of array elements"));
        }
        let starts_unit = |unit_len| {
            last_index.is_none_or(|previous_index| previous_index / unit_len < index / unit_len)
        };
        block_count += u64::from(starts_unit(SLICE_LEN * BLOCK_LEN));
        bytes += current_slice.take_if(|_| starts_unit(SLICE_LEN)).map_or(0, Slice::get_bytes);
        let slice = current_slice.get_or_insert(Slice {
            first_index: index,
            last_index: 0,
            element_count: 0,
        });
        (slice.last_index, slice.element_count) = (index, slice.element_count + 1);
    }
    let Some(slice) = current_slice else { return Ok(bytes) };
    let directory_len = match slice.last_index / SLICE_LEN {
        slice_index @ ..BLOCK_LEN => (slice_index + 1).next_power_of_two(),
        _ => block_count * BLOCK_LEN,
    };
    Ok(bytes + slice.get_bytes() + directory_len * POINTER_BYTES)
}

impl Slice {
    fn get_bytes(self) -> u64 {
        let element_bytes = if self.element_count <= MAX_SPARSE_COUNT {
            self.element_count.next_power_of_two().clamp(4, MAX_SPARSE_COUNT) * (POINTER_BYTES + 2)
        } else {
            (self.last_index - self.first_index + 1).next_power_of_two() * POINTER_BYTES
        };
        get_allocation_bytes(SLICE_HEADER_BYTES + element_bytes)
    }
}
