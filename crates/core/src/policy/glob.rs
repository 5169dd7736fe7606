//! Glob patterns on bytes, as `SCAN MATCH` reads them, plus `\xHH`.
//!
//! A pattern is a list of fixed-length segments with a star between each two. The first and last
//! are anchored and the others take their leftmost match, so matching never backtracks.

use std::ffi::c_char;

/// Matches one byte of a key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Atom {
    Byte(u8),
    Any,
    Class(Box<ByteClass>),
}

/// A set of bytes, as one bit for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ByteClass([u64; 4]);

impl ByteClass {
    pub const ANY: Self = Self([u64::MAX; 4]);

    #[inline(always)]
    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Segment {
    Literal(Box<[u8]>),
    Mixed(Box<[Atom]>),
}

/// Two globs are equal if they differ only in how their bytes are escaped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Glob {
    segments: Box<[Segment]>,
}

impl Glob {
    /// Any `text` is a valid pattern: as in the server, `[` may be unclosed and `\` may come last.
    pub fn new(mut text: &[u8]) -> Self {
        let mut segments = Vec::new();
        let mut atoms = Vec::new();
        while let Some((byte, remaining_text)) = parse_byte(text) {
            let first_byte = text[0];
            text = remaining_text;
            match first_byte {
                b'*' => segments.push(Segment::new(std::mem::take(&mut atoms))),
                b'?' => atoms.push(Atom::Any),
                b'[' => atoms.push(parse_class(&mut text)),
                _ => atoms.push(Atom::Byte(byte)),
            }
        }
        segments.push(Segment::new(atoms));
        Self { segments: segments.into() }
    }

    pub fn matches(&self, key: &[u8]) -> bool {
        let [first_segment, middle_segments @ .., last_segment] = &*self.segments else {
            return key.len() == self.segments[0].len() && self.segments[0].is_prefix_of(key);
        };
        let Some(end) =
            key.len().checked_sub(last_segment.len()).filter(|&end| end >= first_segment.len())
        else {
            return false;
        };
        // The server matches the empty key against `*` but not against `**`.
        if key.is_empty() && !middle_segments.is_empty() {
            return false;
        }
        let skip_segment =
            |remaining_text, segment: &Segment| segment.skip_first_match(remaining_text);
        let inner_bytes = &key[first_segment.len()..end];
        first_segment.is_prefix_of(key)
            && last_segment.is_prefix_of(&key[end..])
            && middle_segments.iter().try_fold(inner_bytes, skip_segment).is_some()
    }

    /// The bytes that every matching key starts with.
    pub fn get_prefix(&self) -> Vec<u8> {
        self.segments[0].list_literals().into_iter().map_while(|byte| byte).collect()
    }

    /// The bytes that every matching key ends with, in reverse order.
    pub fn get_reversed_suffix(&self) -> Vec<u8> {
        let last_segment = &self.segments[self.segments.len() - 1];
        last_segment.list_literals().into_iter().rev().map_while(|byte| byte).collect()
    }

    /// Each run of literal bytes, all of which every matching key contains.
    pub fn get_literal_runs(&self) -> Vec<Vec<u8>> {
        let literals: Vec<_> = self.segments.iter().map(Segment::list_literals).collect();
        let runs = literals.iter().flat_map(|segment| segment.split(Option::is_none));
        let runs = runs.filter(|run| !run.is_empty());
        runs.map(|run| run.iter().flatten().copied().collect()).collect()
    }

    /// The atoms of each segment. A star separates adjacent segments.
    pub(super) fn list_segments(&self) -> Vec<Vec<Atom>> {
        let list_atoms = |segment: &Segment| match segment {
            Segment::Literal(bytes) => bytes.iter().copied().map(Atom::Byte).collect(),
            Segment::Mixed(atoms) => atoms.to_vec(),
        };
        self.segments.iter().map(list_atoms).collect()
    }

    pub fn count_literal_bytes(&self) -> usize {
        self.segments.iter().flat_map(Segment::list_literals).flatten().count()
    }

    /// Whether this is `prefix*`.
    pub fn is_prefix(&self) -> bool {
        matches!(&*self.segments, [Segment::Literal(_), last] if last.len() == 0)
    }

    /// The only key that a pattern without wildcards matches.
    pub fn as_exact_key(&self) -> Option<&[u8]> {
        match &*self.segments {
            [Segment::Literal(key)] => Some(key),
            _ => None,
        }
    }
}

/// Returns a pattern that matches exactly `bytes`, and is one token in a policy or in redis-cli. It
/// avoids backslashes where possible: shells remove them, and `SCAN` does not support `\xHH`.
pub fn escape_literal(bytes: &[u8]) -> String {
    let escape_byte = |(offset, &byte): (usize, &u8)| match (offset, byte) {
        (_, b'*' | b'?' | b'[') | (0, b'#' | b'`') => format!("[{}]", char::from(byte)),
        _ if byte.is_ascii_graphic() && !b"\\;\"'".contains(&byte) => char::from(byte).into(),
        _ => format!("\\x{byte:02x}"),
    };
    bytes.iter().enumerate().map(escape_byte).collect()
}

fn parse_hex_escape(text: &[u8]) -> Option<(u8, &[u8])> {
    let [b'\\', b'x', high_digit, low_digit, remaining_text @ ..] = text else { return None };
    let parse_digit = |byte: &u8| char::from(*byte).to_digit(16);
    Some(((parse_digit(high_digit)? * 16 + parse_digit(low_digit)?) as u8, remaining_text))
}

fn parse_byte(text: &[u8]) -> Option<(u8, &[u8])> {
    parse_hex_escape(text).or(match text {
        [b'\\', byte, remaining_text @ ..] | [byte, remaining_text @ ..] => {
            Some((*byte, remaining_text))
        }
        [] => None,
    })
}

/// Parses the character class after a `[`, and advances `text` past it.
fn parse_class(text: &mut &[u8]) -> Atom {
    let mut members = [0u64; 4];
    let mut add_member = |byte: u8| members[usize::from(byte / 64)] |= 1 << (byte % 64);
    let is_negated = text.starts_with(b"^");
    *text = &text[usize::from(is_negated)..];

    while let Some((start, remaining_text)) = parse_byte(text) {
        let (first_byte, is_start_hex) = (text[0], parse_hex_escape(text).is_some());
        *text = remaining_text;
        match (first_byte, remaining_text) {
            (b']', _) => break,
            (_, [b'-', tail @ ..]) if (first_byte != b'\\' || is_start_hex) && !tail.is_empty() => {
                let hex_end = parse_hex_escape(tail);
                let (end, remaining_text) = hex_end.unwrap_or((tail[0], &tail[1..]));
                *text = remaining_text;
                // The server orders the ends of a range as C `char`, which may be signed.
                let is_unsigned = is_start_hex || hex_end.is_some();
                let get_sort_key =
                    |byte: u8| if is_unsigned { byte.into() } else { byte as c_char as i16 };
                let (start, end) = (get_sort_key(start), get_sort_key(end));
                (start.min(end)..=start.max(end)).for_each(|byte| add_member(byte as u8));
            }
            _ => add_member(start),
        }
    }
    Atom::Class(Box::new(ByteClass(members.map(|word| if is_negated { !word } else { word }))))
}

impl Atom {
    fn matches(&self, byte: u8) -> bool {
        match self {
            Self::Byte(literal) => *literal == byte,
            Self::Any => true,
            Self::Class(members) => members.contains(byte),
        }
    }

    fn as_literal(&self) -> Option<u8> {
        if let Self::Byte(byte) = self { Some(*byte) } else { None }
    }
}

impl Segment {
    /// Up to this many byte comparisons, a naive search is faster than building a mask table.
    const MAX_NAIVE_COMPARISONS: usize = 1 << 16;

    fn new(atoms: Vec<Atom>) -> Self {
        let literal: Option<_> = atoms.iter().map(Atom::as_literal).collect();
        literal.map_or_else(|| Self::Mixed(atoms.into()), Self::Literal)
    }

    fn len(&self) -> usize {
        match self {
            Self::Literal(bytes) => bytes.len(),
            Self::Mixed(atoms) => atoms.len(),
        }
    }

    /// Each position's byte, or `None` for a wildcard.
    fn list_literals(&self) -> Vec<Option<u8>> {
        match self {
            Self::Literal(bytes) => bytes.iter().copied().map(Some).collect(),
            Self::Mixed(atoms) => atoms.iter().map(Atom::as_literal).collect(),
        }
    }

    /// Whether `text`, which is at least as long as this segment, starts with it.
    fn is_prefix_of(&self, text: &[u8]) -> bool {
        match self {
            // The first byte decides most cases. This also keeps an empty slice from `memcmp`,
            // which takes about 100 ns on its dangling pointer on some processors.
            Self::Literal(bytes) => bytes
                .first()
                .is_none_or(|first_byte| *first_byte == text[0] && text.starts_with(bytes)),
            Self::Mixed(atoms) => atoms.iter().zip(text).all(|(atom, &byte)| atom.matches(byte)),
        }
    }

    /// Returns the part of `text` after the leftmost match.
    fn skip_first_match<'a>(&self, text: &'a [u8]) -> Option<&'a [u8]> {
        let start = match self {
            Self::Literal(bytes) => memchr::memmem::find(text, bytes),
            Self::Mixed(atoms) if atoms.len() * text.len() > Self::MAX_NAIVE_COMPARISONS => {
                find_with_shift_and(atoms, text)
            }
            Self::Mixed(atoms) => {
                text.windows(atoms.len()).position(|window| self.is_prefix_of(window))
            }
        };
        Some(&text[start? + self.len()..])
    }
}

/// Finds `atoms` in one pass. Bit `i` of `state` is set if the first `i + 1` atoms end at this
/// byte.
fn find_with_shift_and(atoms: &[Atom], text: &[u8]) -> Option<usize> {
    let mut masks: Vec<Option<Vec<u64>>> = vec![None; 256];
    let compute_mask = |byte| {
        let pack_bits = |chunk: &[Atom]| {
            chunk.iter().rev().fold(0, |word, atom| word << 1 | u64::from(atom.matches(byte)))
        };
        atoms.chunks(64).map(pack_bits).collect()
    };
    let last_index = atoms.len() - 1;
    let mut state = vec![0u64; last_index / 64 + 1];
    let end = text.iter().position(|&byte| {
        let mask = masks[usize::from(byte)].get_or_insert_with(|| compute_mask(byte));
        let mut carry = 1;
        for (word, mask) in state.iter_mut().zip(mask) {
            (*word, carry) = ((*word << 1 | carry) & *mask, *word >> 63);
        }
        state[last_index / 64] >> (last_index % 64) & 1 == 1
    })?;
    Some(end - last_index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, key: &[u8]) -> bool {
        Glob::new(pattern.as_bytes()).matches(key)
    }

    #[test]
    fn hex_escapes_match_any_byte() {
        assert!(matches(r"a\x00\x2a*", b"a\0*tail"));
        assert!(!matches(r"a\x2a", b"ab"));
        assert!(matches(r"[\x70-\x90]", b"\x80"));
        assert!(matches(r"\xzz", b"xzz"));
        assert_eq!(Glob::new(br"\x41\b*"), Glob::new(b"Ab*"));
    }

    #[test]
    fn escaped_bytes_match_themselves() {
        let bytes: Vec<u8> = (0..=255).collect();
        assert!(matches(&escape_literal(&bytes), &bytes));
        assert_eq!(escape_literal(b"#a#*; "), r"[#]a#[*]\x3b\x20");
    }

    #[test]
    fn adversarial_patterns_match_without_backtracking() {
        let key = vec![b'a'; 100_000];
        assert!(!matches(&format!("{}b*", "*a".repeat(500)), &key));
        assert!(!matches(&format!("*{}b*", "a?".repeat(500)), &key));
        assert!(matches(&format!("*{}*a", "a?".repeat(500)), &key));
    }

    #[test]
    fn shift_and_matches_the_naive_search() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let create_atom =
                |_| if rng.u8(..20) == 0 { Atom::Byte(rng.u8(..2)) } else { Atom::Any };
            let mut atoms: Vec<_> = (0..150).map(create_atom).collect();
            atoms.truncate(rng.usize(1..150));
            let text: Vec<u8> = (0..300).map(|_| rng.u8(..2)).collect();
            let remainder =
                find_with_shift_and(&atoms, &text).map(|offset| &text[offset + atoms.len()..]);
            assert_eq!(remainder, Segment::Mixed(atoms.into()).skip_first_match(&text));
        }
    }
}
