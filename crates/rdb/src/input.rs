//! Buffered input with a running checksum, and the RDB's encodings of numbers and strings.

use std::io::{ErrorKind, Read};

use crc::{CRC_64_REDIS, Crc, Digest, Table};
use safestr_core::syntax::token::parse_integer;

use crate::error::{Corruption, Error, Result};
use crate::lzf;

const BUFFER_LEN: usize = 128 << 10;
/// No server holds a string of this many bytes, or a collection of this many elements. The limit
/// also keeps sums of sizes from overflowing.
const MAX_LENGTH: u64 = 1 << 40;
/// The decimal form of `i64::MIN`.
const MAX_INTEGER_LEN: u64 = 20;

static CRC: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_REDIS);

pub struct Input<R> {
    source: R,
    /// The length of `source`, if known.
    source_len: Option<u64>,
    buffer: Box<[u8]>,
    /// The unread bytes are `buffer[position..end]`.
    position: usize,
    end: usize,
    /// The number and the checksum of the bytes before `buffer`.
    buffer_offset: u64,
    digest: Digest<'static, u64, Table<16>>,
}

/// What precedes the bytes of a string.
#[derive(Clone, Copy)]
enum StringHeader {
    Plain { len: u64 },
    Integer(i32),
    Compressed { compressed_len: u64, len: u64 },
}

enum LengthOrEncoding {
    Length(u64),
    Encoding(u8),
}

impl<R: Read> Input<R> {
    pub fn new(source: R, source_len: Option<u64>) -> Self {
        let (buffer, digest) = (vec![0; BUFFER_LEN].into(), CRC.digest());
        Self { source, source_len, buffer, position: 0, end: 0, buffer_offset: 0, digest }
    }

    pub fn get_offset(&self) -> u64 {
        self.buffer_offset + self.position as u64
    }

    /// Returns the checksum of all bytes read so far.
    pub fn compute_checksum(&self) -> u64 {
        let mut digest = self.digest.clone();
        digest.update(&self.buffer[..self.position]);
        digest.finalize()
    }

    /// Returns the error for an invalid `subject` that ends at the current offset.
    pub fn create_error(&self, subject: &'static str) -> Error {
        Error::Corrupt { cause: Corruption::Invalid(subject), offset: self.get_offset() }
    }

    /// Returns the next `len` bytes without consuming them, or fewer at the end of the input.
    /// `len` must not exceed `BUFFER_LEN`.
    #[inline]
    pub fn peek_bytes(&mut self, len: usize) -> Result<&[u8]> {
        if self.end - self.position < len {
            self.fill_buffer(len)?;
        }
        Ok(&self.buffer[self.position..self.end.min(self.position + len)])
    }

    #[cold]
    fn fill_buffer(&mut self, min_len: usize) -> Result<()> {
        self.digest.update(&self.buffer[..self.position]);
        self.buffer.copy_within(self.position..self.end, 0);
        self.buffer_offset = self.get_offset();
        (self.position, self.end) = (0, self.end - self.position);
        while self.end < min_len {
            match self.source.read(&mut self.buffer[self.end..]) {
                Ok(0) => break,
                Ok(byte_count) => self.end += byte_count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // A decompressor reports that its own input is truncated.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(self.create_truncation_error());
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn create_truncation_error(&self) -> Error {
        Error::Truncated { offset: self.buffer_offset + self.end as u64 }
    }

    #[inline]
    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let Ok(bytes) = self.peek_bytes(N)?.try_into() else {
            return Err(self.create_truncation_error());
        };
        self.position += N;
        Ok(bytes)
    }

    #[inline]
    pub fn read_byte(&mut self) -> Result<u8> {
        Ok(self.read_array::<1>()?[0])
    }

    /// Reads a Unix time in milliseconds.
    pub fn read_timestamp(&mut self) -> Result<i64> {
        self.read_array().map(i64::from_le_bytes)
    }

    /// Consumes `len` bytes, and passes them to `visit_chunk` in order.
    #[inline]
    fn read_chunks(&mut self, mut len: u64, mut visit_chunk: impl FnMut(&[u8])) -> Result<()> {
        while len > 0 {
            if self.peek_bytes(1)?.is_empty() {
                return Err(self.create_truncation_error());
            }
            let chunk_len = len.min((self.end - self.position) as u64) as usize;
            visit_chunk(&self.buffer[self.position..][..chunk_len]);
            self.position += chunk_len;
            len -= chunk_len as u64;
        }
        Ok(())
    }

    #[inline]
    pub fn skip_bytes(&mut self, len: u64) -> Result<()> {
        self.read_chunks(len, |_| {})
    }

    #[inline]
    fn read_length_or_encoding(&mut self) -> Result<LengthOrEncoding> {
        let first_byte = self.read_byte()?;
        let low_bits = first_byte & 0x3f;
        Ok(LengthOrEncoding::Length(match first_byte {
            0x00..=0x3f => low_bits.into(),
            0x40..=0x7f => u16::from_be_bytes([low_bits, self.read_byte()?]).into(),
            0x80 => u32::from_be_bytes(self.read_array()?).into(),
            0x81 => u64::from_be_bytes(self.read_array()?),
            0x82..=0xbf => return Err(self.create_error("length encoding")),
            0xc0.. => return Ok(LengthOrEncoding::Encoding(low_bits)),
        }))
    }

    /// Reads a number of any magnitude.
    #[inline]
    pub fn read_number(&mut self) -> Result<u64> {
        match self.read_length_or_encoding()? {
            LengthOrEncoding::Length(number) => Ok(number),
            LengthOrEncoding::Encoding(_) => Err(self.create_error("length encoding")),
        }
    }

    pub fn skip_numbers(&mut self, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.read_number().map(drop))
    }

    /// Reads a length whose bytes or elements do not follow one by one.
    pub fn read_length(&mut self) -> Result<u64> {
        let length = self.read_number()?;
        self.check_limit(length, MAX_LENGTH)
    }

    /// Reads the number of items that follow, each of which takes at least one byte.
    pub fn read_count(&mut self) -> Result<u64> {
        let count = self.read_number()?;
        self.check_count(count)
    }

    #[inline]
    fn check_count(&self, length: u64) -> Result<u64> {
        let offset = self.get_offset();
        self.check_limit(length, MAX_LENGTH)?;
        if self.source_len.is_some_and(|source_len| offset + length > source_len) {
            return Err(Error::LengthExceedsFile { length, offset });
        }
        Ok(length)
    }

    #[inline]
    pub fn check_limit(&self, length: u64, max_length: u64) -> Result<u64> {
        if length > max_length {
            let cause = Corruption::LengthExceedsLimit { length, max_length };
            return Err(Error::Corrupt { cause, offset: self.get_offset() });
        }
        Ok(length)
    }

    #[inline]
    fn read_string_header(&mut self) -> Result<StringHeader> {
        use LengthOrEncoding::{Encoding, Length};
        Ok(match self.read_length_or_encoding()? {
            Length(len) => StringHeader::Plain { len: self.check_count(len)? },
            Encoding(0) => StringHeader::Integer(i8::from_le_bytes(self.read_array()?).into()),
            Encoding(1) => StringHeader::Integer(i16::from_le_bytes(self.read_array()?).into()),
            Encoding(2) => StringHeader::Integer(i32::from_le_bytes(self.read_array()?)),
            Encoding(3) => {
                let (compressed_len, len) = (self.read_count()?, self.read_number()?);
                self.check_limit(len, compressed_len * lzf::MAX_EXPANSION_RATIO)?;
                StringHeader::Compressed { compressed_len, len }
            }
            Encoding(_) => return Err(self.create_error("string encoding")),
        })
    }

    /// Returns the string's length after decompression.
    #[inline]
    pub fn skip_string(&mut self) -> Result<u64> {
        let header = self.read_string_header()?;
        self.skip_bytes(header.get_stored_len())?;
        Ok(header.get_len())
    }

    /// As `skip_string`, and also returns the value of a string that is a 64-bit integer.
    pub fn skip_string_or_read_integer(&mut self) -> Result<(u64, Option<i64>)> {
        let header = self.read_string_header()?;
        let integer = match header {
            StringHeader::Integer(integer) => Some(integer.into()),
            StringHeader::Plain { len: len @ ..=MAX_INTEGER_LEN } => {
                parse_integer(self.peek_bytes(len as usize)?)
            }
            _ => None,
        };
        self.skip_bytes(header.get_stored_len())?;
        Ok((header.get_len(), integer))
    }

    /// Returns the length and the first `N` bytes of a string, padded with zeros, and skips the rest.
    pub fn read_string_prefix<const N: usize>(&mut self) -> Result<(u64, [u8; N])> {
        let header = self.read_string_header()?;
        let (len, stored_len) = (header.get_len(), header.get_stored_len());
        let mut prefix = [0; N];
        let output = &mut prefix[..len.min(N as u64) as usize];
        let input = self.peek_bytes(stored_len.min(lzf::get_max_input_len(N) as u64) as usize)?;
        let is_valid = match header {
            StringHeader::Plain { .. } => copy_prefix(input, output),
            StringHeader::Integer(integer) => copy_prefix(integer.to_string().as_bytes(), output),
            StringHeader::Compressed { .. } => lzf::decompress_prefix(input, output).is_some(),
        };
        // A truncated input also gives an invalid prefix, and is the more specific error.
        self.skip_bytes(stored_len)?;
        if is_valid { Ok((len, prefix)) } else { Err(self.create_error("LZF data")) }
    }

    /// Replaces `output` with a string of at most `max_len` bytes.
    pub fn read_string(&mut self, output: &mut Vec<u8>, max_len: u64) -> Result<()> {
        let header = self.read_string_header()?;
        self.check_limit(header.get_len().max(header.get_stored_len()), max_len)?;
        output.clear();
        // Growing with the input, unlike reserving, allocates nothing for a false length.
        self.read_chunks(header.get_stored_len(), |chunk| output.extend_from_slice(chunk))?;
        match header {
            StringHeader::Plain { .. } => {}
            StringHeader::Integer(integer) => output.extend(integer.to_string().bytes()),
            StringHeader::Compressed { len, .. } => {
                let compressed_bytes = std::mem::replace(output, vec![0; len as usize]);
                if lzf::decompress_prefix(&compressed_bytes, output) != Some(true) {
                    return Err(self.create_error("LZF data"));
                }
            }
        }
        Ok(())
    }
}

/// Returns whether `input` has enough bytes to fill `output`.
fn copy_prefix(input: &[u8], output: &mut [u8]) -> bool {
    input.get(..output.len()).map(|prefix| output.copy_from_slice(prefix)).is_some()
}

impl StringHeader {
    #[inline]
    fn get_len(self) -> u64 {
        match self {
            Self::Plain { len } | Self::Compressed { len, .. } => len,
            Self::Integer(integer) => {
                let digit_count = integer.unsigned_abs().checked_ilog10().unwrap_or(0) + 1;
                u64::from(digit_count) + u64::from(integer < 0)
            }
        }
    }

    /// Returns the number of bytes that follow the header.
    #[inline]
    fn get_stored_len(self) -> u64 {
        match self {
            Self::Plain { len } | Self::Compressed { compressed_len: len, .. } => len,
            Self::Integer(_) => 0,
        }
    }
}
