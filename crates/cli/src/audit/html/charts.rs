//! The page's bar charts, which need no script and no image.

use maud::{Markup, html};
use safestr_core::audit::format::{format_count, format_size};
use safestr_core::audit::{Advice, Histogram, Report};

/// A label, its value as text, and the class and size of each segment of its bar.
type ChartRow<'a> = (&'a str, String, Vec<(&'a str, u64)>);

pub fn render_memory_chart(report: &Report) -> Markup {
    let rows_by_advice = Advice::ALL
        .map(|advice| (advice.as_str(), advice.as_str(), report.sum_by_advice(advice).bytes));
    let exempt_bytes =
        report.persistent_bytes.saturating_sub(rows_by_advice.iter().map(|row| row.2).sum());
    let has_exempt_keys =
        report.iter_persistent_shapes().map(|shape| shape.persistent_count).sum::<u64>()
            < report.persistent_count;
    let rows = (rows_by_advice.into_iter())
        .chain(has_exempt_keys.then_some(("exempt", "keep", exempt_bytes)))
        .chain([("with a TTL", "expiring", report.expiring_bytes)])
        .chain(report.server.other_bytes.map(|bytes| ("not in keys", "other", bytes)));
    let rows =
        rows.map(|(label, css_class, bytes)| (label, format_size(bytes), vec![(css_class, bytes)]));
    html! { section { h2 { "Memory by advice" } (render_chart(["Advice", "Memory"], rows.collect())) } }
}

pub fn render_idle_chart(report: &Report) -> Markup {
    let histograms = Advice::ALL.map(|advice| {
        let shapes = report.iter_persistent_shapes().filter(|shape| shape.advice == advice);
        let mut total_histogram = Histogram::default();
        shapes
            .flat_map(|shape| &shape.idle_histogram)
            .for_each(|histogram| total_histogram.add_histogram(histogram));
        total_histogram.iter().collect::<Vec<_>>()
    });
    let rows = histograms[0].iter().enumerate().map(|(index, &(label, _))| {
        let counts = histograms.iter().map(|buckets| buckets[index].1);
        let segments = Advice::ALL.into_iter().map(Advice::as_str).zip(counts.clone());
        (label, format_count(counts.sum()), segments.collect())
    });
    html! {
        section {
            h2 { "Idle time of keys without a TTL" }
            @if histograms.iter().flatten().any(|&(_, key_count)| key_count > 0) {
                (render_chart(["Idle", "Keys"], rows.collect()))
            } @else {
                p { "No idle times are available." }
            }
        }
    }
}

pub fn render_ttl_chart(report: &Report) -> Markup {
    let buckets = report.histogram.iter().map(|(label, key_count)| (label, "expiring", key_count));
    let rows = [("none", "other", report.persistent_count)].into_iter().chain(buckets);
    let rows = rows.map(|(label, css_class, key_count)| {
        (label, format_count(key_count), vec![(css_class, key_count)])
    });
    html! { h2 { "Time left to live" } (render_chart(["TTL", "Keys"], rows.collect())) }
}

fn render_chart([label_heading, value_heading]: [&str; 2], rows: Vec<ChartRow>) -> Markup {
    let totals = rows.iter().map(|(_, _, segments)| segments.iter().map(|(_, value)| value).sum());
    let max_value = totals.max().unwrap_or(0);
    html! {
        table.chart {
            tr { th { (label_heading) } th.number { (value_heading) } th {} }
            @for (label, value, segments) in &rows {
                tr { td { (label) } td.number { (value) } td.wide { (render_bar(segments, max_value)) } }
            }
        }
    }
}

pub fn render_bar(segments: &[(&str, u64)], max_value: u64) -> Markup {
    html! {
        div.bar {
            @for &(css_class, value) in segments.iter().filter(|(_, value)| *value > 0) {
                i.(css_class) style=(format!("width:{:.1}%", 100.0 * value as f64 / max_value.max(1) as f64)) {}
            }
        }
    }
}
