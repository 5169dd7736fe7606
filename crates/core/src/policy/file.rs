//! The rules file, which the tool and the module's `policy-file` setting read.

use super::error::PolicyError;
use super::rule::Rule;
use super::text;

#[derive(Debug, thiserror::Error)]
#[error("{line}: {error}")]
pub struct PolicyFileError {
    pub line: usize,
    error: PolicyError,
}

pub fn parse_file(contents: &[u8]) -> Result<Vec<Rule>, PolicyFileError> {
    parse_utf8(contents).map_err(|error| PolicyFileError { line: find_error_line(contents), error })
}

/// Formats one rule per line, in UTF-8.
pub fn render_file<'a>(rules: impl Iterator<Item = &'a Rule>) -> String {
    let mut file = String::new();
    for rule in rules {
        for chunk in rule.pattern.utf8_chunks() {
            file += chunk.valid();
            // A backslash before a raw byte has no effect, but would escape that of `\xHH`.
            let backslash_count =
                chunk.valid().bytes().rev().take_while(|&byte| byte == b'\\').count();
            if backslash_count % 2 == 1 && !chunk.invalid().is_empty() {
                file.pop();
            }
            file.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
        }
        file += &format!(" {}\n", rule.settings);
    }
    file
}

/// In another encoding, a pattern with an accent would parse and then match no key.
fn parse_utf8(contents: &[u8]) -> Result<Vec<Rule>, PolicyError> {
    str::from_utf8(contents).map_err(|_| PolicyError::NotUtf8)?;
    text::parse_policy(contents)
}

/// The parser counts rules, not lines. No rule spans lines and parsing stops at the first error, so
/// the error is in the last line of the shortest prefix that does not parse.
fn find_error_line(contents: &[u8]) -> usize {
    let is_line_end = |&offset: &usize| match contents[offset] {
        b'\r' => contents.get(offset + 1) != Some(&b'\n'),
        byte => byte == b'\n',
    };
    let line_ends: Vec<_> = (0..contents.len()).filter(is_line_end).collect();
    1 + line_ends.partition_point(|&end| parse_utf8(&contents[..end]).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::compute_digest;

    #[test]
    fn an_error_has_its_line_number() {
        for (text, line) in [
            ("a* oops", 1),
            ("# one\n\na* audit; b* audit\nc* repair\nd* oops\n", 4),
            ("a* audit\r\n\r\nb* oops", 3),
            ("a* audit\rb* oops\r", 2),
            ("a* audit\nb* audit\na* exempt\n", 3),
        ] {
            assert_eq!(parse_file(text.as_bytes()).unwrap_err().line, line, "{text:?}");
        }
    }

    #[test]
    fn a_rendered_file_parses_as_the_same_rules() {
        let text = b"caf\xc3\xa9:* audit; \xac\xed* repair ttl 1h db 2; a\\\xff* audit; b\\\\\xff[\xfe-\xff] exempt";
        let rules = text::parse_policy(text).unwrap();
        let parsed_rules = parse_file(render_file(rules.iter()).as_bytes()).unwrap();
        assert_eq!(parsed_rules.len(), 4);
        assert_eq!(compute_digest(parsed_rules.iter()), compute_digest(rules.iter()));
    }
}
