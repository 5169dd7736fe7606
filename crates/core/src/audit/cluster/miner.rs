//! Mines templates from a sample of names, left to right. Each step segments a group of names that
//! agree so far, and splits it by the next segment. A group at the end of its names is a template.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::affixes::{Affix, AffixStats};
use super::counts::TtlCounts;
use super::lexer::{self, IdFormat};
use super::segment::{NameCursor, Segment, segment_names};
use super::slot::Slot;
use super::template::{Template, TemplatePart, insert_part, merge_literals};
use crate::audit::thresholds::*;

pub struct SampleKey {
    name: Box<[u8]>,
    has_ttl: bool,
    /// The length of the name's prefix that the group's parts describe.
    offset: usize,
    id_ranges: Vec<Range<u16>>,
}

pub struct MinedTemplate {
    pub template: Template,
    /// The sample keys that match it.
    pub counts: TtlCounts,
}

pub struct TemplateMiner {
    groups: Vec<Group>,
    templates: Vec<MinedTemplate>,
}

/// Keys whose names start with `parts`.
struct Group {
    state: GroupState,
    parts: Vec<TemplatePart<IdFormat>>,
    keys: Vec<SampleKey>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum GroupState {
    Segmenting,
    Complete,
    /// Split from a complete group by an affix.
    Subshape,
}

impl SampleKey {
    /// `name` must be truncated by `truncate_name`.
    pub fn new(name: &[u8], has_ttl: bool) -> Self {
        Self { name: name.into(), has_ttl, offset: 0, id_ranges: Vec::new() }
    }

    fn get_id(&self, id_index: usize) -> &[u8] {
        let Range { start, end } = self.id_ranges[id_index];
        &self.name[start.into()..end.into()]
    }
}

impl MinedTemplate {
    /// Whether enough keys of a partial sample support it. In a small sample, rare key families
    /// occur once each, as user names do, so text ids need more keys.
    pub fn is_representative(&self) -> bool {
        let has_text = self.template.has_format(IdFormat::Text);
        self.counts.total
            >= if has_text { MIN_REPRESENTATIVE_COUNT } else { MIN_TEMPLATE_KEY_COUNT }
    }
}

impl TemplateMiner {
    pub fn new(keys: Vec<SampleKey>) -> Self {
        let group = Group { state: GroupState::Segmenting, parts: Vec::new(), keys };
        Self { groups: vec![group], templates: Vec::new() }
    }

    /// Processes one group. Returns the templates when no group remains.
    pub fn run_step(&mut self) -> Option<Vec<MinedTemplate>> {
        let Some(group) = self.groups.pop() else {
            return Some(merge_id_formats(std::mem::take(&mut self.templates)));
        };
        match group.state {
            GroupState::Segmenting => self.split_by_next_segment(group),
            GroupState::Complete => self.split_by_affix(group),
            GroupState::Subshape => self.build_template(group),
        }
        None
    }

    fn push_group(
        &mut self,
        state: GroupState,
        parts: Vec<TemplatePart<IdFormat>>,
        keys: Vec<SampleKey>,
    ) {
        self.groups.extend((!keys.is_empty()).then_some(Group { state, parts, keys }));
    }

    fn split_by_next_segment(&mut self, Group { parts, keys, .. }: Group) {
        let cursors = (keys.iter().enumerate())
            .map(|(index, key)| NameCursor::new(index, &key.name, key.offset, key.has_ttl));
        let follows_word =
            parts.iter().filter_map(TemplatePart::as_literal).any(lexer::contains_letter);
        let segments = segment_names(cursors.collect(), follows_word, keys[0].id_ranges.len());
        let (mut pending_keys, mut complete_keys) = (Vec::new(), Vec::new());
        let mut keys_by_part: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (mut key, segment) in keys.into_iter().zip(segments) {
            let start = key.offset;
            match segment {
                None => pending_keys.push(key),
                Some(Segment::End) => complete_keys.push(key),
                Some(Segment::Literal(len)) => {
                    key.offset += len;
                    let part = TemplatePart::Literal(key.name[start..key.offset].into());
                    keys_by_part.entry(part).or_default().push(key);
                }
                Some(Segment::Id(format, len)) => {
                    key.offset += len;
                    key.id_ranges.push(start as u16..key.offset as u16);
                    keys_by_part.entry(TemplatePart::Id(format)).or_default().push(key);
                }
            }
        }
        for (part, keys) in keys_by_part {
            self.push_group(GroupState::Segmenting, insert_part(&parts, parts.len(), part), keys);
        }
        self.push_group(GroupState::Segmenting, parts.clone(), pending_keys);
        self.push_group(GroupState::Complete, parts, complete_keys);
    }

    /// Splits off the subshapes at the first id that has any. Without any, builds the template.
    fn split_by_affix(&mut self, group: Group) {
        let mut counts = TtlCounts::default();
        group.keys.iter().for_each(|key| counts.add_key(key.has_ttl));
        let ids = (0..).zip(&group.parts).filter_map(|(index, part)| Some((index, *part.as_id()?)));
        for (id_index, (part_index, format)) in ids.enumerate() {
            let mut stats = AffixStats::default();
            group
                .keys
                .iter()
                .for_each(|key| stats.add_id(format, key.get_id(id_index), key.has_ttl));
            let affixes = stats.find_subshape_affixes(format, counts);
            if affixes.is_empty() {
                continue;
            }
            let mut keys_by_affix: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for key in group.keys {
                let key_affix = Affix::from_id(format, key.get_id(id_index));
                let affix = affixes.iter().find(|&&affix| Some(affix) == key_affix);
                keys_by_affix.entry(affix).or_default().push(key);
            }
            for (affix, mut keys) in keys_by_affix {
                let Some(&Affix { text, is_prefix }) = affix else {
                    self.push_group(GroupState::Complete, group.parts.clone(), keys);
                    continue;
                };
                for Range { start, end } in keys.iter_mut().map(|key| &mut key.id_ranges[id_index])
                {
                    if is_prefix { *start += text.len() as u16 } else { *end -= text.len() as u16 }
                }
                let index = part_index + usize::from(!is_prefix);
                let parts = insert_part(&group.parts, index, TemplatePart::Literal(text.into()));
                self.push_group(GroupState::Subshape, parts, keys);
            }
            return;
        }
        self.build_template(group)
    }

    /// The keys that the template rejects are mined again, as a new group.
    fn build_template(&mut self, Group { state, parts, keys }: Group) {
        let mut id_count = 0;
        let convert_part = |(index, part): (usize, &TemplatePart<IdFormat>)| match *part {
            TemplatePart::Literal(ref literal) => TemplatePart::Literal(literal.clone()),
            TemplatePart::Id(format) => {
                let values: Vec<_> = keys.iter().map(|key| key.get_id(id_count)).collect();
                id_count += 1;
                let delimiter =
                    parts[..index].last().and_then(|part| part.as_literal()?.last().copied());
                match format == IdFormat::Number && is_version(&parts, index, &values) {
                    true => TemplatePart::Literal(values[0].into()),
                    false => TemplatePart::Id(vec![Slot::from_values(format, values, delimiter)]),
                }
            }
        };
        let parts = merge_literals(parts.iter().enumerate().map(convert_part).collect());
        let template = Template { parts, is_subshape: state == GroupState::Subshape };
        let (mut counts, mut rejected_keys) = (TtlCounts::default(), Vec::new());
        for key in keys {
            match template.match_name(&key.name) {
                Some(_) => counts.add_key(key.has_ttl),
                None => rejected_keys.push(SampleKey::new(&key.name, key.has_ttl)),
            }
        }
        if counts.total > 0 {
            self.templates.push(MinedTemplate { template, counts });
            self.push_group(GroupState::Segmenting, Vec::new(), rejected_keys);
        }
    }
}

/// Whether the numbers at `index` are a constant of the name, as in `oauth2` or Django's `:1:`, and
/// not an id, as in `user:1` or the month of a date.
fn is_version(parts: &[TemplatePart<IdFormat>], index: usize, values: &[&[u8]]) -> bool {
    let [previous_literal, next_literal] = [index.wrapping_sub(1), index + 1]
        .map(|index| parts.get(index).and_then(TemplatePart::as_literal).unwrap_or_default());
    let is_date = [previous_literal, next_literal]
        .iter()
        .any(|literal| matches!(*literal, b"-" | b"." | b"/" | b"T"))
        || previous_literal == b":" && index > 1;
    values.iter().all(|value| value.len() <= MAX_VERSION_LEN && *value == values[0])
        && !is_date
        && (!next_literal.is_empty()
            || previous_literal.last().is_some_and(u8::is_ascii_alphabetic))
}

/// Merges `hits:<address>` and `hits:<number>` if both have keys with a TTL; otherwise one may be
/// permanent. Without a literal word they stay separate, as each pattern must specify one format.
fn merge_id_formats(mut templates: Vec<MinedTemplate>) -> Vec<MinedTemplate> {
    templates.sort_by_cached_key(|mined_template| {
        let formats: Vec<_> =
            mined_template.template.iter_slots().map(|slot| slot.format).collect();
        (formats, Reverse(mined_template.counts.total))
    });
    let mut merged_templates: Vec<MinedTemplate> = Vec::new();
    let mut index_by_literals: BTreeMap<Vec<_>, usize> = BTreeMap::new();
    for mined_template in templates {
        let mut index = merged_templates.len();
        if mined_template.counts.with_ttl >= MIN_MERGE_TTL_COUNT
            && mined_template.template.has_word()
        {
            let literals =
                mined_template.template.parts.iter().map(|part| part.as_literal().map(Vec::from));
            index = *index_by_literals.entry(literals.collect()).or_insert(index);
        }
        let Some(target) = merged_templates.get_mut(index) else {
            merged_templates.push(mined_template);
            continue;
        };
        target.counts.total += mined_template.counts.total;
        for parts in target.template.parts.iter_mut().zip(mined_template.template.parts) {
            if let (TemplatePart::Id(target_slots), TemplatePart::Id(slots)) = parts {
                target_slots.extend(slots);
            }
        }
    }
    merged_templates
}
