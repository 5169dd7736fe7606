//! LZF decompression, for key names and for the headers of packed collections.

/// A back reference of 3 bytes yields at most 264.
pub const MAX_EXPANSION_RATIO: u64 = 88;

/// Returns an upper bound on the input that yields the first `output_len` bytes.
pub const fn get_max_input_len(output_len: usize) -> usize {
    // Each literal may have its own control byte, and the last run has up to 32 literals.
    2 * output_len + 32
}

/// Fills `output` from the start of `input`. Returns whether that used exactly the whole input, or
/// `None` if the input is invalid or too short.
pub fn decompress_prefix(mut input: &[u8], output: &mut [u8]) -> Option<bool> {
    let mut position = 0;
    while position < output.len() {
        let control_byte = usize::from(*input.split_off_first()?);
        let available_len = output.len() - position;
        if control_byte < 32 {
            let literals = input.split_off(..control_byte + 1)?;
            let copied_len = literals.len().min(available_len);
            output[position..][..copied_len].copy_from_slice(&literals[..copied_len]);
            position += literals.len();
        } else {
            let mut match_len = (control_byte >> 5) + 2;
            if match_len == 9 {
                match_len += usize::from(*input.split_off_first()?);
            }
            let distance = ((control_byte & 31) << 8 | usize::from(*input.split_off_first()?)) + 1;
            let start = position.checked_sub(distance)?;
            // The ranges may overlap, which repeats the bytes.
            for index in 0..match_len.min(available_len) {
                output[position + index] = output[start + index];
            }
            position += match_len;
        }
    }
    Some(position == output.len() && input.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decompresses_literals_and_overlapping_references() {
        let input = b"\x01ab\xe0\x01\x01\x00c";
        let mut output = [0; 13];
        assert_eq!(decompress_prefix(input, &mut output), Some(true));
        assert_eq!(&output, b"ababababababc");
        let mut prefix = [0; 5];
        assert_eq!(decompress_prefix(input, &mut prefix), Some(false));
        assert_eq!(&prefix, b"ababa");
    }

    #[test]
    fn refuses_short_input_and_references_before_the_start() {
        for input in [&b""[..], b"\x05ab", b"\x00a\x20", b"\x00a\x20\x01"] {
            assert_eq!(decompress_prefix(input, &mut [0; 4]), None);
        }
    }
}
