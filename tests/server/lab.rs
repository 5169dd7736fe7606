//! The lab's server, the answers that its transcript does not show, and `make lab`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::{fs, os::unix::fs::symlink};

use safestr_testkit::*;
use tempfile::TempDir;

use crate::docs;

pub const ADMIN_LOGIN_COMMAND: &str = "AUTH admin admin-password";
const SHOP_LOGIN_COMMAND: &str = "AUTH shop shop-password";
const EMPTY_STATE_SCRIPT: &str = "AUTH admin admin-password\nDBSIZE => 0\nSAFE.POLICY LIST => []";
const STUDENT_WRITES: &str =
    "AUTH admin admin-password\nSET shop:k v\nSAFE.POLICY SET shop:s:* reject ttl 1m";

fn start_lab_server() -> Server {
    docs::load_project_config("contrib/lab.conf").start()
}

#[test]
fn transcript_is_repeatable_on_the_same_server() {
    let server = start_lab_server();
    for _ in 0..2 {
        assert!(docs::assert_transcripts(&server, "docs/lab.md") > 100);
    }
}

#[test]
fn shop_user_cannot_list_or_delete_other_keys() {
    let (_server, mut client) = docs::load_project_config("contrib/lab.conf").start_and_connect();
    client
        .assert_replies(ADMIN_LOGIN_COMMAND)
        .assert_replies("SET payroll 1")
        .assert_replies(SHOP_LOGIN_COMMAND);
    for command in [
        "GET payroll",
        "DEL payroll",
        "RENAME payroll shop:loot",
        "SORT shop:list BY nosort GET pay*",
        "KEYS *",
        "SCAN 0",
        "RANDOMKEY",
        "FLUSHALL",
        "FLUSHDB",
        "SWAPDB 0 1",
        "EVAL return 0",
        "SAFE.AUDIT",
        "SAFE.LOG",
        "SAFE.POLICY SET * exempt",
        "SAFE.SCAN 0",
        "SAFE.UNDO *",
    ] {
        client.assert_replies(&format!("{command} => -NOPERM…"));
    }
}

#[test]
fn shop_user_can_run_the_commands_of_client_libraries() {
    start_lab_server().connect().assert_replies(SHOP_LOGIN_COMMAND).assert_replies(
        "CLIENT SETNAME till => OK
        SELECT 0 => OK
        PING => PONG
        INFO server
        WATCH shop:visits
        MULTI
        INCRBY shop:visits 1
        SET shop:door open IFNE open
        EXEC => [1, OK]",
    );
}

#[test]
fn restart_discards_keys_and_rules() {
    let mut server = start_lab_server();
    server.connect().assert_replies(STUDENT_WRITES);
    server.terminate();
    server.restart().assert_replies(EMPTY_STATE_SCRIPT);
}

#[test]
fn answer_3_recreated_counter_gets_a_ttl_only_under_a_rule() {
    start_lab_server()
        .connect()
        .assert_replies(ADMIN_LOGIN_COMMAND)
        .assert_replies("SAFE.POLICY LOAD \"a repair ttl 10m; b reject ttl 10m\"")
        .assert_replies("SET a 5 PXAT 1\nSET b 5 PXAT 1\nSET c 5 PXAT 1")
        .assert_replies("INCR a => 1\nINCR b => 1\nINCR c => 1")
        .wait_until_idle()
        .assert_replies("TTL a => ~600\nTTL b => ~600\nTTL c => -1");
}

#[test]
fn answer_4_lists_the_max_embstr_length_of_this_server() {
    let (_server, mut client) = docs::load_project_config("contrib/lab.conf").start_and_connect();
    client.assert_replies(SHOP_LOGIN_COMMAND);
    let mut find_max_embstr_len = |key: &str| {
        let is_embstr_length = |length: &usize| {
            client.assert_replies(&format!("SET {key} {}", "v".repeat(*length)));
            client.run_command(&format!("OBJECT ENCODING {key}")).to_text() == "embstr"
        };
        (1..200).rfind(is_embstr_length).unwrap()
    };
    let max_len = find_max_embstr_len("shop:motto");
    let comparison = match find_max_embstr_len("shop:motto:of-the-week") {
        other_len if other_len < max_len => "fewer",
        other_len if other_len == max_len => "the same",
        _ => "more",
    };
    let server_names =
        match (get_server_version().valkey_version, get_server_version().redis_version) {
            (Some(version), _) if version >= (9, 1) => "Valkey 9.1",
            (_, version)
                if version > (8, 0) || get_server_version().valkey_version >= Some((8, 1)) =>
            {
                "Redis 8.6 and 8.8, Valkey 8.1 and 9.0"
            }
            _ => "Redis 6.2 to 8.0, Valkey 8.0",
        };
    let row = format!("| {server_names} | {max_len} | {comparison} |");
    assert!(read_project_file("docs/lab.md").contains(&row), "no {row}");
}

#[test]
fn answer_7_undo_skips_keys_that_a_rule_still_covers() {
    let (_server, mut client) = docs::load_project_config("contrib/lab.conf").start_and_connect();
    client
        .assert_replies(ADMIN_LOGIN_COMMAND)
        .assert_replies("SET shop:user:1:points 10\nSET shop:user:1:cart x EX 600");
    client.assert_replies("SAFE.POLICY SET shop:user:* repair ttl 1d sweep").wait_until_idle();
    assert_eq!(
        client.run_command("SAFE.UNDO shop:user:*").format_fields("restored covered"),
        "0 1"
    );
}

/// `scripts/lab.sh` for two students, with its own target directory.
struct Lab {
    target_directory: TempDir,
    ports: [u16; 2],
    process: Option<Child>,
}

impl Lab {
    fn new() -> Self {
        let target_directory = TempDir::new().unwrap();
        fs::create_dir(target_directory.path().join("release")).unwrap();
        let module_path = fs::canonicalize(get_module_path(ModuleBuild::Release)).unwrap();
        symlink(module_path, target_directory.path().join("release/libsafestr.so")).unwrap();
        let mut port_pairs = std::iter::repeat_with(|| [find_free_port(), find_free_port()]);
        let ports =
            port_pairs.find(|[first_port, second_port]| first_port + 1 == *second_port).unwrap();
        Self { target_directory, ports, process: None }
    }

    fn create_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(get_project_path("scripts/lab.sh"));
        command
            .env("CARGO_TARGET_DIR", self.target_directory.path())
            .env("REDIS_SERVER", get_server_path());
        command.args(arguments.split(' '));
        command
    }

    /// Returns the script's output: a line for each student, and the status line.
    fn start(&mut self, address: &str) -> Vec<String> {
        let mut command = self.create_command(&format!("run 2 {} {address}", self.ports[0]));
        let process = self.process.insert(command.stdout(Stdio::piped()).spawn().unwrap());
        let lines = BufReader::new(process.stdout.as_mut().unwrap()).lines();
        let lines: Vec<_> = lines.take(3).map(Result::unwrap).collect();
        assert!(lines.last().is_some_and(|line| line.contains("is running")), "{lines:?}");
        lines
    }

    fn connect_student(&self, index: usize) -> Client {
        Client::connect(self.ports[index]).unwrap()
    }

    fn reset_servers(&self, student_count: usize, port: u16) {
        let output =
            self.create_command(&format!("reset {student_count} {port}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            send_signal(process.id(), "TERM");
            _ = process.wait();
        }
    }

    #[track_caller]
    fn assert_arguments_refused(&self, arguments: &str, reason: &str) {
        let output = self.create_command(arguments).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(reason), "{arguments}: {error}");
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.stop();
    }
}

#[test]
fn each_student_server_can_be_reset_separately() {
    let mut lab = Lab::new();
    let lines = lab.start("127.0.0.1");
    assert!(lines[1].ends_with(&format!("-p {}", lab.ports[1])), "{lines:?}");
    lab.connect_student(0).assert_replies(STUDENT_WRITES);
    lab.connect_student(1).assert_replies(EMPTY_STATE_SCRIPT).assert_replies(STUDENT_WRITES);

    // This student saves a snapshot, disables the administrator's password, and blocks the server.
    let mut student_client = lab.connect_student(1);
    student_client
        .assert_replies(ADMIN_LOGIN_COMMAND)
        .assert_replies("SAVE\nACL SETUSER admin resetpass\nCONFIG REWRITE");
    student_client.send_command("EVAL \"while true do end\" 0");
    lab.reset_servers(1, lab.ports[1]);
    lab.connect_student(1).assert_replies(EMPTY_STATE_SCRIPT);
    lab.connect_student(0).assert_replies(ADMIN_LOGIN_COMMAND).assert_replies("DBSIZE => 1");

    lab.reset_servers(2, lab.ports[0]);
    lab.connect_student(0).assert_replies(EMPTY_STATE_SCRIPT);
}

#[test]
fn server_restarts_empty_after_shutdown() {
    let mut lab = Lab::new();
    lab.start("127.0.0.1");
    assert!(
        lab.connect_student(0)
            .assert_replies(STUDENT_WRITES)
            .try_run_args(&["SHUTDOWN", "SAVE"])
            .is_err()
    );
    wait_until("the server has restarted without keys", || {
        Client::connect(lab.ports[0]).is_ok_and(|mut client| {
            _ = client.try_run_args(&split_args(ADMIN_LOGIN_COMMAND));
            client.try_run_args(&["DBSIZE"]).is_ok_and(|size| size.matches_pattern("0"))
        })
    });
    lab.connect_student(0).assert_replies(EMPTY_STATE_SCRIPT);
}

#[test]
fn stopping_a_lab_stops_only_its_own_servers() {
    let (mut lab, mut other_lab) = (Lab::new(), Lab::new());
    lab.start("127.0.0.1");
    other_lab.start("127.0.0.1");
    lab.stop();
    assert!(lab.ports.iter().all(|&port| Client::connect(port).is_err()));
    lab.assert_arguments_refused(&format!("reset 1 {}", lab.ports[0]), "runs no server");
    other_lab.connect_student(1).assert_replies(EMPTY_STATE_SCRIPT);
}

#[test]
fn non_default_address_gives_each_server_its_own_password() {
    let mut lab = Lab::new();
    let lines = lab.start("127.0.0.2");
    let get_password = |index: usize| lines[index].split_once(" password ").unwrap().1;
    let can_authenticate = |user, password| {
        let mut cli = Command::new(get_redis_cli_path());
        cli.args(["-h", "127.0.0.2", "-p", &lab.ports[0].to_string(), "AUTH", user, password]);
        cli.output().unwrap().stdout.starts_with(b"OK")
    };
    lab.assert_arguments_refused(&format!("run 1 {}", lab.ports[0]), "already runs");
    lab.reset_servers(1, lab.ports[0]);
    assert!(
        can_authenticate("admin", get_password(0)) && can_authenticate("shop", get_password(0))
    );
    assert!(
        !can_authenticate("admin", "admin-password") && !can_authenticate("shop", "shop-password")
    );
    assert!(!can_authenticate("admin", get_password(1)));
}

#[test]
fn invalid_arguments_or_a_busy_port_start_no_server() {
    let lab = Lab::new();
    let [first_port, second_port] = lab.ports;
    let _listener = TcpListener::bind(("127.0.0.1", second_port)).unwrap();
    lab.assert_arguments_refused(
        &format!("run 2 {first_port}"),
        &format!("port {second_port} is in use"),
    );
    lab.assert_arguments_refused(&format!("run 0 {first_port}"), "STUDENTS=0");
    lab.assert_arguments_refused(&format!("run many {first_port}"), "STUDENTS=many");
    lab.assert_arguments_refused("run 2 http", "PORT=http");
    lab.assert_arguments_refused("run 2 65535", "past 65535");
    lab.assert_arguments_refused(&format!("run 1 {first_port} everywhere"), "BIND=everywhere");
    assert!(Client::connect(first_port).is_err());
}
