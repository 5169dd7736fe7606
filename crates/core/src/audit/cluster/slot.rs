//! Describes the ids at one position of a template. A slot must accept unsampled ids, and reject a
//! rare unrelated key at the same position, such as `cart:next_id`.

use std::ops::RangeInclusive;

use super::affixes::{Affix, find_rare_separators};
use super::byte_set::ByteSet;
use super::counts::count_occurrences;
use super::lexer::{self, IdFormat, IdFormat::*};
use crate::audit::{thresholds::*, words::WordClass};

#[derive(Clone)]
pub struct Slot {
    pub format: IdFormat,
    pub alphabet: ByteSet,
    pub first_bytes: ByteSet,
    pub last_bytes: ByteSet,
    /// The widths in the sample.
    pub widths: RangeInclusive<usize>,
    /// A sampled value starts with a word that suggests permanent data.
    pub has_permanent_word: bool,
    is_fixed_width: bool,
    rejects_metadata_names: bool,
    rare_separators: ByteSet,
}

impl Slot {
    /// Returns the slot for the majority of `values`. It may reject the outliers. `delimiter` is the
    /// byte that precedes them.
    pub fn from_values(format: IdFormat, mut values: Vec<&[u8]>, delimiter: Option<u8>) -> Self {
        let (mut fixed_width, mut rejects_metadata_names) = (None, false);
        if matches!(format, Hex | Token | Text) {
            values.sort_unstable();
            values.dedup();
            fixed_width = find_fixed_width(format, &values);
            values.retain(|value| fixed_width.is_none_or(|width| value.len() == width));
            // A short list of lowercase words is a list of settings, in which no word is an outlier.
            let word_count = values.iter().filter(|value| lexer::is_lowercase_name(value)).count();
            let is_settings =
                values.len() < MIN_REPRESENTATIVE_COUNT && 2 * word_count > values.len();
            let outlier_count = values.iter().filter(|value| is_metadata(format, value)).count();
            let max_outliers = MAX_OUTLIER_WORD_COUNT.max(values.len() / METADATA_OUTLIER_RATIO);
            rejects_metadata_names = outlier_count <= max_outliers.min(values.len() / 2)
                && (!is_settings || values.iter().any(|value| lexer::is_counter_name(value)));
            values.retain(|value| !rejects_metadata_names || !is_metadata(format, value));
            if format == Text && !is_settings {
                remove_punctuation_outliers(&mut values);
            }
            if format == Text && values.len() < MIN_REPRESENTATIVE_COUNT {
                delimiter.inspect(|&delimiter| remove_nested_names(&mut values, delimiter));
            }
        }
        let collect_bytes = |select_bytes: fn(&[u8]) -> &[u8]| {
            let bytes = values.iter().flat_map(|value| select_bytes(value));
            expand_to_classes(format, bytes.copied().collect())
        };
        let widths = values.iter().map(|value| value.len());
        Self {
            format,
            alphabet: collect_bytes(|value| value),
            first_bytes: collect_bytes(|value| &value[..1]),
            last_bytes: collect_bytes(|value| &value[value.len() - 1..]),
            widths: widths.clone().min().unwrap_or(0)..=widths.max().unwrap_or(0),
            has_permanent_word: format == Text
                && values.iter().any(|value| starts_with_permanent_word(value)),
            is_fixed_width: fixed_width.is_some(),
            rejects_metadata_names,
            rare_separators: find_rare_separators(format, &values),
        }
    }

    /// Returns the length of the id that `text` starts with. `find_end` returns the offset of the
    /// next literal, for formats that are not self-delimiting.
    pub fn scan_id(&self, text: &[u8], find_end: impl Fn() -> Option<usize>) -> Option<usize> {
        let len = match self.format {
            Uuid => lexer::scan_uuid(text)?,
            Address => lexer::scan_address(text)?,
            Email => lexer::scan_email(text)?,
            // Without this check `views:/a` would match as a URL, although it is another shape.
            Url => lexer::is_url_start(b":", text).then(|| lexer::scan_url(text))??,
            Number => lexer::scan_digits(text),
            Byte => 1,
            Remainder => text.len(),
            _ if self.is_fixed_width => *self.widths.start(),
            Hex | Token | Text => find_end()?,
        };
        self.accepts_value(text.get(..len)?).then_some(len)
    }

    /// Returns the separator of the affix of `id`, if it may indicate an unsampled subshape.
    pub fn find_rare_separator(&self, id: &[u8]) -> Option<u8> {
        if self.rare_separators == ByteSet::default() {
            return None;
        }
        let separator = Affix::from_id(self.format, id)?.get_separator();
        self.rare_separators.contains(separator).then_some(separator)
    }

    pub fn accepts_byte(&self, byte: u8) -> bool {
        match self.format {
            Number => byte.is_ascii_digit(),
            Uuid | Address => byte.is_ascii_hexdigit() || b".:-".contains(&byte),
            Email => !b":|/".contains(&byte),
            Hex | Token => self.alphabet.contains(byte),
            // Text may use any letter case and script, regardless of the sample.
            Text => {
                self.alphabet.contains(byte) || byte.is_ascii_alphanumeric() || !byte.is_ascii()
            }
            Url | Byte | Remainder => true,
        }
    }

    pub fn accepts_value(&self, value: &[u8]) -> bool {
        let (len, min_width, max_width) = (value.len(), *self.widths.start(), *self.widths.end());
        let tolerance = MIN_WIDTH_TOLERANCE.max(min_width / WIDTH_TOLERANCE_DIVISOR);
        let has_valid_width = match self.format {
            Hex | Token | Text if self.is_fixed_width => len == min_width,
            Hex | Token => len + tolerance >= min_width,
            Text => len <= MAX_TEXT_WIDTH_RATIO * max_width && lexer::scan_digits(value) < len,
            _ => return len > 0,
        };
        let is_phrase =
            || lexer::is_lowercase_name(value) && value.iter().any(u8::is_ascii_punctuation);
        len > 0
            && has_valid_width
            && value.iter().all(|&byte| self.accepts_byte(byte))
            && !(self.rejects_metadata_names && is_metadata(self.format, value))
            && !(self.format == Token && len >= MIN_LONG_ID_LEN && is_phrase())
    }
}

/// Among a million short random tokens a few end in `Id`, so a token must also be lowercase.
fn is_metadata(format: IdFormat, value: &[u8]) -> bool {
    (format == Text || lexer::is_lowercase_name(value)) && lexer::is_metadata_name(value)
}

/// Returns the width of fixed-width ids. Unpadded numbers also have values of adjacent widths.
fn find_fixed_width(format: IdFormat, values: &[&[u8]]) -> Option<usize> {
    let counts = count_occurrences(values.iter().map(|value| value.len()));
    let (&width, &count) = counts.iter().max_by_key(|&(width, count)| (count, width))?;
    let adjacent_count: usize =
        [width - 1, width + 1].iter().filter_map(|width| counts.get(width)).sum();
    // Two digest algorithms under one prefix are two shapes.
    let is_dominant = 100 * count >= MIN_FIXED_WIDTH_PERCENT * values.len()
        || format != Text && counts.len() == 2;
    let is_reliable =
        count >= MIN_REPRESENTATIVE_COUNT || format != Text && width >= MIN_LONG_ID_LEN;
    (is_dominant && is_reliable && ADJACENT_WIDTH_RATIO * adjacent_count < count).then_some(width)
}

/// Removes the sorted `values` that contain a rare separator which occurs with few distinct words.
fn remove_punctuation_outliers(values: &mut Vec<&[u8]>) {
    let alphabet: ByteSet = values.iter().flat_map(|value| value.iter().copied()).collect();
    for separator in alphabet.iter().filter(u8::is_ascii_punctuation) {
        let outliers = values.iter().filter(|value| value.contains(&separator));
        let mut stems: Vec<_> = outliers.map(|value| &value[..lexer::scan_word(value)]).collect();
        let is_rare = PUNCTUATION_OUTLIER_RATIO * stems.len() < values.len();
        stems.dedup();
        if is_rare && stems.len() <= MAX_OUTLIER_WORD_COUNT {
            values.retain(|value| !value.contains(&separator));
        }
    }
}

/// Removes the `values` that have a further field, as `ann/device` has after `badge/`, unless most
/// do. In a small sample they are too few to be recognized by their last word.
fn remove_nested_names(values: &mut Vec<&[u8]>, delimiter: u8) {
    let nested_count = values.iter().filter(|value| value.contains(&delimiter)).count();
    if delimiter.is_ascii_punctuation() && 2 * nested_count <= values.len() {
        values.retain(|value| !value.contains(&delimiter));
    }
}

fn starts_with_permanent_word(value: &[u8]) -> bool {
    WordClass::Permanent.contains_word(&value[..lexer::scan_word(value)])
}

/// Adds every character class (digits, lowercase, uppercase, non-ASCII) that `bytes` intersects.
fn expand_to_classes(format: IdFormat, bytes: ByteSet) -> ByteSet {
    let last_letter = if matches!(format, Hex | Uuid) { b'f' } else { b'z' };
    let classes =
        [b'0'..=b'9', b'a'..=last_letter, b'A'..=last_letter.to_ascii_uppercase(), 0x80..=0xff];
    let used_classes =
        classes.into_iter().filter(|class| class.clone().any(|byte| bytes.contains(byte)));
    bytes.union(used_classes.flatten().collect())
}
