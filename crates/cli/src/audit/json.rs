//! The report as JSON, with the fields of `SAFE.AUDIT` and the tool's notes.

use safestr_core::audit::Value;
use serde_json::{Value as Json, json};

use super::AuditOutput;
use super::baseline::{Comparison, ShapeGrowth, Usage};
use crate::output::decode_utf8;

pub fn render_document(output: &AuditOutput, comparison: Option<&Comparison>) -> Json {
    let mut json = convert_value(output.report.to_value());
    json["address"] = output.address.as_deref().into();
    json["notes"] = output
        .notes
        .iter()
        .map(ToString::to_string)
        .chain(output.report.server.notes.clone())
        .collect();
    if let Some(comparison) = comparison {
        json["baseline"] = render_comparison(comparison);
    }
    json
}

fn render_comparison(comparison: &Comparison) -> Json {
    let add_growth = |mut json: Json, growth: Usage| {
        for (name, value) in [("persistent", growth.persistent_count), ("bytes", growth.bytes)] {
            json[format!("{name}-growth")] = value.into();
            json[format!("{name}-per-day")] = comparison.scale_to_day(value).into();
        }
        json
    };
    let shapes = comparison.shapes.iter().map(|&ShapeGrowth { shape, growth, is_new_shape }| {
        let (key_type, advice) = (shape.key_type.name(), shape.advice.as_str());
        add_growth(json!({"pattern": shape.pattern, "db": shape.db, "types": key_type, "advice": advice, "new": is_new_shape}), growth)
    });
    let keys = comparison.largest_keys.iter().map(|&(key, growth)| {
        let (name, daily_growth) = (decode_utf8(&key.key), comparison.scale_to_day(growth));
        json!({"key": name, "db": key.db, "bytes-growth": growth, "bytes-per-day": daily_growth})
    });
    let mut json = add_growth(json!({"time": comparison.baseline_time}), comparison.growth);
    (json["shapes"], json["largest"]) = (shapes.collect(), keys.collect());
    json
}

fn convert_value(value: Value) -> Json {
    match value {
        Value::Nil => Json::Null,
        Value::Integer(number) => number.into(),
        Value::Bytes(bytes) => decode_utf8(&bytes).into(),
        Value::Array(items) => items.into_iter().map(convert_value).collect(),
        Value::Map(fields) => {
            fields.into_iter().map(|(name, value)| (name, convert_value(value))).collect()
        }
    }
}
