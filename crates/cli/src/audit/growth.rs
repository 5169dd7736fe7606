//! Formats the comparison with a baseline, for the text report and the page.

use safestr_core::audit::format::{format_count, format_duration, format_size};
use safestr_core::audit::{LargeKey, Report, TextLayout};
use safestr_core::policy::rule::escape_bytes;

use super::baseline::Comparison;

const DEFAULT_ROW_COUNT: usize = 5;

impl Comparison<'_> {
    pub fn format_summary(&self) -> String {
        format!(
            "Since the baseline, {} earlier: {} keys without a TTL and {}, or {} keys and {} a day.",
            format_duration(Some(self.elapsed_ms)),
            format_change(self.growth.persistent_count, format_count),
            format_change(self.growth.bytes, format_size),
            format_change(self.scale_to_day(self.growth.persistent_count), format_count),
            self.format_daily_size(self.growth.bytes),
        )
    }

    /// Each row has a shape's label, db and type, its growth in keys, its growth a day in keys and
    /// in memory, and its advice. Also returns the number of omitted rows.
    pub fn format_shape_rows(&self, report: &Report) -> (Vec<[String; 7]>, u64) {
        let (rows, omitted_count) = report.limit_rows(&self.shapes, DEFAULT_ROW_COUNT);
        let rows = rows.iter().map(|row| {
            [
                row.shape.label.clone(),
                row.shape.db.to_string(),
                row.shape.key_type.name().into(),
                format_change(row.growth.persistent_count, format_count),
                format_change(self.scale_to_day(row.growth.persistent_count), format_count),
                self.format_daily_size(row.growth.bytes),
                format!(
                    "{}{}",
                    row.shape.advice.as_str(),
                    if row.is_new_shape { ", new" } else { "" }
                ),
            ]
        });
        (rows.collect(), omitted_count)
    }

    /// Each row has the name and size of a key that changed, and its growth a day.
    pub fn format_key_rows(&self, format_name: fn(&LargeKey) -> String) -> Vec<[String; 3]> {
        let keys = self.largest_keys.iter().filter(|(_, growth)| *growth != 0);
        keys.map(|&(key, growth)| {
            [format_name(key), format_size(key.bytes), self.format_daily_size(growth)]
        })
        .collect()
    }

    pub fn to_lines(&self, report: &Report) -> Vec<String> {
        let mut layout = TextLayout { lines: vec![String::new()] };
        layout.write_paragraph(&self.format_summary());
        let (rows, omitted_count) = self.format_shape_rows(report);
        let headings = ["Growth", ">db", "type", ">no-ttl", ">keys/day", ">memory/day", "advice"];
        layout.write_table(headings, rows.into_iter());
        if omitted_count > 0 {
            layout
                .lines
                .push(format!("and {} more shapes; --top lists more", format_count(omitted_count)));
        }
        let rows = self.format_key_rows(|key| escape_bytes(&key.key));
        layout.write_table(
            ["Growth of the largest keys", ">memory", ">memory/day"],
            rows.into_iter(),
        );
        layout.lines
    }

    fn format_daily_size(&self, growth: i64) -> String {
        format_change(self.scale_to_day(growth), format_size)
    }
}

fn format_change(change: i64, format_magnitude: fn(u64) -> String) -> String {
    format!("{}{}", if change < 0 { '-' } else { '+' }, format_magnitude(change.unsigned_abs()))
}
