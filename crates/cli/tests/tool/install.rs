//! Where `make install` puts the module.

use std::fs;

use std::process::Command;

use safestr_testkit::*;
use tempfile::TempDir;

/// Installs the binaries under test, and returns the `DESTDIR`.
fn run_make_install(variables: &[&str]) -> TempDir {
    let [target_directory, destination] = [(); 2].map(|()| TempDir::new().unwrap());
    let release_directory = target_directory.path().join("release");
    fs::create_dir(&release_directory).unwrap();
    fs::copy(get_module_path(ModuleBuild::Release), release_directory.join("libsafestr.so"))
        .unwrap();
    fs::copy(env!("CARGO_BIN_EXE_safestr"), release_directory.join("safestr")).unwrap();
    let output = Command::new("make")
        .current_dir(get_project_path(""))
        .args(["install", &format!("DESTDIR={}", destination.path().display())])
        .args(variables)
        // As under sudo, rustup's cargo is not in PATH, so nothing is built.
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("CARGO_TARGET_DIR", target_directory.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    destination
}

/// The path in the `loadmodule` line of the installed example, which must exist.
fn get_example_module_path(destination: &TempDir) -> String {
    let example_path = destination.path().join("usr/local/share/safestr/redis.conf.example");
    let config = fs::read_to_string(example_path).unwrap();
    let line = config.lines().find(|line| line.starts_with("loadmodule")).unwrap();
    let module_path = line.split(' ').nth(1).unwrap();
    assert!(destination.path().join(&module_path[1..]).is_file(), "{module_path}");
    module_path.into()
}

#[test]
fn default_installation_loads_under_debian_systemd_units() {
    let destination = run_make_install(&[]);
    // The units' ExecPaths are /usr/lib and /lib.
    assert_eq!(get_example_module_path(&destination), "/usr/lib/safestr/libsafestr.so");
    assert!(destination.path().join("usr/local/lib/safestr/libsafestr.so").is_file());
}

#[test]
fn explicit_prefix_contains_every_file() {
    let destination = run_make_install(&["PREFIX=/usr/local"]);
    assert_eq!(get_example_module_path(&destination), "/usr/local/lib/safestr/libsafestr.so");
    assert!(!destination.path().join("usr/lib").exists());
    for path in
        ["man/man1/safestr-sweep.1", "bash-completion/completions/safestr", "safestr/safestr.cron"]
    {
        assert!(destination.path().join("usr/local/share").join(path).is_file(), "{path}");
    }
}

/// Cron's default `PATH` is `/usr/bin:/bin`, and the default `PREFIX` is `/usr/local`.
#[test]
fn the_cron_example_has_the_default_prefix_in_its_path() {
    assert!(read_project_file("contrib/safestr.cron").contains("\nPATH=/usr/local/bin:"));
}
