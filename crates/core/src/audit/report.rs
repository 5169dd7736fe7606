//! The result of an audit. Fields are named after those of the `SAFE.AUDIT` reply, which
//! docs/commands.md defines. Every `String` is printable ASCII.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::thresholds::{MAX_PREVIEWS_PER_RULE, MAX_TOTAL_PREVIEWS};
use super::{evidence::Sign, histogram::Histogram, input::ShapeLimit, server::ServerReport};
use crate::policy::rule::Rule;
use crate::types::{Db, KeyType, Millis};

/// Its lists hold every shape. `shape_limit` limits them only when the report is rendered.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub time: Millis,
    pub match_pattern: Option<Vec<u8>>,
    pub db_filter: Option<Db>,
    pub shape_limit: Option<ShapeLimit>,
    pub has_module: bool,
    pub server: ServerReport,
    pub keys: u64,
    pub persistent_count: u64,
    pub persistent_bytes: u64,
    pub expiring_bytes: u64,
    pub histogram: Histogram,
    /// In policy order.
    pub rules: Vec<RuleReport>,
    /// By descending `bytes`. The counts exclude keys that a rule covers.
    pub unruled_shapes: Vec<Shape>,
    /// By descending `expiring_bytes`.
    pub expiring_shapes: Vec<Shape>,
    pub largest_keys: Vec<LargeKey>,
}

/// The keys of one database and one type whose names differ only in their ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub pattern: String,
    /// `pattern`, or a shorter description for readers if that has long character classes.
    pub label: String,
    pub db: Db,
    pub key_type: KeyType,
    pub keys: u64,
    pub persistent_count: u64,
    /// The memory of the persistent keys.
    pub bytes: u64,
    pub expiring_bytes: u64,
    /// The longest TTL of any key.
    pub ttl: Option<Millis>,
    /// The median idle time of the persistent keys, in seconds.
    pub median_idle_seconds: Option<u64>,
    /// The idle times of the persistent keys, extrapolated from a sample.
    pub idle_histogram: Option<Histogram>,
    pub sample: Vec<u8>,
    /// `sample` with its ids masked, since they may be secrets.
    pub masked_sample: String,
    pub advice: Advice,
    pub evidence: Vec<Sign>,
    pub reason: String,
    pub library: Option<&'static str>,
    /// The text of an `audit` rule that covers this shape and no other key.
    pub rule: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Leak,
    Keep,
    Unknown,
}

/// Statistics of the keys that one rule decides.
#[derive(Clone, Debug)]
pub struct RuleReport {
    pub rule: Rc<Rule>,
    pub keys: u64,
    pub no_ttl_count: u64,
    pub over_max_count: u64,
    pub other_type: u64,
    /// The memory of the `no_ttl_count` keys.
    pub bytes: u64,
    pub expiring_count: u64,
    /// By ascending key count.
    pub shapes: Vec<SweepPreview>,
}

/// The keys of a shape that a rule covers, and how many of them a sweep would change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SweepPreview {
    pub shape: Shape,
    pub changed_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LargeKey {
    pub key: Vec<u8>,
    /// `key` with its ids masked, since they may be secrets.
    pub masked_key: String,
    pub db: Db,
    pub key_type: KeyType,
    pub bytes: u64,
    /// `None` if the scan did not provide it. The caller may then set it.
    pub length: Option<u64>,
    pub ttl: Option<Millis>,
}

/// Sums over the persistent keys of some shapes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AdviceTotals {
    pub persistent_count: u64,
    pub bytes: u64,
}

/// The `keep` shapes of one library.
pub struct LibraryTotals<'a> {
    /// The library, or the label of a shape that belongs to none.
    pub name: &'a str,
    pub totals: AdviceTotals,
    /// By descending `bytes`.
    pub shapes: Vec<&'a Shape>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextStep<'a> {
    /// The largest unruled leak that has a proposed rule.
    AddRule(&'a Shape),
    /// The largest leak that a rule covers.
    Sweep(&'a Shape),
    /// The largest leak, which has no proposed rule.
    ResolveConflict(&'a Shape),
    /// The largest `unknown` shape.
    AskOwner(&'a Shape),
}

impl Report {
    /// Yields the shapes with persistent keys that are not exempt. A shape occurs once for its
    /// unruled keys, and once for each rule that covers some of its keys.
    pub fn iter_persistent_shapes(&self) -> impl Iterator<Item = &Shape> + Clone {
        self.unruled_shapes.iter().chain(self.iter_ruled_shapes())
    }

    fn iter_ruled_shapes(&self) -> impl Iterator<Item = &Shape> + Clone {
        let previews = self.rules.iter().flat_map(|rule| &rule.shapes);
        previews.map(|preview| &preview.shape).filter(|shape| shape.persistent_count > 0)
    }

    pub fn sum_by_advice(&self, advice: Advice) -> AdviceTotals {
        self.iter_persistent_shapes().filter(|shape| shape.advice == advice).collect()
    }

    /// Groups the unruled `keep` shapes, by descending `bytes`.
    pub fn group_by_library(&self) -> Vec<LibraryTotals<'_>> {
        let mut shapes_by_name: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for shape in self.unruled_shapes.iter().filter(|shape| shape.advice == Advice::Keep) {
            shapes_by_name.entry(shape.library.unwrap_or(&shape.label)).or_default().push(shape);
        }
        let mut libraries: Vec<_> = (shapes_by_name.into_iter())
            .map(|(name, shapes)| LibraryTotals {
                name,
                totals: shapes.iter().copied().collect(),
                shapes,
            })
            .collect();
        libraries.sort_by_key(|library| Reverse(library.totals.bytes));
        libraries
    }

    pub fn find_next_step(&self) -> Option<NextStep<'_>> {
        fn find_largest_shape<'a>(
            shapes: impl Iterator<Item = &'a Shape>,
            advice: Advice,
        ) -> Option<&'a Shape> {
            shapes.filter(|shape| shape.advice == advice).min_by_key(|shape| Reverse(shape.bytes))
        }
        let shapes_with_rule = self.unruled_shapes.iter().filter(|shape| shape.rule.is_some());
        (find_largest_shape(shapes_with_rule, Advice::Leak).map(NextStep::AddRule))
            .or_else(|| {
                find_largest_shape(self.iter_ruled_shapes(), Advice::Leak).map(NextStep::Sweep)
            })
            .or_else(|| {
                find_largest_shape(self.unruled_shapes.iter(), Advice::Leak)
                    .map(NextStep::ResolveConflict)
            })
            .or_else(|| {
                find_largest_shape(self.iter_persistent_shapes(), Advice::Unknown)
                    .map(NextStep::AskOwner)
            })
    }

    /// Returns the rows of a list that `shape_limit` selects, and the number of the others.
    pub fn limit_rows<'a, T>(&self, rows: &'a [T], default_count: usize) -> (&'a [T], u64) {
        let count = self.shape_limit.map_or(default_count, |limit| limit.0).min(rows.len());
        (&rows[..count], (rows.len() - count) as u64)
    }

    /// Yields each rule with its listed previews, and the number of the others. `shape_limit` only
    /// raises these limits, since an omitted preview hides keys that a sweep would change.
    pub fn iter_previews(&self) -> impl Iterator<Item = (&RuleReport, &[SweepPreview], u64)> {
        let min_count = self.shape_limit.map_or(0, |limit| limit.0);
        let mut remaining_count = MAX_TOTAL_PREVIEWS.max(min_count);
        self.rules.iter().map(move |rule| {
            let count =
                MAX_PREVIEWS_PER_RULE.max(min_count).min(remaining_count).min(rule.shapes.len());
            remaining_count -= count;
            (rule, &rule.shapes[..count], (rule.shapes.len() - count) as u64)
        })
    }
}

impl<'a> FromIterator<&'a Shape> for AdviceTotals {
    fn from_iter<I: IntoIterator<Item = &'a Shape>>(shapes: I) -> Self {
        shapes.into_iter().fold(Self::default(), |totals, shape| Self {
            persistent_count: totals.persistent_count + shape.persistent_count,
            bytes: totals.bytes + shape.bytes,
        })
    }
}

impl Advice {
    /// In the order of a report.
    pub const ALL: [Self; 3] = [Self::Leak, Self::Unknown, Self::Keep];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Leak => "leak",
            Self::Keep => "keep",
            Self::Unknown => "unknown",
        }
    }
}
