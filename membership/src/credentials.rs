//! How to be let in by etcd.

use std::path::{Path, PathBuf};

use fabric::control::{read_lines, text_variable, variable};
use ureq::{config::ConfigBuilder, typestate::AgentScope};

use crate::Error;

/// What etcd asks of its clients. Whatever is not set comes from the environment.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(next_help_heading = "etcd", about = None, long_about = None))]
#[non_exhaustive]
pub struct Credentials {
    /// Reach etcd by TLS, and trust the authorities of this PEM file [default: $FARKV_ETCD_CA]
    #[cfg_attr(feature = "clap", arg(long = "etcd-ca", value_name = "FILE", global = true))]
    pub ca: Option<PathBuf>,
    /// Show etcd this chain of certificates [default: $FARKV_ETCD_CERT]
    #[cfg_attr(feature = "clap", arg(long = "etcd-cert", value_name = "FILE", global = true))]
    pub certificate: Option<PathBuf>,
    /// The private key of that certificate [default: $FARKV_ETCD_KEY]
    #[cfg_attr(feature = "clap", arg(long = "etcd-key", value_name = "FILE", global = true))]
    pub private_key: Option<PathBuf>,
    /// Log in to etcd as this user [default: $FARKV_ETCD_USER]
    #[cfg_attr(feature = "clap", arg(long = "etcd-user", value_name = "NAME", global = true))]
    pub user: Option<String>,
    /// That user's password [default: $FARKV_ETCD_PASSWORD, or $FARKV_ETCD_PASSWORD_FILE]
    #[cfg_attr(
        feature = "clap",
        arg(long = "etcd-password-file", value_name = "FILE", global = true)
    )]
    pub password_file: Option<PathBuf>,
}

type Builder = ConfigBuilder<AgentScope>;

fn path(own: &Option<PathBuf>, name: &str) -> Option<PathBuf> {
    own.clone().or_else(|| variable(name).map(PathBuf::from))
}

/// The first line of a file that is not blank.
fn read_password(path: PathBuf) -> Result<String, Error> {
    let lines = read_lines(&path).map_err(|why| {
        Error::Setting(format!("cannot read etcd's password from {path:?}: {why}"))
    })?;
    Ok(lines.into_iter().next().unwrap_or_default().1)
}

impl Credentials {
    /// The user and the password, if there are any.
    pub(crate) fn login(&self) -> Result<Option<(String, String)>, Error> {
        let password =
            match variable("FARKV_ETCD_PASSWORD").filter(|_| self.password_file.is_none()) {
                Some(password) => Some(password.to_string_lossy().into_owned()),
                None => path(&self.password_file, "FARKV_ETCD_PASSWORD_FILE")
                    .map(read_password)
                    .transpose()?,
            };
        match (self.user.clone().or_else(|| text_variable("FARKV_ETCD_USER")), password) {
            (None, None) => Ok(None),
            (Some(user), Some(password)) => Ok(Some((user, password))),
            _ => Err(Error::Setting("logging in to etcd needs both a user and a password".into())),
        }
    }

    /// Sets TLS up if it is asked for, and says whether it is.
    pub(crate) fn secure(&self, builder: Builder, insists: bool) -> Result<(Builder, bool), Error> {
        let own =
            (path(&self.certificate, "FARKV_ETCD_CERT"), path(&self.private_key, "FARKV_ETCD_KEY"));
        match (path(&self.ca, "FARKV_ETCD_CA"), own) {
            (None, (None, None)) if !insists => Ok((builder, false)),
            (None, _) => Err(Error::Setting(
                "TLS to etcd needs its authority; give --etcd-ca, or set FARKV_ETCD_CA".into(),
            )),
            (_, (Some(_), None) | (None, Some(_))) => {
                Err(Error::Setting("a certificate for etcd and its key go together".into()))
            }
            (Some(ca), (certificate, key)) => Ok((tls(builder, &ca, certificate.zip(key))?, true)),
        }
    }
}

#[cfg(not(feature = "tls"))]
fn tls(_: Builder, _: &Path, _: Option<(PathBuf, PathBuf)>) -> Result<Builder, Error> {
    Err(Error::Setting("TLS to etcd needs a build with the feature `tls`".into()))
}

#[cfg(feature = "tls")]
fn tls(builder: Builder, ca: &Path, own: Option<(PathBuf, PathBuf)>) -> Result<Builder, Error> {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};
    use rustls::{crypto::aws_lc_rs::default_provider, sign::CertifiedKey};
    use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

    let unusable = |why: std::io::Error| Error::Setting(why.to_string());
    let chain =
        |path| fabric::control::pem::<CertificateDer<'_>>(path, "a certificate").map_err(unusable);
    let convert = |all: &[CertificateDer<'_>]| {
        Vec::from_iter(all.iter().map(|it| Certificate::from_der(it).to_owned()))
    };
    let mut config = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(default_provider().into())
        .root_certs(RootCerts::new_with_certs(&convert(&chain(ca)?)));
    if let Some((certificate, key_path)) = &own {
        let chain = chain(certificate)?;
        let key = fabric::control::pem::<PrivateKeyDer<'_>>(key_path, "a private key")
            .map_err(unusable)?
            .swap_remove(0);
        CertifiedKey::from_der(chain.clone(), key.clone_key(), &default_provider()).map_err(
            |why| Error::Setting(format!("{key_path:?} is not the key of {certificate:?}: {why}")),
        )?;
        // ureq takes a key only in PEM.
        let kind = match key {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        let text = format!(
            "-----BEGIN {kind}-----\n{}\n-----END {kind}-----\n",
            crate::etcd::encode(key.secret_der())
        );
        let key =
            PrivateKey::from_pem(text.as_bytes()).map_err(|why| Error::Setting(why.to_string()))?;
        config = config.client_cert(Some(ClientCert::new_with_certs(&convert(&chain), key)));
    }
    Ok(builder.tls_config(config.build()))
}
