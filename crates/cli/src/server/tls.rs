//! The TLS options, and the verification of a server's certificate.

use std::io;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    SignatureScheme, StreamOwned,
};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::{Certificate, TbsCertificate};

#[derive(clap::Args, Clone, Default, PartialEq)]
#[group(id = "tls")]
pub struct Options {
    /// Trust this CA or self-signed certificate instead of the system's CAs (PEM)
    #[arg(long, value_name = "FILE")]
    pub cacert: Option<PathBuf>,
    /// Show this client certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "key")]
    pub cert: Option<PathBuf>,
    /// The private key of --cert (PEM)
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub key: Option<PathBuf>,
    /// Accept any server certificate
    #[arg(long, conflicts_with = "cacert")]
    pub insecure: bool,
}

/// The TLS settings for the server in a URL, and for each node that this server lists.
#[derive(Clone)]
pub struct TlsConnector {
    config: ClientConfig,
    verifier: Verifier,
}

#[derive(Debug)]
struct TrustStore {
    roots: RootCertStore,
    certificates: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Debug)]
struct Verifier {
    /// `None` with `--insecure`.
    trust_store: Option<Arc<TrustStore>>,
    /// The certificate must be valid for one of the two. Nodes often announce IP addresses while
    /// they share a certificate for the URL's host.
    url_host: ServerName<'static>,
    node_host: ServerName<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl TlsConnector {
    pub fn new(url_host: &str, options: &Options) -> Result<Self> {
        #[allow(deprecated, reason = "Cargo.toml gives the reason for ring")]
        let provider = crypto::ring::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            // `wrap_socket` replaces this verifier, which trusts nothing.
            .with_root_certificates(RootCertStore::empty());
        let config = match options.cert.as_ref().zip(options.key.as_ref()) {
            Some((certificate_path, key_path)) => {
                let key = PrivateKeyDer::from_pem_file(key_path)
                    .with_context(|| format!("cannot read a key from {}", key_path.display()))?;
                builder
                    .with_client_auth_cert(read_certificates(certificate_path)?, key)
                    .context("cannot use --cert with --key")?
            }
            None => builder.with_no_client_auth(),
        };
        let trust_store = match options.insecure {
            true => None,
            false => Some(Arc::new(TrustStore::load(options.cacert.as_deref())?)),
        };
        let url_host = parse_server_name(url_host)?;
        let algorithms = config.crypto_provider().signature_verification_algorithms;
        let verifier = Verifier { trust_store, node_host: url_host.clone(), url_host, algorithms };
        Ok(Self { config, verifier })
    }

    /// `socket` is connected to `host`. The handshake runs in the first write.
    pub fn wrap_socket(
        &self,
        socket: TcpStream,
        host: &str,
    ) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let node_host = parse_server_name(host)?;
        // SNI cannot carry an IP address.
        let sni_name = match node_host {
            ServerName::DnsName(_) => node_host.clone(),
            _ => self.verifier.url_host.clone(),
        };
        let mut config = self.config.clone();
        let verifier = Verifier { node_host, ..self.verifier.clone() };
        config.dangerous().set_certificate_verifier(Arc::new(verifier));
        let connection =
            ClientConnection::new(config.into(), sni_name).map_err(io::Error::other)?;
        Ok(StreamOwned::new(connection, socket))
    }
}

fn parse_server_name(host: &str) -> io::Result<ServerName<'static>> {
    ServerName::try_from(host.to_string()).map_err(io::Error::other)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!certificates.is_empty(), "{} contains no PEM certificate", path.display());
    Ok(certificates)
}

impl TrustStore {
    /// Loads the file of `--cacert`, or else the system's certificates.
    fn load(cacert_path: Option<&Path>) -> Result<Self> {
        let certificates = match cacert_path {
            Some(path) => read_certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Ok(Self { roots, certificates })
    }
}

impl Verifier {
    /// Returns the fields of `certificate` if it is self-signed and itself in the trust store.
    ///
    /// OpenSSL, and so redis-cli, accepts such a certificate. WebPKI path validation rejects it if
    /// it has `CA:TRUE` or is X.509 version 1.
    fn parse_pinned_certificate(&self, certificate: &CertificateDer) -> Option<TbsCertificate> {
        self.trust_store
            .as_ref()?
            .certificates
            .iter()
            .find(|trusted_certificate| *trusted_certificate == certificate)?;
        let fields = Certificate::from_der(certificate).ok()?.tbs_certificate().clone();
        (fields.issuer() == fields.subject()).then_some(fields)
    }

    fn verify_host(&self, certificate: &ParsedCertificate) -> Result<(), rustls::Error> {
        verify_server_name(certificate, &self.node_host)
            .or_else(|_| verify_server_name(certificate, &self.url_host))
    }
}

fn verify_validity_period(
    fields: &TbsCertificate,
    current_time: UnixTime,
) -> Result<(), CertificateError> {
    let validity = fields.validity();
    if current_time.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if current_time.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediate_certificates: &[CertificateDer],
        _sni_name: &ServerName,
        _ocsp_response: &[u8],
        current_time: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(fields) = self.parse_pinned_certificate(certificate) {
            verify_validity_period(&fields, current_time)?;
            // `openssl req -x509` adds no alternative names by default. The exact match with the
            // trusted certificate then identifies the server.
            if !matches!(fields.get_extension::<SubjectAltName>(), Ok(None)) {
                self.verify_host(&certificate.try_into()?)?;
            }
        } else if let Some(trust_store) = &self.trust_store {
            let certificate = certificate.try_into()?;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                &trust_store.roots,
                intermediate_certificates,
                current_time,
                self.algorithms.all,
            )?;
            self.verify_host(&certificate)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.trust_store.is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.trust_store.is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
        let algorithms = &self.algorithms;
        let Some(fields) = self.parse_pinned_certificate(certificate) else {
            return crypto::verify_tls13_signature(message, certificate, signature, algorithms);
        };
        // With the bare public key, this also works for X.509 version 1.
        let key = fields.subject_public_key_info().to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
