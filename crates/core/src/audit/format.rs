//! Formats values for the text report and for `why`.

use std::time::{Duration, UNIX_EPOCH};

use crate::policy::duration::{DAY, DurationText, HOUR, MINUTE, SECOND};
use crate::types::Millis;

/// The end of the year 9999, after which RFC 3339 has no format.
const MAX_TIME: Millis = 253_402_300_799_000;

/// Rounds to the largest unit that fits twice, as in `30m`. `None` is `-`.
pub fn format_duration(millis: Option<Millis>) -> String {
    let Some(millis) = millis else { return "-".into() };
    let unit = [DAY, HOUR, MINUTE].into_iter().find(|&unit| millis >= 2 * unit).unwrap_or(SECOND);
    DurationText(millis.saturating_add(unit / 2) / unit * unit).to_string()
}

/// Formats a Unix time, as in `2026-01-31 12:00 UTC`.
pub fn format_time(time: Millis) -> String {
    let time = UNIX_EPOCH + Duration::from_millis(time.clamp(0, MAX_TIME) as u64);
    let text = humantime::format_rfc3339_seconds(time).to_string();
    format!("{} {} UTC", &text[..10], &text[11..16])
}

/// As in `12,345`.
pub fn format_count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// As in `1.5 MiB`.
pub fn format_size(bytes: u64) -> String {
    let exponent = bytes.checked_ilog(1024).unwrap_or(0).min(4);
    let (unit, precision) = (["B", "KiB", "MiB", "GiB", "TiB"][exponent as usize], exponent.min(1));
    format!("{:.*} {unit}", precision as usize, bytes as f64 / 1024f64.powi(exponent as i32))
}

/// Shortens ASCII `text` to `width` by removing its middle, since names tend to differ at the ends.
pub(super) fn truncate_middle(text: &str, width: usize) -> String {
    if text.len() <= width {
        return text.into();
    }
    let head_len = (width - 3) / 2;
    format!("{}...{}", &text[..head_len], &text[text.len() - (width - 3 - head_len)..])
}
