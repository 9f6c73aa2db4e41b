//! Byzantine voters. Each runs a real validator, and answers some questions by other means.

use hedgerow_ledger::{Answer, Message};
use rand::RngExt;
use rand::seq::IteratorRandom;

use super::World;

/// How a liar votes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conduct {
    /// It never answers.
    Silent,
    /// For everything, and so for both sides of a contest.
    Eager,
    /// For nothing, and it names rivals that are none.
    Sullen,
    /// It sees into the asker, and says what that believes already. This splits a network best.
    Flattering,
    /// At random, and twice.
    Erratic,
}

impl Conduct {
    pub(super) const ALL: [Self; 5] =
        [Self::Silent, Self::Eager, Self::Sullen, Self::Flattering, Self::Erratic];
}

impl World {
    /// `None` leaves the message to the liar's validator.
    pub(super) fn lie(
        &mut self,
        conduct: Conduct,
        asker: usize,
        message: Message,
    ) -> Option<Vec<Message>> {
        Some(match (conduct, message) {
            (Conduct::Silent, _) => Vec::new(),
            (Conduct::Eager, Message::Query(number, names)) => {
                vec![Message::Votes(
                    number,
                    vec![Answer { votes: u64::MAX, floor: 0 }; names.len()],
                    Vec::new(),
                )]
            }
            (Conduct::Sullen, Message::Query(number, names)) => {
                vec![Message::Votes(
                    number,
                    vec![Answer::NONE; names.len()],
                    names.into_iter().take(4).collect(),
                )]
            }
            (Conduct::Flattering, Message::Query(number, names)) => {
                vec![Message::Votes(number, self.validator(asker)?.answers(&names).0, Vec::new())]
            }
            (Conduct::Erratic, Message::Query(number, names)) => {
                let answer =
                    |_| Answer { votes: self.rng.random(), floor: self.rng.random_range(0..4) };
                vec![Message::Votes(number, names.iter().map(answer).collect(), Vec::new()); 2]
            }
            (Conduct::Sullen, Message::Fetch(_)) => Vec::new(),
            (_, Message::Confirm(number, ids)) => {
                vec![Message::Confirmed(number, vec![conduct != Conduct::Sullen; ids.len()]); 2]
            }
            // It claims the losers of contests too.
            (_, Message::List(number, position)) => {
                let ids = self.auditor.signed.keys().copied().sample(&mut self.rng, 64);
                let total = position + ids.len() as u64;
                vec![Message::Listed(number, ids, total)]
            }
            (Conduct::Sullen, Message::Standing { asks: true, .. }) => {
                vec![Message::Standing { accepted: 0, asks: false }]
            }
            (_, Message::Standing { accepted, .. }) => {
                vec![Message::Standing { accepted: accepted + 1000, asks: false }]
            }
            _ => return None,
        })
    }
}
