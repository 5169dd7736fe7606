//! The names of one shape, as a sequence of literals and ids.

use std::borrow::Cow;

use super::affixes::Affix;
use super::lexer::{self, IdFormat};
use super::slot::Slot;
use crate::audit::thresholds::{NAME_HEAD_LEN, NAME_TAIL_LEN};
use crate::policy::rule::escape_bytes;

/// In a template, an id has a slot for each of its formats.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum TemplatePart<Id = Vec<Slot>> {
    Literal(Vec<u8>),
    Id(Id),
}

pub struct Template {
    /// No two literals are adjacent.
    pub parts: Vec<TemplatePart>,
    /// A subshape is not split again, or `hat-red-silk` would give a shape per word combination.
    pub is_subshape: bool,
}

#[derive(Clone, Copy, Default)]
pub struct NameMatch<'a> {
    pub has_unsampled_width: bool,
    /// Some id lacks a distinct first and last byte of the sampled classes.
    pub has_unsampled_ends: bool,
    pub outlier: Option<OutlierId<'a>>,
}

/// An id with an affix at a separator that was rare in the sample.
#[derive(Clone, Copy)]
pub struct OutlierId<'a> {
    pub part_index: usize,
    pub format: IdFormat,
    pub separator: u8,
    pub id: &'a [u8],
}

/// Removes the middle of a long name, which bounds the time and memory per key.
pub fn truncate_name(name: &[u8]) -> Cow<'_, [u8]> {
    if name.len() <= NAME_HEAD_LEN + NAME_TAIL_LEN {
        return name.into();
    }
    [&name[..NAME_HEAD_LEN], &name[name.len() - NAME_TAIL_LEN..]].concat().into()
}

impl NameMatch<'_> {
    /// Whether each id has a width, a first byte and a last byte like those in the sample.
    pub fn has_typical_ids(&self) -> bool {
        !self.has_unsampled_width && !self.has_unsampled_ends
    }
}

impl<Id> TemplatePart<Id> {
    pub fn as_literal(&self) -> Option<&[u8]> {
        if let Self::Literal(literal) = self { Some(literal) } else { None }
    }

    pub fn as_id(&self) -> Option<&Id> {
        if let Self::Id(id) = self { Some(id) } else { None }
    }
}

/// Returns `parts` with `part` inserted at `index`, and adjacent literals merged.
pub fn insert_part<Id: Clone>(
    parts: &[TemplatePart<Id>],
    index: usize,
    part: TemplatePart<Id>,
) -> Vec<TemplatePart<Id>> {
    merge_literals([&parts[..index], &[part], &parts[index..]].concat())
}

pub fn merge_literals<Id>(mut parts: Vec<TemplatePart<Id>>) -> Vec<TemplatePart<Id>> {
    parts.dedup_by(|next_part, previous_part| {
        let (TemplatePart::Literal(next_literal), TemplatePart::Literal(previous_literal)) =
            (next_part, previous_part)
        else {
            return false;
        };
        previous_literal.append(next_literal);
        true
    });
    parts
}

impl Template {
    /// Never backtracks: an id ends at the first occurrence of the next literal.
    pub fn match_name<'a>(&self, name: &'a [u8]) -> Option<NameMatch<'a>> {
        let (mut remainder, mut name_match) = (name, NameMatch::default());
        for (part_index, part) in self.parts.iter().enumerate() {
            let slots = match part {
                TemplatePart::Id(slots) => slots,
                TemplatePart::Literal(literal) => {
                    remainder = remainder.strip_prefix(&**literal)?;
                    continue;
                }
            };
            let next_parts = &self.parts[part_index + 1..];
            let find_end = || match next_parts {
                [TemplatePart::Literal(suffix)] => remainder.len().checked_sub(suffix.len()),
                [TemplatePart::Literal(next_literal), ..] => {
                    // Comparing the first byte spares most calls of `memcmp`.
                    (1..remainder.len()).find(|&end| {
                        remainder[end] == next_literal[0]
                            && remainder[end..].starts_with(next_literal)
                    })
                }
                _ => Some(remainder.len()),
            };
            let matches =
                slots.iter().filter_map(|slot| Some((slot, slot.scan_id(remainder, find_end)?)));
            let (slot, mut len) = matches.max_by_key(|&(_, len)| len)?;
            if let (IdFormat::Url, [TemplatePart::Literal(next_literal), ..]) =
                (slot.format, next_parts)
            {
                len = len.checked_sub(lexer::scan_url_bytes(next_literal))?;
            }
            name_match.has_unsampled_width |= !slot.widths.contains(&len);
            let id = &remainder[..len];
            name_match.has_unsampled_ends |= !matches!(*id, [first_byte, .., last_byte]
                if slot.first_bytes.contains(first_byte) && slot.last_bytes.contains(last_byte));
            if let Some(separator) = slot.find_rare_separator(id).filter(|_| !self.is_subshape) {
                name_match.outlier =
                    Some(OutlierId { part_index, format: slot.format, separator, id });
            }
            remainder = &remainder[len..];
        }
        remainder.is_empty().then_some(name_match)
    }

    /// Returns the subshape whose id at `part_index` has `affix`.
    pub fn with_affix(&self, part_index: usize, affix: Affix) -> Self {
        let (index, literal) = (part_index + usize::from(!affix.is_prefix), affix.text.into());
        Self {
            parts: insert_part(&self.parts, index, TemplatePart::Literal(literal)),
            is_subshape: true,
        }
    }

    pub fn get_prefix(&self) -> &[u8] {
        self.parts.first().and_then(TemplatePart::as_literal).unwrap_or_default()
    }

    pub fn get_suffix(&self) -> &[u8] {
        self.parts.last().and_then(TemplatePart::as_literal).unwrap_or_default()
    }

    pub fn iter_literals(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().filter_map(TemplatePart::as_literal)
    }

    pub fn iter_slots(&self) -> impl Iterator<Item = &Slot> {
        self.parts.iter().filter_map(TemplatePart::as_id).flatten()
    }

    /// Whether it matches exactly one name.
    pub fn is_exact(&self) -> bool {
        self.iter_slots().next().is_none()
    }

    pub fn has_format(&self, format: IdFormat) -> bool {
        self.iter_slots().any(|slot| slot.format == format)
    }

    pub fn has_only_text_ids(&self) -> bool {
        self.has_format(IdFormat::Text)
            && self.iter_slots().all(|slot| matches!(slot.format, IdFormat::Text | IdFormat::Byte))
    }

    /// Whether a literal contains a word. A single letter counts only as a field, as in `t:<id>`;
    /// the `T` of a timestamp and a serializer's type tag do not.
    pub fn has_word(&self) -> bool {
        let name = self.parts.iter().flat_map(|part| part.as_literal().unwrap_or(b"0"));
        let name: Vec<u8> = name.copied().collect();
        let is_letter = |field: &[u8]| matches!(field, [byte] if byte.is_ascii_alphabetic());
        (0..name.len()).any(|offset| lexer::scan_word(&name[offset..]) > 1)
            || name.split(u8::is_ascii_punctuation).any(is_letter)
    }

    /// Formats its names with `<id>` for each id.
    pub fn format_masked_name(&self) -> String {
        self.format_parts(|_| "<id>".into())
    }

    /// Formats its names with a description of each id, such as `<uuid>` or `<32 hex>`.
    pub fn format_label(&self) -> String {
        self.format_parts(|slots| match slots {
            [Slot { format: IdFormat::Uuid, .. }] => "<uuid>".into(),
            [Slot { format: IdFormat::Number, .. }] => "<n>".into(),
            [Slot { format: IdFormat::Hex, widths, .. }] if widths.start() == widths.end() => {
                format!("<{} hex>", widths.start())
            }
            _ => "<id>".into(),
        })
    }

    fn format_parts(&self, format_id: fn(&[Slot]) -> String) -> String {
        let format_part = |part: &TemplatePart| match part {
            TemplatePart::Literal(literal) => escape_bytes(literal),
            TemplatePart::Id(slots) => format_id(slots),
        };
        let mut formatted_parts: Vec<_> = self.parts.iter().map(format_part).collect();
        formatted_parts.dedup();
        formatted_parts.concat()
    }
}
