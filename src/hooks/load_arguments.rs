//! The arguments of `loadmodule`: options of the form `name=value`, and then rules.

use safestr_core::policy::rule::Mode;

#[derive(Default)]
pub struct LoadArguments<'a> {
    pub direct_strings: Option<&'a [u8]>,
    pub journal_size: Option<&'a [u8]>,
    pub policy_file: Option<&'a [u8]>,
    pub rules: &'a [&'a [u8]],
}

impl<'a> LoadArguments<'a> {
    pub fn parse(arguments: &'a [&'a [u8]]) -> Self {
        let mut parsed_arguments = Self { rules: arguments, ..Self::default() };
        // An argument that is followed by a mode is a pattern, even if it looks like an option.
        while let [argument, remaining_arguments @ ..] = parsed_arguments.rules
            && remaining_arguments
                .first()
                .and_then(|next_argument| Mode::parse_name(next_argument))
                .is_none()
            && let Some(offset) = argument.iter().position(|&byte| byte == b'=')
        {
            let option = match &argument[..offset].to_ascii_lowercase()[..] {
                b"direct-strings" => &mut parsed_arguments.direct_strings,
                b"journal-size" => &mut parsed_arguments.journal_size,
                b"policy-file" => &mut parsed_arguments.policy_file,
                _ => break,
            };
            *option = Some(&argument[offset + 1..]);
            parsed_arguments.rules = remaining_arguments;
        }
        parsed_arguments
    }
}
