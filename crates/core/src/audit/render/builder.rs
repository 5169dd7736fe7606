//! Builds the report, one shape at a time.

use std::cmp::Reverse;

use hashbrown::HashMap;

use crate::audit::classify::{Recommendation, ShapeEvidence};
use crate::audit::cluster::{Catalog, KeyPartition};
use crate::audit::collect::{KeyspaceStats, ShapeRuleStats};
use crate::audit::report::{LargeKey, Report, RuleReport, Shape, SweepPreview};
use crate::audit::{histogram::Histogram, input::Options, server::ServerReport, thresholds::*};
use crate::policy::Policy;
use crate::policy::duration::SECOND;
use crate::policy::rule::{Mode, RuleId};
use crate::types::Millis;

pub struct ReportBuilder {
    report: Report,
    /// Indexes into `report.rules`.
    rule_indexes: HashMap<RuleId, usize>,
}

impl ReportBuilder {
    pub fn new(policy: &Policy) -> Self {
        let rules = policy.rules().map(|rule| RuleReport {
            rule: rule.clone(),
            keys: 0,
            no_ttl_count: 0,
            over_max_count: 0,
            other_type: 0,
            bytes: 0,
            expiring_count: 0,
            shapes: Vec::new(),
        });
        let rule_indexes = policy.rules().map(|rule| rule.id()).zip(0..).collect();
        Self { report: Report { rules: rules.collect(), ..Report::default() }, rule_indexes }
    }

    pub fn add_shape(&mut self, evidence: &ShapeEvidence, recommendation: &Recommendation) {
        let ShapeEvidence { shape_id, stats, totals, catalog, .. } = evidence;
        let KeyPartition { db, key_type, .. } = shape_id.partition;
        let report = &mut self.report;
        let mut idle_sample = Histogram::default();
        for seconds in stats.persistent_sample.iter_idle_seconds() {
            idle_sample.add_duration(seconds as Millis * SECOND);
        }
        let (pattern, median_idle_seconds) =
            (&recommendation.pattern, stats.persistent_sample.compute_median_idle_seconds());
        let is_long_pattern = pattern.len() > MAX_PATTERN_LABEL_LEN && pattern.contains(['[', '?']);
        let create_row = |subset: &ShapeRuleStats| Shape {
            pattern: pattern.clone(),
            label: match evidence.get_template() {
                Some(template) if is_long_pattern => template.format_label(),
                _ => pattern.clone(),
            },
            db,
            key_type,
            keys: subset.key_count,
            persistent_count: subset.persistent_count,
            bytes: stats.scale_bytes(subset.persistent_bytes),
            expiring_bytes: stats.scale_bytes(subset.expiring_bytes),
            ttl: totals.max_ttl,
            median_idle_seconds,
            idle_histogram: idle_sample.scale_to_total(subset.persistent_count),
            sample: subset.get_sample_name().into(),
            masked_sample: match catalog.get_template(*shape_id) {
                Some(template) => template.format_masked_name(),
                None => catalog.mask_name(subset.get_sample_name(), shape_id.partition),
            },
            advice: recommendation.advice,
            evidence: recommendation.signs.clone(),
            reason: recommendation.format_reason(),
            library: recommendation.library.map(|id| id.get_library().name),
            rule: recommendation.rule.clone(),
        };

        let mut unruled_stats = ShapeRuleStats::default();
        for subset in stats.stats_by_rule.values() {
            let Some(rule) = &subset.rule else {
                unruled_stats = unruled_stats.merge_stats(subset);
                continue;
            };
            let rule_report = &mut report.rules[self.rule_indexes[&rule.id()]];
            rule_report.keys += subset.key_count;
            if rule.settings.types.contains(key_type) {
                rule_report.no_ttl_count += subset.persistent_count;
                rule_report.over_max_count += subset.over_max_count;
                rule_report.bytes += stats.scale_bytes(subset.persistent_bytes);
                rule_report.expiring_count += subset.ttl_count;
                if let changed_count @ 1.. = subset.persistent_count + subset.over_max_count {
                    rule_report
                        .shapes
                        .push(SweepPreview { shape: create_row(subset), changed_count });
                }
            } else if rule.settings.mode != Mode::Exempt {
                rule_report.other_type += subset.key_count;
                unruled_stats = unruled_stats.merge_stats(subset);
            }
        }

        report.keys += totals.key_count;
        report.persistent_count += totals.persistent_count;
        report.persistent_bytes += stats.scale_bytes(totals.persistent_bytes);
        report.expiring_bytes += stats.scale_bytes(totals.expiring_bytes);
        if unruled_stats.persistent_count > 0 {
            report.unruled_shapes.push(create_row(&unruled_stats));
        }
        if totals.key_count > totals.persistent_count {
            report.expiring_shapes.push(create_row(totals));
        }
    }

    /// `is_partial_scan` is set if some database was not scanned.
    pub fn build_report(
        self,
        catalog: &Catalog,
        stats: &KeyspaceStats,
        options: &Options,
        is_partial_scan: bool,
    ) -> Report {
        let mut report = self.report;
        sort_rows(&mut report.unruled_shapes, |row| (Reverse(row.bytes), row));
        sort_rows(&mut report.expiring_shapes, |row| (Reverse(row.expiring_bytes), row));
        for rule in &mut report.rules {
            sort_rows(&mut rule.shapes, |row| ((row.shape.keys, row.changed_count), &row.shape));
        }
        let has_all_sizes = !is_partial_scan
            && options.match_pattern.is_none()
            && (stats.has_measured_sizes || report.keys == 0);
        let key_bytes = has_all_sizes.then_some(report.persistent_bytes + report.expiring_bytes);
        let largest_keys = stats.get_largest_keys().into_iter().map(|(name, key, bytes)| {
            let partition @ KeyPartition { db, key_type, .. } = key.shape_id.partition;
            let (masked_key, length, ttl) =
                (catalog.mask_name(name, partition), key.length, key.ttl);
            LargeKey { key: name.into(), masked_key, db, key_type, bytes, length, ttl }
        });
        Report {
            time: options.time,
            match_pattern: options.match_text.clone(),
            db_filter: options.db_filter,
            shape_limit: options.shape_limit,
            has_module: options.has_module,
            server: ServerReport::new(options.server.clone(), key_bytes),
            largest_keys: largest_keys.collect(),
            histogram: stats.ttl_histogram,
            ..report
        }
    }
}

/// The shape breaks ties in rank, so that the order does not depend on the order of the keys.
fn sort_rows<T, R: Ord>(rows: &mut [T], get_rank: fn(&T) -> (R, &Shape)) {
    rows.sort_unstable_by(|left_row, right_row| {
        let [left_key, right_key] = [left_row, right_row].map(|row| {
            let (rank, shape) = get_rank(row);
            (rank, &shape.pattern, shape.db, &shape.sample)
        });
        left_key.cmp(&right_key)
    });
}
