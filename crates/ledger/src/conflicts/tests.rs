//! Preferences under polls that are scripted.

use bitcoin::Network;
use hedgerow_consensus::snow::Voter;
use hedgerow_disk::MemoryDirectory;
use hedgerow_store::{Options, Store};

use super::*;
use crate::{Genesis, GenesisConfig, Grant, Key, Kind, sign};

/// B(x, y), A(x) and C(y), which came in that order.
struct Overlap {
    conflicts: Conflicts,
    books: Books,
    payments: [Arc<Payment>; 3],
}

const B: usize = 0;
const A: usize = 1;
const C: usize = 2;

impl Overlap {
    fn new() -> Self {
        let key = Key::from_secret(Kind::Segwit, "01".repeat(32).parse().unwrap());
        let grant = Grant { address: key.address(Network::Regtest).to_string(), satoshis: 1000 };
        let genesis =
            Genesis::new(GenesisConfig::new(vec!["a=a:1".parse().unwrap()], vec![grant; 2]))
                .unwrap();
        let coins = Vec::from_iter(genesis.coins().map(|(name, coin)| (name, coin.clone(), &key)));
        let payments = [&coins[..], &coins[..1], &coins[1..]]
            .map(|inputs| Payment::new(&sign(inputs, vec![inputs[0].1.clone()])).unwrap());
        let store =
            Store::open_in(Arc::new(MemoryDirectory::default()), Options::default()).unwrap();
        let books = Books::open(store.into(), &genesis, Voter(0)).unwrap();
        let mut overlap =
            Self { conflicts: Conflicts::new(Parameters::default()), books, payments };
        [B, A, C].into_iter().for_each(|payment| overlap.admit(payment));
        overlap
    }

    fn admit(&mut self, payment: usize) {
        let backed = (self.payments[payment].clone(), Amount::ZERO, Vec::new());
        self.conflicts.admit(backed, Some(VertexId::LOWEST), &mut self.books, Instant::default());
    }

    fn win(&mut self, payment: usize, polls: u32) {
        for _ in 0..polls {
            let id = self.payments[payment].id();
            self.conflicts.record(
                id,
                (Verdict::Convincing, true),
                &mut self.books,
                Instant::default(),
            );
        }
    }

    fn preferred(&self) -> Vec<usize> {
        let is_preferred = |&at: &usize| {
            self.conflicts.get(self.payments[at].id()).is_some_and(|it| it.preferred_in.is_some())
        };
        (0..3).filter(is_preferred).collect()
    }
}

#[test]
fn a_payment_that_loses_one_coin_gives_up_the_other() {
    let mut overlap = Overlap::new();
    overlap.win(B, 2);
    overlap.win(A, 2);
    assert_eq!(overlap.preferred(), [B]);
    overlap.win(A, 1);
    assert_eq!(overlap.preferred(), [A, C]);
}

#[test]
fn a_rivals_win_ends_a_streak_and_a_full_streak_beats_any_confidence() {
    let (mut overlap, beta) = (Overlap::new(), Parameters::default().beta_rogue);
    for _ in 0..3 {
        overlap.win(B, beta - 1);
        overlap.win(A, 1);
    }
    assert_eq!((overlap.preferred(), overlap.books.summary.accepted), (vec![B], 0));
    overlap.win(A, beta - 1);
    assert_eq!((overlap.preferred(), overlap.conflicts.len()), (vec![C], 1));
    assert!(overlap.books.get(&overlap.payments[B].id()) == Some(Fate::Rejected));
}

#[test]
fn preferences_and_contests_outlive_their_candidates() {
    let mut overlap = Overlap::new();
    for payment in overlap.payments.clone() {
        overlap.conflicts.remove(payment.id(), Exit::Shelved, &mut overlap.books);
    }
    overlap.admit(A);
    overlap.conflicts.remove(overlap.payments[A].id(), Exit::Shelved, &mut overlap.books);
    overlap.admit(B);
    overlap.win(B, Parameters::default().beta_virtuous);
    assert_eq!((overlap.preferred(), overlap.books.summary.accepted), (vec![B], 0));
}
