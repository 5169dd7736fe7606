//! Finds rules by a key that they match, or by their pattern.

use std::hash::BuildHasher;
use std::rc::Rc;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::glob::Glob;
use super::glob_trie::GlobTrie;
use super::rule::Rule;
use crate::types::Db;

#[derive(Clone, Default)]
pub struct Index {
    rules_by_key: GlobTrie<Rc<Rule>>,
    rules_by_pattern: HashTable<Rc<Rule>>,
    hasher: DefaultHashBuilder,
}

impl Index {
    #[inline]
    pub fn may_match(&self, key: &[u8]) -> bool {
        self.rules_by_key.may_match(key)
    }

    #[inline]
    pub fn visit_matches<'a>(&'a self, key: &[u8], visitor: impl FnMut(&'a Rc<Rule>)) {
        self.rules_by_key.visit_matches(key, |rule| &rule.glob, visitor);
    }

    pub fn find_rule(&self, glob: &Glob, db: Option<Db>) -> Option<&Rc<Rule>> {
        let hash = self.hasher.hash_one((glob, db));
        self.rules_by_pattern.find(hash, |rule| rule.get_index_key() == (glob, db))
    }

    /// The index must not contain a rule with the same pattern and `db`.
    pub fn insert_rule(&mut self, rule: Rc<Rule>) {
        let hash_rule = |rule: &Rc<Rule>| self.hasher.hash_one(rule.get_index_key());
        self.rules_by_pattern.insert_unique(hash_rule(&rule), rule.clone(), hash_rule);
        self.rules_by_key.insert(&rule.glob, rule.clone());
    }

    pub fn remove_rule(&mut self, glob: &Glob, db: Option<Db>) -> Option<Rc<Rule>> {
        let hash = self.hasher.hash_one((glob, db));
        let entry =
            self.rules_by_pattern.find_entry(hash, |rule| rule.get_index_key() == (glob, db));
        let (rule, _) = entry.ok()?.remove();
        self.rules_by_key.remove(glob, |other_rule| Rc::ptr_eq(other_rule, &rule));
        Some(rule)
    }
}
