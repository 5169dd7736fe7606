//! Finds the shapes that may match a name, in time independent of the number of shapes.
//!
//! A shape is indexed by its prefix, and among those with the same prefix by its longest later
//! literal: `user:` and `:cart` for `user:<n>:cart`.

use super::template::{Template, TemplatePart};
use crate::policy::trie::Trie;

#[derive(Default)]
pub struct ShapeIndex(Trie<PrefixGroup>);

/// The indexes of the shapes that have one prefix.
#[derive(Default)]
struct PrefixGroup {
    shapes_without_literal: Vec<usize>,
    shapes_by_literal: Trie<usize>,
}

impl ShapeIndex {
    pub fn add_shape(&mut self, template: &Template, shape_index: usize) {
        // The shape's simplest pattern may omit a separator of one byte.
        let later_literals = template.parts.iter().skip(1).filter_map(TemplatePart::as_literal);
        let literal =
            later_literals.filter(|literal| literal.len() > 1).max_by_key(|literal| literal.len());
        self.0.update_values(template.get_prefix(), |groups| {
            groups.resize_with(1, PrefixGroup::default);
            match literal {
                Some(literal) => groups[0].shapes_by_literal.insert(literal, shape_index),
                None => groups[0].shapes_without_literal.push(shape_index),
            }
        });
    }

    /// Replaces `candidates` with the index of each shape whose template or patterns may match `name`.
    #[inline]
    pub fn find_candidates(&self, name: &[u8], candidates: &mut Vec<usize>) {
        candidates.clear();
        self.0.visit_prefixes(name, |group, remainder| {
            candidates.extend(group.shapes_without_literal.iter().copied());
            if group.shapes_by_literal.is_empty() {
                return;
            }
            group.shapes_by_literal.visit_start_offsets(remainder, |offset| {
                group.shapes_by_literal.visit_prefixes(&remainder[offset..], |index, _| {
                    if !candidates.contains(index) {
                        candidates.push(*index);
                    }
                });
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_have_the_prefix_and_the_longest_later_literal() {
        let mut index = ShapeIndex::default();
        let texts = ["user:%", "user:%:cart", "user:%:a:%:profile", "%:cart", "%-%", "user:all"];
        for (shape_index, text) in texts.into_iter().enumerate() {
            let parts = text.split('%').flat_map(|literal| {
                let literal = (!literal.is_empty()).then(|| TemplatePart::Literal(literal.into()));
                literal.into_iter().chain([TemplatePart::Id(Vec::new())])
            });
            let mut parts: Vec<_> = parts.collect();
            parts.pop();
            index.add_shape(&Template { parts, is_subshape: false }, shape_index);
        }
        let mut candidates = Vec::new();
        for (name, expected) in [
            ("user:1:cart:cart", &[0, 1, 3, 4][..]),
            ("user:1:profile", &[0, 2, 4]),
            ("user:cart", &[0, 3, 4]),
            ("user:all", &[0, 4, 5]),
            ("", &[4]),
        ] {
            index.find_candidates(name.as_bytes(), &mut candidates);
            candidates.sort_unstable();
            assert_eq!(candidates, expected, "{name}");
        }
    }
}
