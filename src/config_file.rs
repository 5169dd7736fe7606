//! Reads the config files and command line that determine the server's rules after a restart.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Ends a cycle of `include` directives.
const MAX_INCLUDE_DEPTH: usize = 8;

pub struct LoadModule {
    pub path: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    /// Only these lines are replaced by `CONFIG REWRITE`.
    pub is_in_main_file: bool,
}

#[derive(Default)]
pub struct ServerConfig {
    pub modules: Vec<LoadModule>,
    /// The value of the last `safestr.policy` directive.
    pub policy_setting: Option<Vec<u8>>,
    /// Each file that was read.
    pub paths: Vec<PathBuf>,
    /// An included file that could not be found.
    pub missing_include: Option<Vec<u8>>,
}

impl ServerConfig {
    /// `command_line` has the server's arguments, without the program's name.
    pub fn read(config_file: &Path, command_line: &[Vec<u8>]) -> Self {
        let mut config = Self::default();
        config.read_file(config_file, 0);
        for option in command_line.chunk_by(|_, next_argument| !next_argument.starts_with(b"--")) {
            // One argument may hold both the name and the value.
            if let Some(name) = option[0].strip_prefix(b"--") {
                config.add_directive(&[&split_arguments(name), &option[1..]].concat(), 1);
            }
        }
        config
    }

    fn read_file(&mut self, path: &Path, depth: usize) {
        self.paths.push(path.into());
        let contents = fs::read(path).unwrap_or_default();
        let lines = contents.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        for line in lines.filter(|line| !line.starts_with(b"#")) {
            self.add_directive(&split_arguments(line), depth);
        }
    }

    fn add_directive(&mut self, tokens: &[Vec<u8>], depth: usize) {
        let [directive, first_argument, remaining_arguments @ ..] = tokens else { return };
        match &directive.to_ascii_lowercase()[..] {
            b"safestr.policy" => self.policy_setting = Some(tokens[1..].join(&b' ')),
            b"loadmodule" => self.modules.push(LoadModule {
                path: first_argument.clone(),
                arguments: remaining_arguments.to_vec(),
                is_in_main_file: depth == 0,
            }),
            b"include" if depth < MAX_INCLUDE_DEPTH => {
                let paths = self.find_included_files(first_argument);
                if paths.is_empty() && !first_argument.iter().any(|byte| b"*?[".contains(byte)) {
                    self.missing_include = Some(first_argument.clone());
                }
                paths.iter().for_each(|path| self.read_file(path, depth + 1));
            }
            _ => {}
        }
    }

    /// A relative path is resolved against the server's working directory at that line: its `dir`,
    /// or its startup directory, which can only be guessed.
    fn find_included_files(&self, pattern: &[u8]) -> Vec<PathBuf> {
        let start_directories =
            [std::env::var_os("PWD").map(PathBuf::from), self.paths[0].parent().map(PathBuf::from)];
        let find_files = |directory: PathBuf| -> Vec<_> {
            let pattern = directory.join(OsStr::from_bytes(pattern));
            glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
        };
        let directories =
            [PathBuf::new()].into_iter().chain(start_directories.into_iter().flatten());
        directories.map(find_files).find(|paths| !paths.is_empty()).unwrap_or_default()
    }
}

/// Splits a line as the server does. Double quotes take C escapes, and single quotes only `\'`.
fn split_arguments(mut line: &[u8]) -> Vec<Vec<u8>> {
    let (mut tokens, mut token, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    let parse_hex = |digits: [u8; 2]| u8::from_str_radix(str::from_utf8(&digits).ok()?, 16).ok();
    while let Some(&first_byte) = line.first() {
        let (byte, len) = match (quote, line) {
            (Some(b'"'), &[b'\\', b'x', high_digit, low_digit, ..])
                if parse_hex([high_digit, low_digit]).is_some() =>
            {
                (parse_hex([high_digit, low_digit]), 4)
            }
            (Some(b'"'), &[b'\\', escaped_byte, ..]) => {
                let index =
                    b"nrtba".iter().position(|&escape_letter| escape_letter == escaped_byte);
                (Some(index.map_or(escaped_byte, |index| b"\n\r\t\x08\x07"[index])), 2)
            }
            (Some(b'\''), [b'\\', b'\'', ..]) => (Some(b'\''), 2),
            (None, [b'"' | b'\'', ..]) => (quote.replace(first_byte), 1),
            (Some(open_quote), _) if open_quote == first_byte => (quote.take().and(None), 1),
            _ => (Some(first_byte), 1),
        };
        line = &line[len..];
        match byte {
            Some(byte) if quote.is_none() && byte.is_ascii_whitespace() => {
                tokens.extend(token.take())
            }
            _ => token.get_or_insert_default().extend(byte),
        }
    }
    tokens.extend(token);
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_split_at_whitespace_outside_quotes() {
        let tokens = split_arguments(br#"a  "b \"\x41\\x42\n" '' 'c\'\d' e\f"#);
        assert_eq!(tokens, [&b"a"[..], b"b \"A\\x42\n", b"", br"c'\d", br"e\f"]);
    }
}
