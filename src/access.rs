//! Who may call: the keys, and the TLS certificate.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, header};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::config::Access;
use crate::failure::{Code, Failure};

pub struct Credentials {
    /// Digests, so that a comparison does not tell a key's length.
    keys: Vec<[u8; 32]>,
    pub tls: Option<TlsAcceptor>,
}

impl Credentials {
    pub fn read(access: &Access) -> Result<Self> {
        let mut keys = access.api_key.clone();
        if let Some(path) = &access.api_key_file {
            keys.extend(read_keys(path).with_context(|| format!("--api-key-file {}", path.display()))?);
        }
        ensure!(keys.iter().all(|key| !key.trim().is_empty()), "--api-key has an empty key");
        let tls = access.tls_cert.as_ref().zip(access.tls_key.as_ref()).map(|(chain, key)| acceptor(chain, key));
        Ok(Self { keys: keys.iter().map(|key| Sha256::digest(key.trim()).into()).collect(), tls: tls.transpose()? })
    }

    pub fn needs_key(&self) -> bool {
        !self.keys.is_empty()
    }

    pub fn authorize(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let sent = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let sent = sent.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let other = headers.get("x-api-key").and_then(|value| value.to_str().ok());
        let [bearer, other] =
            [sent.map(|(_, key)| key), other].map(|key| Sha256::digest(key.unwrap_or_default().trim()));
        let is_sent = |key: &[u8; 32]| key[..].ct_eq(&bearer[..]) | key[..].ct_eq(&other[..]);
        let known = self.keys.iter().fold(Choice::from(0), |known, key| known | is_sent(key));
        if self.needs_key() && !bool::from(known) {
            return Err(Failure::new(Code::Unauthorized, "send the server's key as `Authorization: Bearer KEY`"));
        }
        Ok(())
    }
}

/// A file with no key is an error, since it would open the server to all.
fn read_keys(path: &Path) -> Result<Vec<String>> {
    let bytes = std::fs::read(path)?;
    let keys: Vec<String> = edic_guard::decode(&bytes)?
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(String::from)
        .collect();
    ensure!(!keys.is_empty(), "it holds no key");
    Ok(keys)
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let certificates = certificates.with_context(|| format!("--tls-cert {}", chain.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("--tls-key {}", key.display()))?;
    let mut config = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, key)
        .context("--tls-cert and --tls-key")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
