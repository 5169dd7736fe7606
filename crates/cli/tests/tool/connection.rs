//! Connection methods, and the errors for failed connections.

use std::net::TcpListener;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use safestr_testkit::*;

use crate::harness::*;

const PASSWORD: &str = "hunter2";

#[test]
fn password_is_read_from_the_url_or_the_environment() {
    let builder =
        ServerBuilder::without_module().with_config("unixsocket socket\nuser ann on >a/b ~* +@all");
    let (server, mut client) = builder.start_and_connect();
    client.assert_replies(&format!("SET k v\nCONFIG SET requirepass {PASSWORD}"));
    let (address, socket_path) = (server.get_address(), server.get_file_path("socket"));
    for (url, password) in [
        (format!("redis://:{PASSWORD}@{address}"), "wrong"),
        (format!("redis://ann:a%2Fb@{address}"), ""),
        (format!("redis://{address}"), PASSWORD),
        (format!("redis://ann@{address}"), "a/b"),
        (format!("unix://{}", socket_path.display()), PASSWORD),
    ] {
        let output = create_cli_command(&["audit", &url, "--json"])
            .with_env("REDISCLI_AUTH", password)
            .run();
        assert_eq!(get_key_counts(&output.parse_json()), [1, 1], "{url}");
    }
    create_cli_command(&["audit", &server.get_url()]).run().assert_error("authentication required");
}

#[test]
fn errors_never_contain_the_password() {
    let password_server = ServerBuilder::without_module().with_config("requirepass other").start();
    let no_auth_server =
        ServerBuilder::without_module().with_config("rename-command AUTH \"\"").start();
    let mut stopped_server = ServerBuilder::without_module().start();
    stopped_server.kill();
    let get_url_with_password =
        |server: &Server| format!("redis://default:{PASSWORD}@{}", server.get_address());
    let file = TextFile::new("a* audit");
    for (arguments, cause) in [
        (&["audit", &get_url_with_password(&password_server)][..], "wrong user or password"),
        (&["audit", &get_url_with_password(&no_auth_server)], "login refused"),
        (
            &["apply", file.path(), &get_url_with_password(&stopped_server)],
            "cannot connect: Connection refused",
        ),
        (
            &["audit", &get_url_with_password(&stopped_server).replace("redis", "http")],
            "not a server's URL",
        ),
        (
            &["audit", &get_url_with_password(&stopped_server).replace("redis://", "")],
            "neither a redis:// URL nor a file",
        ),
        (&["audit", &get_url_with_password(&stopped_server).replace('@', "#@")], "write %2F"),
        (
            &["diff", &get_url_with_password(&stopped_server), file.path()],
            "cannot read redis://***@",
        ),
    ] {
        assert!(
            !create_cli_command(arguments).run().assert_error(cause).stderr.contains(PASSWORD),
            "{arguments:?}"
        );
    }
    let output =
        create_cli_command(&["check", file.path(), &get_url_with_password(&stopped_server)]).run();
    assert!(!output.assert_output(2, "", "error: unexpected argument…").stderr.contains(PASSWORD));
}

#[test]
fn pattern_or_file_name_is_not_masked_as_a_password() {
    let (server, directory) =
        (ServerBuilder::without_module().start(), tempfile::TempDir::new().unwrap());
    let page_path = format!("{}/report.html", directory.path().display());
    let arguments =
        ["audit", &server.get_url(), "--match", "otp:*@example.com", "--html", &page_path];
    create_cli_command(&arguments).run().assert_output(
        0,
        "",
        "…keys that match otp:*@example.com are counted.",
    );

    let rules_path = format!("{}/ttl@10:30.rules", directory.path().display());
    std::fs::write(&rules_path, "a* oops").unwrap();
    create_cli_command(&["check", &rules_path]).run().assert_output(
        1,
        "",
        &format!("{rules_path}:1: …"),
    );
}

#[test]
fn unresponsive_server_and_sentinel_give_specific_errors() {
    let silent_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", silent_listener.local_addr().unwrap());
    create_cli_command(&["audit", &url, "--timeout", "1"])
        .run()
        .assert_error("timed out waiting for the server");
    let sentinel = ServerBuilder::from_program(get_server_path()).with_sentinel_mode().start();
    create_cli_command(&["audit", &sentinel.get_url()]).run().assert_error("it is a Sentinel");
}

#[test]
fn tls_connection_verifies_the_certificate() {
    let mut issuer = CertificateParams::default();
    issuer.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    issuer.distinguished_name.push(DnType::CommonName, "Test CA");
    let issuer = CertifiedIssuer::self_signed(issuer, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let cert = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &issuer);
    let files = [issuer.pem(), cert.unwrap().pem(), key.serialize_pem()].map(TextFile::new);
    let [ca_path, cert, key] = files.each_ref().map(TextFile::path);

    let port = find_free_port();
    let config = format!(
        "tls-port {port}\ntls-ca-cert-file {ca_path}\ntls-cert-file {cert}\ntls-key-file {key}"
    );
    let (_server, _client) =
        start_with_sample_keys(ServerBuilder::without_module().with_config(&config));
    let url = format!("rediss://127.0.0.1:{port}");
    for trust_options in [&["--cacert", ca_path][..], &["--insecure"]] {
        let report =
            run_json_audit(&url, &[trust_options, &["--cert", cert, "--key", key]].concat());
        assert_eq!(get_key_counts(&report), [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]);
    }
    // The system's trust store has a certificate, but not the server's CA.
    create_cli_command(&["audit", &url])
        .with_env("SSL_CERT_FILE", cert)
        .run()
        .assert_error("peer certificate");
    create_cli_command(&["audit", &url, "--cacert", ca_path]).run().assert_error("cannot connect");
    create_cli_command(&["audit", &url.replace("rediss", "redis")])
        .run()
        .assert_error("use rediss://");
}
