//! Any bytes are refused or read to their end, with the same keys from a file and from a stream.
#![no_main]

use safestr_rdb::{Error, Reader};

/// Returns the name and the memory of each key.
fn read_keys(input: &[u8], input_len: Option<u64>) -> Result<Vec<(Vec<u8>, u64)>, Error> {
    let (mut reader, mut keys) = (Reader::new(input, input_len)?, Vec::new());
    while let Some((key, _)) = reader.read_key()? {
        keys.push((key.name.to_vec(), key.memory_bytes));
    }
    Ok(keys)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert_eq!(read_keys(input, Some(input.len() as u64)).ok(), read_keys(input, None).ok());
});
