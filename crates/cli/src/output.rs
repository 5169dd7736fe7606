//! The tool's output and exit statuses.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use safestr_core::audit::format::format_count;
use safestr_core::policy::rule::{Rule, escape_bytes};

#[derive(Clone, Copy)]
pub enum ExitStatus {
    Success = 0,
    /// The command completed, and found an invalid file, a node that differs, or a `--fail-on` condition.
    Mismatch = 1,
    Error = 2,
    Interrupted = 130,
}

/// Writes to standard output. A closed pipe, as after `head`, is not an error.
pub fn print_line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

pub fn print_warning(text: impl Display) {
    print_error(&format!("safestr: {text}"));
}

/// Writes to standard error. A usage or file error may quote a URL that was passed as the wrong
/// argument, so passwords in the arguments are masked.
pub fn print_error(text: &str) {
    let arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
    // A failure to write to standard error cannot be reported.
    _ = writeln!(io::stderr(), "{}", mask_arguments(text, arguments).trim_end());
}

/// Masks the password wherever `text` quotes one of `arguments`. A key pattern and the path of an
/// existing file are never treated as URLs.
fn mask_arguments(text: &str, arguments: impl Iterator<Item = String>) -> String {
    let (mut text, mut previous_argument) = (text.to_string(), String::new());
    for argument in arguments {
        let inline_option = argument.split_once('=').filter(|_| argument.starts_with("--"));
        let (option, value) = inline_option.unwrap_or((&previous_argument, &argument));
        if option != "--match" && !Path::new(value).exists() {
            text = text.replace(value, &mask_password(value));
        }
        previous_argument = argument;
    }
    text
}

/// Masks the user information and the password parameter of a URL, even of a mistyped one.
fn mask_password(url: &str) -> String {
    let lowercase_url = url.to_ascii_lowercase();
    let find_value = |label: &str| Some(lowercase_url.find(label)? + label.len());
    let parameter_offset = ["pass=", "password="].into_iter().filter_map(find_value).min();
    // Without a colon anywhere, it is more likely the name of a file.
    let at_sign_offset = url.rfind('@').filter(|_| url.contains(':'));
    let visible_end_offset = parameter_offset.unwrap_or(url.len());
    let suffix = if parameter_offset.is_some() { "***" } else { "" };
    let Some(at_sign_offset) = at_sign_offset else {
        return format!("{}{suffix}", &url[..visible_end_offset]);
    };
    let scheme_end = url[..at_sign_offset.min(visible_end_offset)]
        .find("://")
        .map_or(0, |separator_offset| separator_offset + 3);
    // An @ within the parameter's value leaves no part that is known to be the host.
    let host = url.get(at_sign_offset..visible_end_offset).map(|host| format!("{host}{suffix}"));
    format!("{}***{}", &url[..scheme_end], host.unwrap_or_default())
}

/// Keeps valid UTF-8, and writes any other byte as `\xHH`.
pub fn decode_utf8(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.map(|chunk| chunk.valid().to_string() + &escape_bytes(chunk.invalid())).collect()
}

/// Formats a line of a rules file. The parser rejects ASCII control characters in a pattern.
pub fn format_rule(rule: &Rule) -> String {
    format!("{} {}", decode_utf8(&rule.pattern), rule.settings)
}

pub fn format_quantity(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_count(count), if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_the_password_of_a_url() {
        for (argument, expected) in [
            ("redis://ann:p@ss@host:1", "redis://***@host:1"),
            ("redis://pw@host", "redis://***@host"),
            ("ann:pw@host", "***@host"),
            ("unix:///s?pass=pw", "unix:///s?pass=***"),
            ("pw@host:1", "***@host:1"),
            ("host:1,Password=pw,ssl=true", "host:1,Password=***"),
            ("redis://host?password=pw", "redis://host?password=***"),
            ("redis://ann:pw@host?pass=pw", "redis://***@host?pass=***"),
            ("redis://host?password=p@w", "redis://***"),
            ("backup@2.rdb", "backup@2.rdb"),
        ] {
            assert_eq!(mask_password(argument), expected);
        }
    }

    #[test]
    fn only_an_argument_that_may_be_a_url_is_masked() {
        for (arguments, text, expected) in [
            ("--match otp:*@example.com", "otp:*@example.com", "otp:*@example.com"),
            ("--match=reset:password=*", "reset:password=*", "reset:password=*"),
            ("redis://ann@host --match to:ann@*", "to:ann@*", "to:ann@*"),
            ("--match a* redis://:pw@host", "'redis://:pw@host'", "'redis://***@host'"),
            ("--timeout=ann:pw@host", "value 'ann:pw@host'", "value '***@host'"),
        ] {
            assert_eq!(mask_arguments(text, arguments.split(' ').map(String::from)), expected);
        }
    }
}
