//! Any text either gives a printable one-line error, or rules that survive a render round trip.
#![no_main]

use safestr_core::policy::Policy;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match Policy::from_text(input) {
        Err(error) => assert!(error.to_string().bytes().all(|byte| (b' '..=b'~').contains(&byte))),
        Ok(policy) => {
            assert_eq!(Policy::from_text(&policy.render_text()).unwrap().digest(), policy.digest());
            for key in input.split(|&byte| byte == b' ') {
                let any_matches =
                    policy.rules().any(|rule| rule.applies_in_db(0) && rule.glob.matches(key));
                assert_eq!(policy.find_rule(0, key).is_some(), any_matches);
            }
        }
    }
});
