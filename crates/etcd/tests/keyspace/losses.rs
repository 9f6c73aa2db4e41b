//! Keys of the tables that are damaged on every member.

use hedgerow_etcd::Code;
use hedgerow_machine::LostHashes;

use super::*;

const KEYS: usize = 150;

/// The keys are long, so that the ordered maps have several pages.
fn key(number: usize) -> String {
    format!("{number:0100}")
}

/// Every third key has a lease, and every tenth has been deleted. Each has an older version.
fn filled() -> Server {
    let mut server = Server::new();
    for number in 0..KEYS {
        let lease = if number % 3 == 0 { 1 + number as i64 } else { 0 };
        if lease != 0 {
            server.run(Op::LeaseGrant, &GrantRequest { id: lease, ttl: 100 });
        }
        server.put(key(number), 0);
        server.put(key(number), lease);
        if number % 10 == 0 {
            server.run(
                Op::DeleteRange,
                &DeleteRequest { key: key(number).into(), ..Default::default() },
            );
        }
    }
    server
}

impl Server {
    /// The hashes of what that table holds.
    fn hashes_in(&mut self, name: &str) -> Vec<u64> {
        let (_, table) = self.keyspace.tables().into_iter().find(|it| it.0 == name).unwrap();
        table.scan(0..=u64::MAX).map(|pair| table.hash(pair.unwrap().0)).collect()
    }

    fn lose(&mut self, names: &[&str], hashes: std::ops::RangeInclusive<u64>) {
        for (_, table) in self.keyspace.tables().into_iter().filter(|it| names.contains(&it.0)) {
            let keys = Vec::from_iter(table.scan(hashes.clone()).map(|it| it.unwrap().0.to_vec()));
            keys.iter().for_each(|key| table.delete(key));
        }
        let lost =
            names.iter().map(|&name| LostHashes { table: name.into(), hashes: hashes.clone() });
        self.keyspace.on_loss(&Vec::from_iter(lost));
        self.restart();
    }

    fn get(&mut self, number: usize) -> Result<Vec<KeyValue>, Error> {
        let request = RangeRequest { key: key(number).into(), ..Default::default() };
        self.call(Op::Range, &request).map(|it: RangeResponse| it.kvs)
    }

    /// Returns how many keys are lost. All others must be as they were, and nothing may be left once all are deleted.
    fn check_against(mut self, whole: &[Vec<KeyValue>]) -> usize {
        let mut lost = Vec::new();
        for (number, whole) in whole.iter().enumerate() {
            match self.get(number) {
                Ok(kvs) => assert_eq!(&kvs, whole),
                Err(error) => {
                    assert!(error.code == Code::DATA_LOSS && error.message.contains(&key(number)));
                    lost.push(number);
                }
            }
        }
        assert_eq!(self.keyspace.lost_keys(), lost.len() as u64);
        assert_eq!(self.count(0).is_err(), !lost.is_empty());
        let before = self.keyspace.revision();
        for &number in &lost {
            let put = PutRequest { key: key(number).into(), ..Default::default() };
            assert_eq!(self.attempt(Op::Put, &put).unwrap_err().code, Code::DATA_LOSS);
            self.run(
                Op::DeleteRange,
                &DeleteRequest { key: key(number).into(), ..Default::default() },
            );
            assert_eq!(self.get(number), Ok(Vec::new()));
            let past =
                RangeRequest { key: key(number).into(), revision: before, ..Default::default() };
            assert_eq!(self.attempt(Op::Range, &past).unwrap_err().code, Code::DATA_LOSS);
        }
        self.settle();
        let unleased = whole
            .iter()
            .enumerate()
            .filter(|(number, kvs)| !lost.contains(number) && kvs.iter().any(|it| it.lease == 0));
        assert_eq!(self.count(0), Ok(unleased.count() as i64), "the leases have ended");
        let (key, range_end) = everything();
        self.run(Op::DeleteRange, &DeleteRequest { key, range_end, ..Default::default() });
        self.put("last", 0);
        self.compact();
        self.settle();
        assert_eq!((self.restart(), self.keyspace.lost_keys()), (2, 0), "an event and its head");
        assert_eq!(self.keyspace.used_bytes(), 64 + 9);
        lost.len()
    }
}

fn whole_keys() -> Vec<Vec<KeyValue>> {
    let mut server = filled();
    (0..KEYS).map(|number| server.get(number).unwrap()).collect()
}

#[test]
fn what_can_be_worked_out_again_costs_no_key_and_no_history() {
    let whole = whole_keys();
    for tables in [&["etcd.heads"][..], &["etcd.order"], &["etcd.heads", "etcd.order"]] {
        let mut server = filled();
        server.lose(tables, 0..=u64::MAX);
        assert_eq!(server.count(5), Ok(1));
        assert_eq!(server.check_against(&whole), 0);
    }
}

#[test]
fn a_key_whose_latest_event_is_lost_fails_until_it_is_deleted() {
    let whole = whole_keys();
    let losses = filled().hashes_in("etcd.events").into_iter().step_by(16).map(|hash| {
        let mut server = filled();
        server.lose(&["etcd.events"], hash..=hash);
        let past = RangeRequest { key: "other".into(), revision: 5, ..Default::default() };
        assert_eq!(server.attempt(Op::Range, &past), Err(Error::COMPACTED));
        server.check_against(&whole)
    });
    assert_eq!(std::collections::BTreeSet::from_iter(losses), [0, 1].into());
}

#[test]
fn no_key_is_wrong_or_outlives_its_lease_whatever_is_lost() {
    let whole = whole_keys();
    for tables in [
        &["etcd.leases"][..],
        &["etcd.events", "etcd.heads"],
        &["etcd.events", "etcd.order", "etcd.leases"],
    ] {
        for hashes in [0..=u64::MAX / 2, u64::MAX / 4..=u64::MAX, 0..=u64::MAX] {
            let mut server = filled();
            server.lose(tables, hashes);
            server.check_against(&whole);
        }
    }
}

#[test]
fn a_key_that_was_being_deleted_does_not_come_back_as_lost() {
    let mut server = filled();
    server.keyspace.set_allowance(24);
    let (key, range_end) = everything();
    server.run(Op::DeleteRange, &DeleteRequest { key, range_end, ..Default::default() });
    assert_eq!(
        server.call_once::<()>(
            Op::Put,
            &PutRequest { key: self::key(KEYS - 1).into(), ..Default::default() }
        ),
        Err(Error::BEING_DELETED)
    );
    server.lose(&["etcd.events"], 0..=u64::MAX / 2);
    assert_eq!((server.keyspace.lost_keys(), server.count(0)), (0, Ok(0)));
}
