//! Users' own certificates. Valkey has OpenSSL check them, which takes some that rustls refuses: those of X.509
//! version 1, as OpenSSL before 3.2 signs them, and servers' that are self-signed or have only a common name.
//!
//! The cluster's own certificates never come here.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, ServerName, SignatureVerificationAlgorithm, UnixTime,
};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{VerifierBuilderError, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error,
    InconsistentKeys, RootCertStore, ServerConfig, SignatureScheme, SupportedCipherSuite,
};
use x509_parser::prelude::{ASN1Time, FromDer, SubjectPublicKeyInfo, X509Certificate, X509Version};

use crate::AllowedNames;
use crate::keys::Keys;
use crate::p521::{PROVIDER, load_key};

type Chain = Vec<CertificateDer<'static>>;

fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    Ok(X509Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?.1)
}

/// What one side shows. The key must be the first certificate's.
fn credentials(chain: Chain, key: &PrivateKeyDer<'_>) -> Result<Arc<SingleCertAndKey>, Error> {
    let key = load_key(key)?;
    let own = parse(chain.first().ok_or(Error::NoCertificatesPresented)?)?;
    if key.public_key().is_some_and(|it| *it != *own.public_key().raw) {
        return Err(InconsistentKeys::KeyMismatch.into());
    }
    Ok(Arc::new(CertifiedKey::new(chain, key).into()))
}

/// What an operator may demand of a port's TLS. The default takes all that is safe.
#[derive(Clone, Debug)]
pub struct TlsPolicy {
    /// Whether TLS 1.2 is taken.
    pub allows_version_1_2: bool,
    /// Whether TLS 1.3 is.
    pub allows_version_1_3: bool,
    /// The suites of TLS 1.2 that are taken, by their standard names, or none for all.
    pub cipher_suites: Vec<String>,
    /// Whom a client's certificate must name.
    pub allowed: AllowedNames,
}

impl Default for TlsPolicy {
    fn default() -> Self {
        let (cipher_suites, allowed) = Default::default();
        Self { allows_version_1_2: true, allows_version_1_3: true, cipher_suites, allowed }
    }
}

impl TlsPolicy {
    fn allows(&self, suite: &SupportedCipherSuite) -> bool {
        // Go leaves the hash out of some names.
        let name = suite.suite().as_str().unwrap_or_default();
        let is_listed = self.cipher_suites.iter().any(|listed| name.starts_with(listed));
        suite.tls13().is_some() || self.cipher_suites.is_empty() || is_listed
    }
}

/// The configuration of a port with a user's certificate.
pub(crate) fn serving(keys: &Keys, policy: &TlsPolicy) -> Result<ServerConfig, Error> {
    let mut provider = CryptoProvider::clone(&PROVIDER);
    provider.cipher_suites.retain(|suite| policy.allows(suite));
    let versions = [(policy.allows_version_1_2, &TLS12), (policy.allows_version_1_3, &TLS13)];
    let versions =
        Vec::from_iter(versions.into_iter().filter_map(|(is_on, it)| is_on.then_some(it)));
    let builder =
        ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(&versions)?;
    let builder = match &keys.authorities[..] {
        [] => builder.with_no_client_auth(),
        trusted => {
            // The verifier would pass over a damaged certificate, and its clients would be refused with no cause given.
            keys.roots()?;
            let build = |roots| {
                WebPkiClientVerifier::builder_with_provider(roots, PROVIDER.clone()).build()
            };
            builder.with_client_cert_verifier(Arc::new(Verifier::new(trusted.into(), build)))
        }
    };
    let mut config = builder.with_cert_resolver(credentials(keys.chain.clone(), &keys.key)?);
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// The configuration of a client that trusts these authorities, and may have a certificate of its own.
pub fn trusting(
    authorities: Chain,
    own: Option<(Chain, PrivateKeyDer<'_>)>,
) -> Result<ClientConfig, Error> {
    let build =
        |roots| WebPkiServerVerifier::builder_with_provider(roots, PROVIDER.clone()).build();
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(authorities, build)));
    Ok(match own {
        Some((chain, key)) => builder.with_client_cert_resolver(credentials(chain, &key)?),
        None => builder.with_no_client_auth(),
    })
}

/// Checks the kinds of certificate that rustls refuses, and leaves the others to its usual verifier.
#[derive(Debug)]
struct Verifier<Usual: ?Sized> {
    /// There is none if no trusted certificate may issue others.
    usual: Option<Arc<Usual>>,
    /// Authorities, and certificates that are trusted themselves.
    trusted: Chain,
    subjects: Vec<DistinguishedName>,
}

/// Old authorities have no extensions that say so, but they have signed themselves.
fn may_issue(certificate: &X509Certificate<'_>) -> bool {
    match (certificate.basic_constraints(), certificate.key_usage()) {
        (Ok(Some(constraints)), _) => constraints.value.ca,
        (Ok(None), Ok(Some(usage))) => usage.value.key_cert_sign(),
        (Ok(None), Ok(None)) => certificate.subject().as_raw() == certificate.issuer().as_raw(),
        _ => false,
    }
}

fn check_is_for_clients(certificate: &X509Certificate<'_>) -> Result<(), Error> {
    let is_allowed =
        certificate.extended_key_usage().is_ok_and(|it| it.is_none_or(|it| it.value.client_auth));
    is_allowed.then_some(()).ok_or(CertificateError::InvalidPurpose.into())
}

fn limits_names(certificate: &X509Certificate<'_>) -> bool {
    !matches!(certificate.name_constraints(), Ok(None))
}

/// Whether one of these algorithms is for such a key, and finds the signature good.
fn is_signed(
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    key: &SubjectPublicKeyInfo<'_>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key_bytes = &key.subject_public_key.data;
    // What comes before the key's bytes names its kind and its curve.
    let description = &key.raw[..key.raw.len() - key_bytes.len()];
    algorithms.iter().any(|algorithm| {
        let kind = algorithm.public_key_alg_id();
        description.windows(kind.len()).any(|it| *it == *kind)
            && algorithm.verify_signature(key_bytes, message, signature).is_ok()
    })
}

fn check_dates(certificate: &X509Certificate<'_>, now: UnixTime) -> Result<(), Error> {
    let (now, validity) = (now.as_secs() as i64, certificate.validity());
    match [validity.not_before, validity.not_after].map(|it: ASN1Time| it.timestamp()) {
        [first, _] if now < first => Err(CertificateError::NotValidYet.into()),
        [_, last] if now > last => Err(CertificateError::Expired.into()),
        _ => Ok(()),
    }
}

impl<Usual: ?Sized> Verifier<Usual> {
    fn new(
        trusted: Chain,
        build: impl Fn(Arc<RootCertStore>) -> Result<Arc<Usual>, VerifierBuilderError>,
    ) -> Self {
        let mut roots = RootCertStore::empty();
        let is_authority = |it: &&CertificateDer<'_>| parse(it).is_ok_and(|it| may_issue(&it));
        roots.add_parsable_certificates(trusted.iter().filter(is_authority).cloned());
        let subjects = trusted
            .iter()
            .flat_map(parse)
            .map(|it| it.subject().as_raw().to_vec().into())
            .collect();
        Self { usual: build(roots.into()).ok(), trusted, subjects }
    }

    fn usual(&self) -> Result<&Usual, Error> {
        self.usual.as_deref().ok_or(CertificateError::UnknownIssuer.into())
    }

    /// Whether any certificate that `own` may descend from limits names. rustls holds only alternative names to such limits.
    fn may_be_limited(&self, own: &CertificateDer<'_>, others: &[CertificateDer<'_>]) -> bool {
        let Ok(shown) = others.iter().chain([own]).map(parse).collect::<Result<Vec<_>, _>>() else {
            return true;
        };
        let is_issuer = |it: &X509Certificate<'_>| {
            shown.iter().any(|own| own.issuer().as_raw() == it.subject().as_raw())
        };
        shown.iter().any(limits_names)
            || self.trusted.iter().flat_map(parse).filter(is_issuer).any(|it| limits_names(&it))
    }

    /// A certificate of version 1 has no extensions. It must come straight from an authority that puts no limits on names.
    fn check_version_1(
        &self,
        certificate: &X509Certificate<'_>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let algorithms = PROVIDER.signature_verification_algorithms.all;
        let (signed, signature) =
            (certificate.tbs_certificate.as_ref(), &certificate.signature_value.data);
        let has_issued = |authority: X509Certificate<'_>| {
            authority.subject().as_raw() == certificate.issuer().as_raw()
                && may_issue(&authority)
                && !limits_names(&authority)
                && is_signed(algorithms, authority.public_key(), signed, signature)
        };
        if !self.trusted.iter().flat_map(parse).any(has_issued) {
            return Err(CertificateError::UnknownIssuer.into());
        }
        check_dates(certificate, now)
    }
}

/// Checks that the other side has the key of `certificate`.
fn check_handshake(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
    is_tls_13: bool,
) -> Result<HandshakeSignatureValid, Error> {
    let (parsed, algorithms) = (parse(certificate)?, &PROVIDER.signature_verification_algorithms);
    let key = parsed.public_key();
    if is_tls_13 {
        return rustls::crypto::verify_tls13_signature_with_raw_key(
            message,
            &key.raw.into(),
            signed,
            algorithms,
        );
    }
    // TLS 1.2 names only the hash, so a key on P-521 may come with any.
    let of_scheme =
        algorithms.mapping.iter().filter(|it| it.0 == signed.scheme).flat_map(|it| it.1);
    let kinds = Vec::from_iter(of_scheme.map(|it| it.signature_alg_id()));
    let fitting = Vec::from_iter(
        algorithms.all.iter().copied().filter(|it| kinds.contains(&it.signature_alg_id())),
    );
    let is_good = is_signed(&fitting, key, message, signed.signature());
    is_good.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}

impl ClientCertVerifier for Verifier<dyn ClientCertVerifier> {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match parse(own)? {
            named if self.trusted.iter().any(|it| it == own) => check_is_for_clients(&named)
                .and(check_dates(&named, now))
                .map(|()| ClientCertVerified::assertion()),
            old if old.version() == X509Version::V1 => {
                self.check_version_1(&old, now).map(|()| ClientCertVerified::assertion())
            }
            _ => self.usual()?.verify_client_cert(own, others, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_handshake(message, certificate, signed, false)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_handshake(message, certificate, signed, true)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

impl ServerCertVerifier for Verifier<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let parsed = parse(own)?;
        // The common name counts only where there are no other names.
        let is_named = || {
            let mut names = parsed.subject().iter_common_name().flat_map(|it| it.as_str());
            matches!(parsed.subject_alternative_name(), Ok(None))
                && names.any(|it| it.eq_ignore_ascii_case(&name.to_str()))
        };
        if self.trusted.iter().any(|it| it == own) {
            // The user has named this very certificate.
            check_dates(&parsed, now)?;
        } else if parsed.version() == X509Version::V1 {
            self.check_version_1(&parsed, now)?;
            is_named().then_some(()).ok_or(NotValidForName)?;
        } else {
            // The name is checked last, so the chain is good if only that fails.
            match self.usual()?.verify_server_cert(own, others, name, ocsp, now) {
                Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                    if is_named() && !self.may_be_limited(own, others) => {}
                outcome => return outcome,
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_handshake(message, certificate, signed, false)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_handshake(message, certificate, signed, true)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
