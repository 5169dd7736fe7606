//! Generates the candidate globs for a template, from the simplest to the strictest.

use crate::audit::cluster::{ByteSet, IdFormat, Slot, Template, TemplatePart};
use crate::audit::thresholds::*;
use crate::policy::glob::escape_literal;
use crate::policy::rule::MAX_PATTERN_LEN;
use IdStyle::*;

/// How a pattern represents an id. The examples are for four digits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IdStyle {
    /// `*`, with a single one for adjacent ids such as the parts of a date.
    MergedWildcard,
    /// `*`, with the separators that the format always has, as in `*@*`.
    Wildcard,
    /// `[0-9]*`
    FirstByte,
    /// `*[0-9]`
    LastByte,
    /// `[0-9]*[0-9]`
    BothEnds,
    /// `????`
    Width,
    /// `[0-9]??[0-9]`
    WidthAndEnds,
    /// `[0-9][0-9][0-9][0-9]`
    Alphabet,
}

pub struct Pattern {
    pub text: String,
    /// It restricts no more than the widths and the ends of the ids, so it matches every name of the
    /// template whose ids are typical in those.
    pub matches_typical_names: bool,
}

/// Returns at least one pattern. The first matches every name that any other matches.
pub fn generate_patterns(template: &Template) -> Vec<Pattern> {
    // Without a literal word, only the ids' alphabet and width exclude future keys.
    let styles: &[_] = match !template.has_word() && is_distinctive(template) {
        true => &[Alphabet],
        false => &[
            MergedWildcard,
            Wildcard,
            FirstByte,
            LastByte,
            BothEnds,
            Width,
            WidthAndEnds,
            Alphabet,
        ],
    };
    let mut patterns = Vec::<Pattern>::new();
    for &style in styles {
        let text = format_pattern(template, style);
        let is_new = patterns.iter().all(|pattern| pattern.text != text);
        if patterns.is_empty() || text.len() <= MAX_PATTERN_LEN && is_new {
            // A percent-encoded URL has no slash.
            let restricts_inner_bytes =
                style == Alphabet || style == Wildcard && template.has_format(IdFormat::Url);
            patterns.push(Pattern { text, matches_typical_names: !restricts_inner_bytes });
        }
    }
    // The policy parser rejects some literal names, such as `ttl` or one that ends in a colon.
    if let (true, [head @ .., last_byte]) = (template.is_exact(), template.get_prefix()) {
        let text = escape_literal(head) + &format_class([*last_byte].into_iter().collect());
        patterns.push(Pattern { text, matches_typical_names: true });
    }
    patterns
}

/// Whether the template's patterns are specific enough to exclude likely future keys.
pub fn is_distinctive(template: &Template) -> bool {
    // The pattern of a binary id is `?`, which restricts nothing. A token's alphabet includes words.
    let restricted_slots = template.iter_slots().filter(|slot| slot.format != IdFormat::Byte);
    let width: usize = restricted_slots.map(|slot| *slot.widths.start()).sum();
    let min_width =
        if template.has_format(IdFormat::Token) { MIN_LONG_ID_LEN } else { MIN_RESTRICTED_ID_LEN };
    let is_fixed_width =
        |slot: &Slot| slot.format != IdFormat::Text && slot.widths.start() == slot.widths.end();
    let is_letter_and_number = template.get_prefix().first().is_some_and(u8::is_ascii_alphabetic)
        && template.iter_slots().all(|slot| slot.format == IdFormat::Number);
    template.has_word()
        || template.is_exact()
        || is_letter_and_number
        || width >= min_width && template.iter_slots().all(is_fixed_width)
}

/// Whether any pattern of `template` may match an untruncated name of `other_template`. It is false
/// only if their prefixes or suffixes differ, if a later literal byte cannot occur in such a name,
/// or if `template` is one name that is too short.
pub fn may_match_template(template: &Template, other_template: &Template) -> bool {
    if template.is_exact()
        && template.get_prefix().len() < other_template.iter_literals().flatten().count()
    {
        return false;
    }
    let prefix_pairs = template.get_prefix().iter().zip(other_template.get_prefix());
    let suffix_pairs =
        template.get_suffix().iter().rev().zip(other_template.get_suffix().iter().rev());
    let prefix_len = prefix_pairs.len();
    let can_occur = |byte: &u8| {
        other_template
            .iter_literals()
            .flatten()
            .skip(prefix_len)
            .any(|other_byte| other_byte == byte)
            || other_template.iter_slots().any(|slot| slot.accepts_byte(*byte))
    };
    let parts = template.parts.iter().enumerate().filter(|&(index, _)| !joins_ids(template, index));
    prefix_pairs.chain(suffix_pairs).all(|(left_byte, right_byte)| left_byte == right_byte)
        && parts.filter_map(|(_, part)| part.as_literal()).flatten().skip(prefix_len).all(can_occur)
}

fn format_pattern(template: &Template, style: IdStyle) -> String {
    let mut pattern = String::new();
    for (index, part) in template.parts.iter().enumerate() {
        let text = match part {
            TemplatePart::Literal(_) if style == MergedWildcard && joins_ids(template, index) => {
                continue;
            }
            TemplatePart::Literal(literal) => escape_literal(literal),
            TemplatePart::Id(slots) => format_id(slots, style),
        };
        let repeats_wildcard = pattern.ends_with('*') && text.starts_with('*');
        pattern += &text[usize::from(repeats_wildcard)..];
    }
    pattern
}

/// Whether the part at `index` is a separator that `MergedWildcard` omits.
fn joins_ids(template: &Template, index: usize) -> bool {
    let is_wildcard = |index: usize| {
        let slots = template.parts.get(index).and_then(TemplatePart::as_id);
        slots.is_some_and(|slots| slots[0].format != IdFormat::Byte)
    };
    matches!(template.parts[index].as_literal(), Some(b"-" | b"." | b"T"))
        && [index.wrapping_sub(1), index + 1].into_iter().all(is_wildcard)
}

fn format_id(slots: &[Slot], style: IdStyle) -> String {
    let format_union = |get_bytes: fn(&Slot) -> ByteSet| {
        format_class(slots.iter().map(get_bytes).fold(ByteSet::default(), ByteSet::union))
    };
    let (format_first_class, format_last_class) =
        (|| format_union(|slot| slot.first_bytes), || format_union(|slot| slot.last_bytes));
    let width = slots.iter().map(|slot| *slot.widths.start()).min().unwrap_or(1);
    let tail = if slots.iter().all(|slot| *slot.widths.end() == width) { "" } else { "*" };
    let has_format = |format| slots.iter().all(|slot| slot.format == format);
    let format_uuid = |digit: &str| [8, 4, 4, 4, 12].map(|width| digit.repeat(width)).join("-");
    match style {
        _ if has_format(IdFormat::Byte) => "?".into(),
        Wildcard if has_format(IdFormat::Uuid) => "*-*-*-*-*".into(),
        Wildcard if has_format(IdFormat::Email) => "*@*".into(),
        Wildcard if has_format(IdFormat::Url) => "*/*".into(),
        Width if has_format(IdFormat::Uuid) => format_uuid("?"),
        WidthAndEnds | Alphabet if has_format(IdFormat::Uuid) => format_uuid("[0-9A-Fa-f]"),
        MergedWildcard | Wildcard => "*".into(),
        FirstByte => format_first_class() + "*",
        LastByte => format!("*{}", format_last_class()),
        BothEnds => format!("{}*{}", format_first_class(), format_last_class()),
        Width => "?".repeat(width) + tail,
        WidthAndEnds if width < 2 => format_first_class() + tail,
        WidthAndEnds => format_first_class() + &"?".repeat(width - 2) + tail + &format_last_class(),
        Alphabet if tail.is_empty() => format_union(|slot| slot.alphabet).repeat(width),
        Alphabet => {
            format_union(|slot| slot.alphabet).repeat(width.min(MAX_LEADING_CLASS_COUNT)) + tail
        }
    }
}

fn format_class(set: ByteSet) -> String {
    let format_byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"_+/=.:".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("\\x{byte:02x}"),
    };
    let bytes: Vec<u8> = set.iter().collect();
    let ranges =
        bytes.chunk_by(|byte, next_byte| byte + 1 == *next_byte).map(|range| match *range {
            [first_byte, .., last_byte] => {
                format!("{}-{}", format_byte(first_byte), format_byte(last_byte))
            }
            _ => format_byte(range[0]),
        });
    format!("[{}]", ranges.collect::<String>())
}
