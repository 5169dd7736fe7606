//! `--baseline`: compares a report with an earlier one in JSON.

use std::cmp::Reverse;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use safestr_core::audit::{Advice, LargeKey, Report, Shape};
use safestr_core::policy::duration::DAY;
use safestr_core::policy::glob::Glob;
use safestr_core::types::Millis;
use serde_json::Value as Json;

use crate::output::decode_utf8;

/// Sizes are estimates, so memory has grown only if the increase exceeds this percentage.
const MAX_SIZE_ERROR_PERCENT: i64 = 10;

pub struct Baseline {
    json: Json,
    time: Millis,
    totals: Usage,
    shapes: Vec<BaselineShape>,
    /// If it omits shapes, the size that none of them exceeded.
    max_omitted_bytes: Option<i64>,
}

struct BaselineShape {
    pattern: String,
    db: i64,
    key_type: String,
    sample: Vec<u8>,
    usage: Usage,
}

/// Persistent keys and their memory, or a change in them.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Usage {
    pub persistent_count: i64,
    pub bytes: i64,
}

pub struct Comparison<'a> {
    pub baseline_time: Millis,
    pub elapsed_ms: Millis,
    pub growth: Usage,
    pub has_grown: bool,
    /// The shapes that changed, by descending growth in bytes.
    pub shapes: Vec<ShapeGrowth<'a>>,
    /// The largest keys that both reports list, each with its growth in bytes.
    pub largest_keys: Vec<(&'a LargeKey, i64)>,
}

pub struct ShapeGrowth<'a> {
    pub shape: &'a Shape,
    pub growth: Usage,
    pub is_new_shape: bool,
}

impl Baseline {
    pub fn read_file(path: &Path) -> Result<Self> {
        let format_error_context = || format!("cannot read the baseline {}", path.display());
        let bytes = std::fs::read(path).with_context(format_error_context)?;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let json: Json = serde_json::from_slice(bytes)
            .with_context(|| format!("{}: it is not UTF-8 JSON", format_error_context()))?;
        // The reports of release 0.2.0 have no `time`.
        let modification_time = std::fs::metadata(path).and_then(|metadata| metadata.modified());
        let file_time =
            modification_time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let time = get_count(&json["time"]).or(file_time.map(|time| time.as_millis() as Millis));
        (time.and_then(|time| Self::from_json(json, time))).with_context(|| {
            format!("{}: it is not the output of safestr audit --json", format_error_context())
        })
    }

    fn from_json(json: Json, time: Millis) -> Option<Self> {
        let (unruled_shapes, rules) = (json["unruled"].as_array()?, json["rules"].as_array()?);
        let previews = rules.iter().flat_map(|rule| rule["shapes"].as_array()).flatten();
        let shapes =
            unruled_shapes.iter().chain(previews).map(parse_shape).collect::<Option<Vec<_>>>()?;
        let max_omitted_bytes = match get_count(&json["more-unruled"])? {
            _ if rules.iter().any(|rule| rule["more-shapes"] != 0) => Some(i64::MAX),
            0 => None,
            _ => get_count(&unruled_shapes.last()?["bytes"]),
        };
        let totals = Usage {
            persistent_count: get_count(&json["persistent"])?,
            bytes: get_count(&json["persistent-bytes"])?,
        };
        Some(Self { json, time, totals, shapes, max_omitted_bytes })
    }

    /// `None` for a report on snapshots, or of release 0.2.0.
    pub fn get_address(&self) -> Option<&str> {
        self.json["address"].as_str()
    }

    pub fn compare_with_report<'a>(&self, report: &'a Report) -> Result<Comparison<'a>> {
        let scope = [
            ("match", Json::from(report.match_pattern.as_deref().map(decode_utf8))),
            ("db", report.db_filter.into()),
        ];
        for (name, value) in scope {
            let baseline_value = self.json.get(name).unwrap_or(&value);
            let format_option = |value: &Json| match value {
                Json::Null => format!("no --{name}"),
                _ => format!("--{name} {value}"),
            };
            let [baseline_option, option] = [baseline_value, &value].map(format_option);
            ensure!(
                baseline_option == option,
                "the baseline has {baseline_option}, and this audit has {option}"
            );
        }
        ensure!(self.time <= report.time, "the baseline is more recent than this audit");

        let totals = Usage {
            persistent_count: report.persistent_count as i64,
            bytes: report.persistent_bytes as i64,
        };
        let growth = totals.subtract_usage(self.totals);
        let find_growth = |key: &'a LargeKey| {
            let name = decode_utf8(&key.key);
            let mut old_keys = self.json["largest"].as_array()?.iter();
            let old_key =
                old_keys.find(|old_key| old_key["key"] == name && old_key["db"] == key.db)?;
            Some((key, key.bytes as i64 - get_count(&old_key["bytes"])?))
        };
        Ok(Comparison {
            baseline_time: self.time,
            elapsed_ms: report.time - self.time,
            growth,
            has_grown: growth.persistent_count > 0
                || growth.bytes > self.totals.bytes / 100 * MAX_SIZE_ERROR_PERCENT,
            shapes: self.compare_shapes(report),
            largest_keys: report.largest_keys.iter().filter_map(find_growth).collect(),
        })
    }

    fn compare_shapes<'a>(&self, report: &'a Report) -> Vec<ShapeGrowth<'a>> {
        let mut rows: Vec<ShapeGrowth> = Vec::new();
        for shape in report.iter_persistent_shapes() {
            // Rules divide a shape into several rows.
            let is_same_shape = |other_shape: &Shape| {
                (&other_shape.pattern, other_shape.db, other_shape.key_type)
                    == (&shape.pattern, shape.db, shape.key_type)
            };
            let usage = Usage {
                persistent_count: shape.persistent_count as i64,
                bytes: shape.bytes as i64,
            };
            match rows.iter_mut().find(|row| is_same_shape(row.shape)) {
                Some(row) => row.growth = row.growth.add_usage(usage),
                None => rows.push(ShapeGrowth { shape, growth: usage, is_new_shape: true }),
            }
        }
        // A shape's pattern depends on the other keys, so it can differ between two reports.
        let globs: Vec<_> =
            rows.iter().map(|row| Glob::new(row.shape.pattern.as_bytes())).collect();
        for old_shape in &self.shapes {
            let candidates = rows.iter_mut().zip(&globs).filter(|(row, glob)| {
                let shape = row.shape;
                (i64::from(shape.db), shape.key_type.name()) == (old_shape.db, &old_shape.key_type)
                    && (shape.pattern == old_shape.pattern
                        || shape.pattern != "*" && glob.matches(&old_shape.sample))
            });
            let best_match = candidates.max_by_key(|(row, glob)| {
                (row.shape.pattern == old_shape.pattern, glob.count_literal_bytes())
            });
            if let Some((row, _)) = best_match {
                (row.growth, row.is_new_shape) =
                    (row.growth.subtract_usage(old_shape.usage), false);
            }
        }
        rows.retain(|row| {
            let may_be_omitted_shape =
                row.is_new_shape && self.max_omitted_bytes >= Some(row.growth.bytes);
            row.growth != Usage::default() && !may_be_omitted_shape
        });
        rows.sort_by_key(|row| (Reverse(row.growth.bytes), row.shape.advice != Advice::Leak));
        rows
    }
}

impl Comparison<'_> {
    pub fn scale_to_day(&self, growth: i64) -> i64 {
        (growth as f64 * DAY as f64 / self.elapsed_ms.max(1) as f64).round() as i64
    }
}

impl Usage {
    fn add_usage(self, other_usage: Self) -> Self {
        Self {
            persistent_count: self.persistent_count.saturating_add(other_usage.persistent_count),
            bytes: self.bytes.saturating_add(other_usage.bytes),
        }
    }

    fn subtract_usage(self, other_usage: Self) -> Self {
        self.add_usage(Self {
            persistent_count: -other_usage.persistent_count,
            bytes: -other_usage.bytes,
        })
    }
}

fn get_count(value: &Json) -> Option<i64> {
    value.as_i64().filter(|&count| count >= 0)
}

fn parse_shape(json: &Json) -> Option<BaselineShape> {
    // The JSON has `\xHH` for bytes that are not UTF-8, which a glob without wildcards decodes.
    let sample = json["sample"].as_str()?.replace(['*', '?', '['], "_");
    Some(BaselineShape {
        pattern: json["pattern"].as_str()?.into(),
        db: json["db"].as_i64()?,
        key_type: json["types"].as_str()?.into(),
        sample: Glob::new(sample.as_bytes()).get_prefix(),
        usage: Usage {
            persistent_count: get_count(&json["persistent"])?,
            bytes: get_count(&json["bytes"])?,
        },
    })
}
