//! Certificate verification for cluster nodes and for self-signed certificates.

use std::process::Command;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use safestr_testkit::*;
use tempfile::TempDir;

use crate::harness::*;
use crate::sweeper::Sweeper;

/// Dropping this value deletes the files.
struct ServerCertificate {
    certificate: TextFile,
    key: TextFile,
}

impl ServerCertificate {
    fn from_params(params: &CertificateParams, issuer: Option<&CertifiedIssuer<KeyPair>>) -> Self {
        let key = KeyPair::generate().unwrap();
        let certificate = match issuer {
            Some(issuer) => params.signed_by(&key, issuer),
            None => params.self_signed(&key),
        };
        Self {
            certificate: TextFile::new(certificate.unwrap().pem()),
            key: TextFile::new(key.serialize_pem()),
        }
    }

    /// Returns the server and its TLS port.
    fn start_server(&self, builder: ServerBuilder, ca_path: &str) -> (Server, u16) {
        let (port, certificate, key) = (find_free_port(), self.certificate.path(), self.key.path());
        let config = format!(
            "tls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\n\
             tls-ca-cert-file {ca_path}\ntls-auth-clients no"
        );
        (builder.with_config(&config).start(), port)
    }

    /// Audits a new server that has this certificate, with `--cacert trusted`.
    fn run_audit(&self, trusted_certificate: &Self) -> CliOutput {
        let (_server, port) =
            self.start_server(ServerBuilder::without_module(), self.certificate.path());
        let url = format!("rediss://localhost:{port}");
        create_cli_command(&[
            "audit",
            &url,
            "--json",
            "--cacert",
            trusted_certificate.certificate.path(),
        ])
        .run()
    }
}

fn create_params(host: &str, is_ca: IsCa) -> CertificateParams {
    let mut params = CertificateParams::new([host.into()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, host);
    params.is_ca = is_ca;
    params
}

const CA_CONSTRAINT: IsCa = IsCa::Ca(BasicConstraints::Unconstrained);

/// Runs `run_test` with the TLS port of the first node and the path of the CA. The nodes announce
/// 127.0.0.1, and have certificates for `certificate_hosts`.
fn run_with_tls_cluster(certificate_hosts: [&str; 2], run_test: impl FnOnce(u16, &str)) {
    let issuer = CertifiedIssuer::self_signed(
        create_params("ca.test", CA_CONSTRAINT),
        KeyPair::generate().unwrap(),
    );
    let issuer = issuer.unwrap();
    let ca_file = TextFile::new(issuer.pem());
    let certificates = certificate_hosts.map(|host| {
        ServerCertificate::from_params(&create_params(host, IsCa::NoCa), Some(&issuer))
    });
    let builder = ServerBuilder::with_rules("").with_config("cluster-enabled yes\ntls-cluster yes");
    let [(first_node, first_port), (second_node, second_port)] = certificates
        .each_ref()
        .map(|certificate| certificate.start_server(builder.clone(), ca_file.path()));
    let nodes = [first_node, second_node];
    join_cluster(&nodes, &[first_port, second_port], 2);
    nodes[0].connect().assert_replies("SET b v");
    nodes[1].connect().assert_replies("SET a v");
    run_test(first_port, ca_file.path());
}

#[test]
fn node_certificate_may_name_the_announced_ip_address_or_the_url_host() {
    for second_host in ["localhost", "127.0.0.1"] {
        run_with_tls_cluster(["localhost", second_host], |port, ca_path| {
            let (url, file) = (format!("rediss://localhost:{port}"), TextFile::new("a* audit"));
            assert_eq!(get_key_counts(&run_json_audit(&url, &["--cacert", ca_path])), [2, 2]);
            let output =
                create_cli_command(&["apply", file.path(), &url, "--cacert", ca_path]).run();
            output.assert_output(0, "…1 rule in force on 2 nodes", "");
        });
    }
}

#[test]
fn node_with_a_certificate_for_another_host_is_refused() {
    run_with_tls_cluster(["localhost", "other.test"], |port, ca_path| {
        for host in ["localhost", "127.0.0.1"] {
            let url = format!("rediss://{host}:{port}");
            let output = create_cli_command(&["audit", &url, "--cacert", ca_path]).run();
            output.assert_error(&format!("certificate not valid for name \"{host}\""));
        }
    });
}

#[test]
fn cacert_accepts_self_signed_certificates_from_openssl() {
    let key_options = "-newkey rsa:2048 -nodes -keyout key.pem -subj /CN=redis";
    for script in [
        format!("openssl req -x509 {key_options} -out cert.pem"),
        format!(
            "openssl req -x509 {key_options} -addext subjectAltName=DNS:localhost -out cert.pem"
        ),
        // Before OpenSSL 3.2 this makes an X.509 version 1 certificate.
        format!(
            "openssl req {key_options} -out csr && openssl x509 -req -in csr -signkey key.pem -out cert.pem"
        ),
    ] {
        let directory = TempDir::new().unwrap();
        let output = Command::new("sh").args(["-c", &script]).current_dir(&directory).output();
        assert!(output.unwrap().status.success(), "{script}");
        let [certificate, key] = ["cert.pem", "key.pem"]
            .map(|name| TextFile::new(std::fs::read(directory.path().join(name)).unwrap()));
        let certificate = ServerCertificate { certificate, key };
        assert_eq!(
            get_key_counts(&certificate.run_audit(&certificate).parse_json()),
            [0, 0],
            "{script}"
        );
    }
}

#[test]
fn self_signed_certificate_is_verified() {
    for is_ca in [CA_CONSTRAINT, IsCa::NoCa] {
        let mut params = create_params("localhost", is_ca);
        let [trusted_certificate, untrusted_certificate] =
            [(); 2].map(|()| ServerCertificate::from_params(&params, None));
        assert_eq!(
            get_key_counts(&trusted_certificate.run_audit(&trusted_certificate).parse_json()),
            [0, 0]
        );
        untrusted_certificate
            .run_audit(&trusted_certificate)
            .assert_error("invalid peer certificate");

        let wrong_host_certificate =
            ServerCertificate::from_params(&create_params("other.test", is_ca), None);
        wrong_host_certificate
            .run_audit(&wrong_host_certificate)
            .assert_error("not valid for name");

        params.not_after = rcgen::date_time_ymd(2020, 1, 1);
        let expired_certificate = ServerCertificate::from_params(&params, None);
        expired_certificate
            .run_audit(&expired_certificate)
            .assert_error("invalid peer certificate: Expired");
    }
}

#[test]
fn sweep_and_undo_reach_every_shard_over_tls() {
    run_with_tls_cluster(["localhost"; 2], |port, ca_path| {
        let (sweeper, url) =
            (Sweeper::new("? repair ttl 1h sweep"), format!("rediss://localhost:{port}"));
        let options = format!("--cacert {ca_path}");
        assert_eq!([sweeper.sweep_keys(&url, &options), sweeper.undo_keys(&url, &options)], [2, 2]);
    });
}
