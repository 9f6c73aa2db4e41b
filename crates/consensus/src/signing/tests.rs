use super::keys::Signature;
use super::*;
use crate::{MemberIndex, MemberSet};

const SCHEMES: [Scheme; 3] = [Scheme::Ed25519, Scheme::Bls, Scheme::Simulated];
const VOTE: Statement = Statement { epoch: 1, topic: Topic::Vote, slot: (2, 3), digest: [4; 32] };

fn quartet(scheme: Scheme) -> (Vec<Signer>, Keyring) {
    let domain = SigningDomain { cluster: 7, scheme };
    let signers = Vec::from_iter((0..4).map(|secret| Signer::new([secret; 32], domain)));
    let keyring = Keyring::new(&Vec::from_iter(signers.iter().map(Signer::public_key)), domain);
    (signers, keyring)
}

#[test]
fn a_signature_counts_for_one_signer_statement_and_cluster() {
    for scheme in SCHEMES {
        let (signers, keyring) = quartet(scheme);
        let signature = signers[0].sign(&VOTE);
        assert!(keyring.verify_one(MemberIndex(0), &VOTE, &signature));
        assert!([1, 4, 255].iter().all(|&it| !keyring.verify_one(
            MemberIndex(it),
            &VOTE,
            &signature
        )));
        for other in [
            Statement { epoch: 2, ..VOTE },
            Statement { topic: Topic::Custody, ..VOTE },
            Statement { slot: (3, 2), ..VOTE },
            Statement { digest: [5; 32], ..VOTE },
        ] {
            assert!(!keyring.verify_one(MemberIndex(0), &other, &signature), "{other:?}");
        }
        let foreign = Signer::new([0; 32], SigningDomain { cluster: 8, scheme }).sign(&VOTE);
        for bad in [foreign, Signature(Vec::new()), Signature(vec![0xc0; 96])] {
            assert!(!keyring.verify_one(MemberIndex(0), &VOTE, &bad));
        }
    }
}

#[test]
fn one_bad_share_is_named_and_spoils_no_certificate() {
    for (scheme, is_garbage) in SCHEMES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let ((signers, keyring), mut forgers) = (quartet(scheme), MemberSet::default());
        let mut tally = SignatureCollector::new(VOTE);
        let other = signers[0].sign(&Statement { digest: [5; 32], ..VOTE });
        tally.add(MemberIndex(0), if is_garbage { Signature(vec![1]) } else { other }, false);
        for member in [1, 2, 2] {
            tally.add(MemberIndex(member), signers[usize::from(member)].sign(&VOTE), false);
            assert_eq!(tally.certify(&keyring, 3, &mut forgers), None);
        }
        tally.add(MemberIndex(3), signers[3].sign(&VOTE), false);
        let certificate = tally.certify(&keyring, 3, &mut forgers).unwrap();
        assert_eq!(forgers, MemberIndex(0).into());
        assert!(keyring.verify(&VOTE, &certificate, 3) && !keyring.verify(&VOTE, &certificate, 4));
    }
}

#[test]
fn a_certificate_cannot_count_a_signer_twice_or_name_one_that_did_not_sign() {
    for scheme in SCHEMES {
        let (signers, keyring) = quartet(scheme);
        let signatures = [0, 1, 1].map(|at| signers[at].sign(&VOTE));
        let certificate = keyring.join(&VOTE, (0..).map(MemberIndex).zip(&signatures)).unwrap();
        assert!(!keyring.verify(&VOTE, &certificate, 3));
        assert!(!keyring.verify(&VOTE, &Certificate::default(), 0));
    }
}

#[test]
fn signatures_of_bls_keys_that_cancel_are_kept_apart() {
    let one = quartet(Scheme::Bls).0.remove(0);
    let liars = [one.negated(), one];
    let keyring = Keyring::new(&liars.each_ref().map(Signer::public_key), liars[0].domain());
    let signatures = liars.map(|liar| liar.sign(&VOTE));
    let joined =
        keyring.join_checked(&VOTE, &Vec::from_iter((0..2).map(MemberIndex).zip(&signatures)));
    assert!(joined.len() == 2 && joined.iter().all(|it| keyring.verify(&VOTE, it, 1)));
}

#[test]
fn a_bls_key_is_refused_without_its_own_proof_of_possession() {
    let (signers, _) = quartet(Scheme::Bls);
    let [own, other] = [0, 1].map(|at| signers[at].public_key().to_string());
    assert_eq!(format!(" {own}\r\n").parse(), Ok(signers[0].public_key()));
    let identity = format!("{}c0{}c0{}", &own[..64], "0".repeat(94), "0".repeat(190));
    let borrowed = [64, 160].map(|at| format!("{}{}", &own[..at], &other[at..]));
    for text in borrowed.iter().chain([&identity]) {
        assert_eq!(text.parse::<PublicKey>(), Err("the public key is damaged"));
    }
    assert!(!own[..64].parse::<PublicKey>().unwrap().suits(Scheme::Bls));
}

#[test]
fn only_two_statements_for_one_slot_convict() {
    let (signers, keyring) = quartet(Scheme::Ed25519);
    let convicts = |other: Statement, by: usize| {
        let evidence =
            Evidence([(VOTE, signers[0].sign(&VOTE)), (other, signers[by].sign(&other))]);
        evidence.convicts(keyring.key(MemberIndex(0)).unwrap())
    };
    let rival = Statement { digest: [5; 32], ..VOTE };
    assert!(convicts(rival, 0) && !convicts(rival, 1) && !convicts(VOTE, 0));
    assert!(!convicts(Statement { slot: (2, 4), ..rival }, 0));
    assert!(!convicts(Statement { epoch: 2, ..rival }, 0));
}

/// Members of two releases must derive the same keys, and sign the same bytes.
#[test]
fn keys_and_signatures_are_pinned() {
    let pinned = [Scheme::Ed25519, Scheme::Bls].map(|scheme| {
        let signer = &quartet(scheme).0[0];
        hex::encode(&digest_of(&(signer.public_key(), signer.sign(&VOTE)))[..8])
    });
    assert_eq!(pinned, ["6360a0423cfcc920", "b98c6fd781203dd8"]);
}
