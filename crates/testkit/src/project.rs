//! Paths of the project's files and of the programs under test, which are built on first use.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

#[derive(Clone, Copy)]
pub enum ModuleBuild {
    Release,
    FaultInjection,
}

/// `relative_path` is relative to the root of the workspace.
pub fn get_project_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(relative_path)
}

#[track_caller]
pub fn read_project_file(relative_path: &str) -> String {
    fs::read_to_string(get_project_path(relative_path)).expect(relative_path)
}

/// Cargo's target directory, in which the running executable is `<profile>/deps/<name>`.
pub fn get_target_directory() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(3).unwrap().into()
}

/// The server under test: `SAFESTR_SERVER`, or `redis-server` from the `PATH`.
pub fn get_server_path() -> PathBuf {
    env::var_os("SAFESTR_SERVER").unwrap_or("redis-server".into()).into()
}

/// The `redis-cli` in the directory of the server under test.
pub fn get_redis_cli_path() -> PathBuf {
    get_server_path().with_file_name("redis-cli")
}

/// A `cargo` command that runs in the workspace. `arguments` are separated by spaces.
pub fn create_cargo_command(arguments: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Build scripts that track these variables would otherwise run again.
    for (name, _) in env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_")) {
        cargo.env_remove(name);
    }
    cargo.args(arguments.split(' ')).current_dir(get_project_path(""));
    cargo
}

/// Builds the module, since `cargo test` builds no `cdylib`. `SAFESTR_MODULE` replaces the release
/// build.
pub fn get_module_path(build: ModuleBuild) -> &'static Path {
    static MODULE_PATHS: [OnceLock<PathBuf>; 2] = [OnceLock::new(), OnceLock::new()];
    MODULE_PATHS[build as usize].get_or_init(|| {
        let (option, profile_directory) = match (build, env::var_os("SAFESTR_MODULE")) {
            (ModuleBuild::Release, Some(path)) => return path.into(),
            (ModuleBuild::Release, None) => ("--release", "release"),
            (ModuleBuild::FaultInjection, _) => ("--features=fault-injection", "debug"),
        };
        // With `--workspace`, dependencies get the same features as in `make build`, so cargo
        // reuses them.
        let arguments =
            format!("build --quiet --workspace --exclude safestr-testkit --lib {option}");
        assert!(create_cargo_command(&arguments).status().unwrap().success(), "cargo {arguments}");
        get_target_directory().join(profile_directory).join("libsafestr.so")
    })
}

/// Compiles a C file of the project into a shared library, and returns the library's path.
pub fn build_c_library(relative_path: &str) -> PathBuf {
    let source_path = get_project_path(relative_path);
    let output_directory = get_target_directory().join("tmp");
    // Another test may be loading the library, so it is replaced atomically.
    let temporary_path =
        tempfile::NamedTempFile::new_in(&output_directory).unwrap().into_temp_path();
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-shared", "-fPIC", "-o"]).arg(&temporary_path).arg(&source_path);
    assert!(compiler.status().unwrap().success(), "cannot compile {relative_path}");
    let library_path = output_directory.join(source_path.file_name().unwrap()).with_extension("so");
    temporary_path.persist(&library_path).unwrap();
    library_path
}
