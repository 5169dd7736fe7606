//! Durations in policy text.

use std::fmt;

use crate::types::Millis;

pub const SECOND: Millis = 1_000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;
/// 100 years, which is far below any overflow.
const MAX_DURATION_MS: Millis = 36_500 * DAY;

/// Parses a whole number of milliseconds, up to [`MAX_DURATION_MS`]. A bare number is seconds.
pub fn parse_duration(token: &[u8]) -> Option<Millis> {
    // In lower case, because humantime reads `30M` as months.
    let mut text = str::from_utf8(token).ok()?.to_ascii_lowercase();
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        text.push('s');
    }
    let duration = humantime::parse_duration(&text).ok()?;
    let millis = Millis::try_from(duration.as_millis()).ok()?;
    (millis <= MAX_DURATION_MS && duration.subsec_nanos() % 1_000_000 == 0).then_some(millis)
}

/// Formats a duration as one token that [`parse_duration`] accepts, such as `1h30m`.
pub struct DurationText(pub Millis);

impl fmt::Display for DurationText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        let mut remaining_ms = self.0;
        for (unit_ms, unit) in [(DAY, "d"), (HOUR, "h"), (MINUTE, "m"), (SECOND, "s"), (1, "ms")] {
            if remaining_ms >= unit_ms {
                write!(f, "{}{unit}", remaining_ms / unit_ms)?;
                remaining_ms %= unit_ms;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_and_formats_common_durations() {
        let cases = [("500ms", 500), ("90", 90_000), ("30M", 30 * MINUTE), ("1h30m", 90 * MINUTE)];
        for (text, millis) in cases.into_iter().chain([("2weeks", 14 * DAY), ("0", 0)]) {
            assert_eq!(parse_duration(text.as_bytes()), Some(millis), "{text}");
            assert_eq!(parse_duration(DurationText(millis).to_string().as_bytes()), Some(millis));
        }
        for invalid_text in ["", "-1", "1h30", "soon", "1500us", "101y", "99999999999999999999"] {
            assert_eq!(parse_duration(invalid_text.as_bytes()), None, "{invalid_text}");
        }
    }
}
