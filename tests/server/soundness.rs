//! Safe code cannot misuse the wrapper of the module API: `tests/misuse` must not compile.

use safestr_testkit::{create_cargo_command, get_project_path};

#[test]
fn misuse_of_the_host_api_does_not_compile() {
    // Unlike `cargo rustc`, a wrapper lets cargo reuse the dependencies of the test build. Cargo
    // still rebuilds the workspace's own crates, which is faster without optimization.
    let arguments = "build --quiet --workspace --exclude safestr-testkit --lib \
        --message-format short --config profile.dev.package.safestr-core.opt-level=0";
    let wrapper_path = get_project_path("tests/server/rustc_with_misuse.sh");
    let output = create_cargo_command(arguments)
        .env("RUSTC_WORKSPACE_WRAPPER", wrapper_path)
        .output()
        .unwrap();
    let compiler_output = String::from_utf8(output.stderr).unwrap();
    let lines = include_str!("../misuse/attempts.rs").lines().zip(1..);
    let expected_errors: Vec<_> = lines
        .filter_map(|(line, line_number)| Some((line_number, line.split_once("// error ")?.1)))
        .collect();
    assert_eq!(expected_errors.len(), 5);
    for (line_number, error_code) in expected_errors {
        let is_expected_error = |line: &str| {
            line.contains(&format!("attempts.rs:{line_number}:")) && line.contains(error_code)
        };
        assert!(
            compiler_output.lines().any(is_expected_error),
            "line {line_number} must give {error_code}:\n{compiler_output}"
        );
    }
}
