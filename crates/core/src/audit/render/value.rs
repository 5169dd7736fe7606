//! Renders a report as a tree of values, the source of both the RESP reply and the JSON output.

use crate::audit::report::{Advice, LargeKey, Report, RuleReport, Shape, SweepPreview};
use crate::audit::{histogram::Histogram, server::ServerReport, thresholds::*};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Nil,
    Integer(i64),
    /// Text, or a key name, which need not be UTF-8.
    Bytes(Vec<u8>),
    Array(Vec<Value>),
    Map(Fields),
}

type Fields = Vec<(&'static str, Value)>;

impl Report {
    pub fn to_value(&self) -> Value {
        let (unruled_shapes, omitted_unruled_count) =
            self.limit_rows(&self.unruled_shapes, MAX_UNRULED_SHAPES);
        let (expiring_shapes, _) = self.limit_rows(&self.expiring_shapes, MAX_EXPIRING_SHAPES);
        let rules = self.iter_previews().map(render_rule).map(Value::Map);
        let bytes_by_advice = Advice::ALL
            .map(|advice| (advice.as_str(), to_integer(self.sum_by_advice(advice).bytes)));
        Value::Map(vec![
            ("keys", to_integer(self.keys)),
            ("persistent", to_integer(self.persistent_count)),
            ("persistent-bytes", to_integer(self.persistent_bytes)),
            ("ttl-histogram", render_histogram(self.histogram)),
            ("rules", Value::Array(rules.collect())),
            ("unruled", to_array(unruled_shapes, render_shape)),
            ("more-unruled", to_integer(omitted_unruled_count)),
            ("expiring-bytes", to_integer(self.expiring_bytes)),
            ("expiring", to_array(expiring_shapes, render_shape)),
            ("largest", to_array(&self.largest_keys, render_large_key)),
            ("bytes-by-advice", Value::Map(bytes_by_advice.into())),
            ("server", render_server(&self.server)),
            ("time", to_integer(self.time)),
            ("match", self.match_pattern.as_ref().map_or(Value::Nil, to_bytes)),
            ("db", self.db_filter.map_or(Value::Nil, to_integer)),
        ])
    }
}

fn render_histogram(histogram: Histogram) -> Value {
    Value::Map(histogram.iter().map(|(label, count)| (label, to_integer(count))).collect())
}

fn render_server(ServerReport { info, other_bytes, notes }: &ServerReport) -> Value {
    Value::Map(vec![
        ("used-memory", info.used_memory.map_or(Value::Nil, to_integer)),
        ("maxmemory", info.maxmemory.map_or(Value::Nil, to_integer)),
        ("maxmemory-policy", info.maxmemory_policy.as_ref().map_or(Value::Nil, to_bytes)),
        ("other-bytes", other_bytes.map_or(Value::Nil, to_integer)),
        ("notes", Value::Array(notes.iter().map(to_bytes).collect())),
    ])
}

fn render_rule((report, previews, omitted_count): (&RuleReport, &[SweepPreview], u64)) -> Fields {
    vec![
        ("pattern", to_bytes(&report.rule.pattern)),
        ("keys", to_integer(report.keys)),
        ("no-ttl", to_integer(report.no_ttl_count)),
        ("over-max", to_integer(report.over_max_count)),
        ("other-type", to_integer(report.other_type)),
        ("db", report.rule.settings.db.map_or(Value::Nil, to_integer)),
        ("bytes", to_integer(report.bytes)),
        ("expiring", to_integer(report.expiring_count)),
        ("shapes", to_array(previews, render_preview)),
        ("more-shapes", to_integer(omitted_count)),
    ]
}

fn render_preview(preview: &SweepPreview) -> Fields {
    let count_fields = vec![("changed", to_integer(preview.changed_count))];
    [render_summary(&preview.shape), count_fields, render_evidence(&preview.shape)].concat()
}

fn render_shape(shape: &Shape) -> Fields {
    [render_summary(shape), render_evidence(shape)].concat()
}

/// These fields come last, so that the others keep their positions in a RESP2 reply.
fn render_evidence(shape: &Shape) -> Fields {
    vec![
        (
            "evidence",
            Value::Array(shape.evidence.iter().map(|sign| to_bytes(sign.code())).collect()),
        ),
        ("idle-histogram", shape.idle_histogram.map_or(Value::Nil, render_histogram)),
        ("library", shape.library.map_or(Value::Nil, to_bytes)),
    ]
}

fn render_summary(shape: &Shape) -> Fields {
    vec![
        ("pattern", to_bytes(&shape.pattern)),
        ("persistent", to_integer(shape.persistent_count)),
        ("bytes", to_integer(shape.bytes)),
        ("types", to_bytes(shape.key_type.name())),
        ("db", to_integer(shape.db)),
        ("keys", to_integer(shape.keys)),
        ("expiring-bytes", to_integer(shape.expiring_bytes)),
        ("ttl", shape.ttl.map_or(Value::Nil, to_integer)),
        ("idle", shape.median_idle_seconds.map_or(Value::Nil, to_integer)),
        ("sample", to_bytes(&shape.sample)),
        ("advice", to_bytes(shape.advice.as_str())),
        ("why", to_bytes(&shape.reason)),
        ("rule", shape.rule.as_ref().map_or(Value::Nil, to_bytes)),
    ]
}

fn render_large_key(key: &LargeKey) -> Fields {
    vec![
        ("key", to_bytes(&key.key)),
        ("db", to_integer(key.db)),
        ("type", to_bytes(key.key_type.name())),
        ("bytes", to_integer(key.bytes)),
        ("length", key.length.map_or(Value::Nil, to_integer)),
        ("pttl", to_integer(key.ttl.unwrap_or(-1))),
    ]
}

fn to_array<T>(items: &[T], render_item: fn(&T) -> Fields) -> Value {
    Value::Array(items.iter().map(render_item).map(Value::Map).collect())
}

fn to_bytes(text: impl AsRef<[u8]>) -> Value {
    Value::Bytes(text.as_ref().to_vec())
}

fn to_integer(number: impl TryInto<i64>) -> Value {
    Value::Integer(number.try_into().unwrap_or(i64::MAX))
}
