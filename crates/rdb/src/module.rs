//! Skips the data of modules, whose fields each have a type tag.

use std::io::Read;

use crate::error::Result;
use crate::input::Input;

/// The type name `vectorset` in 6 bits a letter. The low 10 bits of a type id are its version.
const VECTOR_SET_TYPE: u64 = 0x002f_79cb_68ae_c7ad;

#[derive(Default)]
pub struct ModuleData {
    string_bytes: u64,
    /// With 8 bytes for an integer.
    number_bytes: u64,
    integer_count: usize,
    first_integers: [u64; 3],
}

/// Returns the memory of a module's value. Only the module knows it, so this is the size of its
/// fields, except for the vector sets that Redis 8 has built in.
pub fn read_module_value(input: &mut Input<impl Read>) -> Result<u64> {
    let type_id = input.read_number()?;
    let data = read_module_data(input)?;
    if type_id >> 10 != VECTOR_SET_TYPE {
        return Ok(data.string_bytes + data.number_bytes);
    }
    const INDEX_BYTES: u64 = 1_750;
    const NODE_BYTES: u64 = 380;
    // A node has 2M links of 8 bytes, and one node in three has M more.
    const BYTES_PER_M: u64 = 19;
    let [_dimension, node_count, configuration] = data.first_integers;
    let node_bytes = NODE_BYTES + BYTES_PER_M * (configuration >> 8 & 0xffff);
    let node_count = input.check_limit(node_count, data.integer_count as u64)?;
    Ok(INDEX_BYTES + node_count * node_bytes + data.string_bytes)
}

pub fn read_module_data(input: &mut Input<impl Read>) -> Result<ModuleData> {
    let mut data = ModuleData::default();
    loop {
        match input.read_number()? {
            0 => return Ok(data),
            // A signed and an unsigned integer.
            1 | 2 => {
                let integer = input.read_number()?;
                if let Some(slot) = data.first_integers.get_mut(data.integer_count) {
                    *slot = integer;
                }
                data.integer_count += 1;
                data.number_bytes += 8;
            }
            // A float and a double.
            tag @ (3 | 4) => {
                let len = if tag == 3 { 4 } else { 8 };
                input.skip_bytes(len)?;
                data.number_bytes += len;
            }
            5 => data.string_bytes += input.skip_string()?,
            _ => return Err(input.create_error("tag in a module's data")),
        }
    }
}
