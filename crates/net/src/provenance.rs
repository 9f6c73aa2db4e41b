//! What a certificate says about the keys that came before it.
//!
//! It stands in the subject's organisational unit, as hexadecimal numbers with spaces between: the
//! generation, and then the predecessors.

use std::path::Path;
use std::time::UNIX_EPOCH;

use rustls::pki_types::CertificateDer;
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;

use crate::NetError;
use crate::keys::read_certificates;

/// A member's old settings are recognised after this many replacements.
const PREDECESSORS_MAX: usize = 8;

/// Which keys came before one. A holder's first key has the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Provenance {
    /// Rises with each renewal of one holder's key.
    pub generation: u64,
    /// The ids of the members that this one has replaced, the latest first.
    pub predecessors: Vec<u64>,
}

fn hexadecimal(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

impl Provenance {
    /// Reads the certificate in a file.
    pub fn read(path: &Path) -> Result<Self, NetError> {
        Ok(Self::of(&read_certificates(path)?[0]))
    }

    pub(crate) fn of(certificate: &CertificateDer<'_>) -> Self {
        let parse = || {
            let (_, parsed) = parse_x509_certificate(certificate).ok()?;
            let unit = parsed.subject().iter_organizational_unit().next()?.as_str().ok()?;
            let mut numbers = unit.split(' ').map_while(hexadecimal);
            Some(Self { generation: numbers.next()?, predecessors: numbers.collect() })
        };
        parse().unwrap_or_default()
    }

    pub(crate) fn to_unit(&self) -> String {
        let numbers = [&self.generation].into_iter().chain(&self.predecessors);
        Vec::from_iter(numbers.map(|number| format!("{number:x}"))).join(" ")
    }

    /// The provenance of the holder's next key. The date orders renewals from two copies of one directory.
    pub fn renewed(self) -> Self {
        let seconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { generation: seconds.max(self.generation + 1), ..self }
    }

    /// The provenance of a member that replaces the holder, whose id is `id`.
    pub fn succeeded(self, id: u64) -> Self {
        let predecessors = [id].into_iter().chain(self.predecessors).take(PREDECESSORS_MAX);
        Self { generation: 0, predecessors: predecessors.collect() }
    }

    /// The member that the certificate in a file names, if that has replaced the member `id`.
    pub fn successor_of(id: u64, path: &Path) -> Option<u64> {
        let certificate = &read_certificates(path).ok()?[0];
        let (_, parsed) = parse_x509_certificate(certificate).ok()?;
        let names = &parsed.subject_alternative_name().ok()??.value.general_names;
        let [GeneralName::DNSName(name)] = names[..] else { return None };
        let successor = hexadecimal(name.split_once('.')?.0)?;
        Self::of(certificate).predecessors.contains(&id).then_some(successor)
    }
}
