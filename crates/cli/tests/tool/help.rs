//! The `--help` texts, which list every flag.

use safestr_testkit::*;

use crate::harness::*;

const SUBCOMMAND_NAMES: [&str; 7] = ["audit", "sweep", "undo", "check", "diff", "apply", "status"];

#[test]
fn help_texts_match_the_golden_file() {
    let get_help_text = |arguments: &str| {
        let output = create_cli_command(&arguments.split(' ').collect::<Vec<_>>()).run();
        format!("> safestr {arguments}\n{}\n", output.assert_output(0, "…", "").stdout)
    };
    let actual = get_help_text("--help")
        + &SUBCOMMAND_NAMES.map(|command| get_help_text(&format!("{command} --help"))).concat();
    let path = get_project_path("crates/cli/tests/tool/golden/help.txt");
    assert_matches_golden(&path, &actual);
}

#[test]
fn each_command_has_an_example_in_its_help() {
    for command in SUBCOMMAND_NAMES {
        create_cli_command(&[command, "--help"]).run().assert_output(
            0,
            &format!("…Example…safestr {command} …"),
            "",
        );
    }
}
