//! Finds the date or Unix time in a key name.

use std::ops::RangeInclusive;

use crate::audit::thresholds::*;
use crate::policy::duration::{DAY, HOUR, MINUTE, SECOND};
use crate::types::Millis;

/// When the time window in a name is, relative to the audit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WindowPosition {
    Past,
    Current,
    Future,
}

/// Uses the first number in `name` that is a plausible date or time.
pub fn find_window_position(name: &[u8], now: Millis) -> Option<WindowPosition> {
    let mut follows_number = false;
    for offset in 0..name.len().min(NAME_HEAD_LEN) {
        if !name[offset].is_ascii_digit() || offset > 0 && name[offset - 1].is_ascii_alphanumeric()
        {
            continue;
        }
        let text = &name[offset..];
        let window = parse_date(text).or_else(|| parse_unix_time(text, now, follows_number));
        let plausible_starts = now - MAX_WINDOW_AGE_MS..now + MAX_WINDOW_LEAD_MS;
        if let Some(window) = window.filter(|window| plausible_starts.contains(window.start())) {
            return Some(match window {
                _ if *window.end() < now => WindowPosition::Past,
                _ if *window.start() > now + TIME_ZONE_MARGIN_MS => WindowPosition::Future,
                _ => WindowPosition::Current,
            });
        }
        follows_number = true;
    }
    None
}

/// Splits `text` after its leading digits. Returns `None` if they are a part of a random token.
fn split_digits(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let len = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let is_token = text.get(len).is_some_and(|byte| byte.is_ascii_alphabetic() && *byte != b'T');
    (len > 0 && !is_token).then(|| text.split_at(len))
}

fn parse_number(digits: &[u8]) -> Option<i64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Parses `2024-01` and `2024-01-31` with any separator, and `202401` up to `20240131235959`.
fn parse_date(text: &[u8]) -> Option<RangeInclusive<Millis>> {
    let (digits, remainder) = split_digits(text)?;
    let (month, day) = match (digits.len(), remainder) {
        (4, [separator, remainder @ ..]) if separator.is_ascii_punctuation() => {
            let (month, remainder) =
                split_digits(remainder).filter(|(month, _)| month.len() == 2)?;
            let day = remainder.strip_prefix(&[*separator]).and_then(split_digits);
            (month, day.map(|(day, _)| day).filter(|day| day.len() == 2))
        }
        (6 | 8 | 10 | 12 | 14, _) => (&digits[4..6], digits.get(6..8)),
        _ => return None,
    };
    let (year, month) = (parse_number(&digits[..4])?, parse_number(month)?);
    let (first_day, day_count) = day.map_or(Some((1, 31)), |day| Some((parse_number(day)?, 1)))?;
    if !(1..=12).contains(&month) || !(1..=31).contains(&first_day) || !(2000..2100).contains(&year)
    {
        return None;
    }
    // In a year that starts in March, the leap day is the last.
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let days_since_2000_03_01 = (year - 2000) * 1461 / 4 + (153 * month + 2) / 5 + first_day - 1;
    let start = (days_since_2000_03_01 + 11_017) * DAY;
    Some(start..=start + day_count * DAY + TIME_ZONE_MARGIN_MS)
}

/// A count of minutes or hours resembles an id, so it is accepted only if it `follows_number`.
fn parse_unix_time(
    text: &[u8],
    now: Millis,
    follows_number: bool,
) -> Option<RangeInclusive<Millis>> {
    let number = parse_number(split_digits(text)?.0)?;
    let units = &[1, SECOND, MINUTE, HOUR][..if follows_number { 4 } else { 2 }];
    let mut times = units.iter().filter_map(|&unit| number.checked_mul(unit));
    let start = times.find(|&time| time >= now - MAX_WINDOW_AGE_MS)?;
    Some(start..=start.checked_add(UNIX_TIME_WINDOW_MS)?)
}

#[cfg(test)]
mod tests {
    use super::WindowPosition::*;
    use super::*;

    #[test]
    fn dates_and_unix_times_are_compared_with_the_time_of_the_audit() {
        // 2024-03-10T12:00:00Z
        let now = 1_710_072_000 * SECOND;
        for (name, expected) in [
            ("q:7:2024-03-08", Some(Past)),
            ("q:2024/03/10:7", Some(Current)),
            ("q:2024-03-12T10:00", Some(Future)),
            ("q:2024-01", Some(Past)),
            ("q:202403", Some(Current)),
            ("q:2024022923", Some(Past)),
            ("q:1709000000", Some(Past)),
            ("q:1710071999000", Some(Current)),
            ("q:1720000000", Some(Future)),
            ("q:10.0.0.1:28400000", Some(Past)),
            ("q:28400000", None),
            ("q:2024", None),
            ("q:2024-13-01", None),
            ("q:20240101ab", None),
            ("q:f1709000000", None),
            ("q:99999999999999999999", None),
        ] {
            assert_eq!(find_window_position(name.as_bytes(), now), expected, "{name}");
        }
    }
}
