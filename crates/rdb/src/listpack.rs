//! Finds an entry near the start of a listpack.

const HEADER_LEN: usize = 6;
/// The encoding of the integer 0.
pub const ZERO_ENTRY: u8 = 0;

/// Returns the first byte of entry `index`, or `None` if that is not within `prefix`, which is the
/// start of a listpack and shorter than 4 KiB.
pub fn find_entry_encoding(prefix: &[u8], index: usize) -> Option<u8> {
    let mut entries = prefix.get(HEADER_LEN..)?;
    for _ in 0..index {
        let entry_len = match *entries {
            // Integers of 7, 13, 16, 24, 32 and 64 bits.
            [0x00..=0x7f, ..] => 1,
            [0xc0..=0xdf, ..] => 2,
            [encoding @ 0xf1..=0xf3, ..] => usize::from(encoding & 0x0f) + 2,
            [0xf4, ..] => 9,
            // Strings with lengths of 6 and 12 bits.
            [encoding @ 0x80..=0xbf, ..] => 1 + usize::from(encoding & 0x3f),
            [encoding @ 0xe0..=0xef, low_bits, ..] => {
                2 + usize::from(u16::from_be_bytes([encoding & 0x0f, low_bits]))
            }
            _ => return None,
        };
        // The entry's length follows it, in 7 bits a byte.
        entries = entries.get(entry_len + if entry_len < 128 { 1 } else { 2 }..)?;
    }
    entries.first().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_each_kind_of_entry() {
        let long_string = [&b"\xe0\xc8"[..], &[b'x'; 200], b"\x01\xca"].concat();
        for entry in [
            &b"\x05\x01"[..],
            b"\xc1\x01\x02",
            b"\xf1ab\x03",
            b"\xf2abc\x04",
            b"\xf3abcd\x05",
            b"\xf4abcdefgh\x09",
            b"\x82ab\x03",
            &long_string,
        ] {
            let listpack = [&[0; HEADER_LEN], entry, entry, b"\x2a"].concat();
            assert_eq!(find_entry_encoding(&listpack, 2), Some(0x2a));
            assert_eq!(find_entry_encoding(&listpack[..listpack.len() - 1], 2), None);
        }
    }
}
