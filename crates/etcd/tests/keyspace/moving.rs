//! Following another cluster, and etcd's own file.

use std::io::Cursor;

use hedgerow_etcd::snapshot::SnapshotFile;

use super::*;

fn follow(
    server: &mut Server,
    action: follow_request::Action,
    run: u64,
) -> Result<Option<Follower>, Error> {
    server
        .call(Op::Follow, &FollowRequest { action: action.into(), run })
        .map(|it: FollowResponse| it.follower)
}

/// A request of that run, which puts the key `key` as of `revision`.
fn change(run: u64, sequence: u64, revision: i64) -> ImportRequest {
    let kv =
        KeyValue { key: "key".into(), version: 1, mod_revision: revision, ..Default::default() };
    let follower = Some(Follower { run, sequence, source_cluster_id: 9, revision });
    ImportRequest { revision, kvs: vec![kv], follower, ..Default::default() }
}

fn all_keys(server: &mut Server) -> Vec<KeyValue> {
    let (key, range_end) = everything();
    server
        .call::<RangeResponse>(Op::Range, &RangeRequest { key, range_end, ..Default::default() })
        .unwrap()
        .kvs
}

#[test]
fn only_the_latest_request_of_the_latest_follower_may_write() {
    use follow_request::Action::{Begin, End};
    let server = &mut Server::new();
    assert_eq!(server.attempt(Op::Import, &change(1, 1, 10)), Err(Error::SUPERSEDED));
    follow(server, Begin, 1).unwrap();
    server.run(Op::Import, &change(1, 2, 20));
    server.restart();
    assert_eq!(server.attempt(Op::Import, &change(1, 1, 10)), Err(Error::SUPERSEDED));
    assert_eq!(server.attempt(Op::Import, &ImportRequest::default()), Err(Error::FOLLOWING));
    assert_eq!(
        server.attempt(Op::Put, &PutRequest { key: "a".into(), ..Default::default() }),
        Err(Error::FOLLOWING)
    );
    assert_eq!(
        server.attempt(Op::LeaseGrant, &GrantRequest { ttl: 5, id: 0 }),
        Err(Error::FOLLOWING)
    );

    assert_eq!(follow(server, Begin, 2).unwrap().map(|it| it.revision), Some(20));
    assert_eq!(server.attempt(Op::Import, &change(1, 3, 30)), Err(Error::SUPERSEDED));
    assert_eq!(follow(server, End, 1), Err(Error::SUPERSEDED));
    assert_eq!(all_keys(server)[0].mod_revision, 20);
    follow(server, End, 2).unwrap();
    assert!(server.put("a", 0) > 20);
}

#[test]
fn a_lease_has_the_time_after_following_that_it_had_before() {
    let server = &mut Server::new();
    server.run(Op::LeaseGrant, &GrantRequest { ttl: 10, id: 7 });
    server.put("leased", 7);
    follow(server, follow_request::Action::Begin, 1).unwrap();
    server.pass(3_600_000);
    follow(server, follow_request::Action::End, 0).unwrap();
    server.pass(9000);
    assert_eq!(server.count(0), Ok(1));
    server.pass(2000);
    assert_eq!(server.count(0), Ok(0));
}

#[test]
fn a_snapshot_has_the_latest_keys_although_imported_ones_come_out_of_order() {
    let server = &mut Server::new();
    server.run(Op::LeaseGrant, &GrantRequest { ttl: 10, id: -7 });
    let kv = |number: i64| KeyValue {
        key: format!("{number:04}").into(),
        value: vec![b'v'; 1500].into(),
        version: 2,
        create_revision: 1,
        mod_revision: 900 - number / 3,
        lease: -7 * (number % 2),
    };
    server.run(
        Op::Import,
        &ImportRequest { revision: 900, kvs: (0..500).map(kv).collect(), ..Default::default() },
    );
    server.put("0001", 0);
    server.run(Op::DeleteRange, &DeleteRequest { key: "0002".into(), ..Default::default() });

    let (mut dataset, mut bytes) = (server.keyspace.take_dataset(), Vec::new());
    let (keys, revision) = (all_keys(server), server.keyspace.revision());
    server.put("later", 0);
    dataset.set_sorted_keys_max(100);
    dataset.write(&mut bytes).unwrap();
    let mut file = SnapshotFile::open(Cursor::new(&bytes)).unwrap();
    assert_eq!((file.read_from(b"", usize::MAX).unwrap(), file.revision), (keys, revision));
    assert_eq!(file.leases, [StoredLease { id: -7, ttl: 10, remaining_ttl: 0 }]);

    for length in (0..bytes.len() - 32).step_by(4096) {
        assert!(SnapshotFile::open(Cursor::new(&bytes[..length])).is_err(), "{length}");
    }
}

#[test]
fn imported_users_get_no_right_more_or_less_than_etcd_gives_them() {
    let server = &mut Server::new();
    let grant =
        |kind: Kind| Permission { perm_type: kind.into(), key: "a".into(), range_end: "c".into() };
    let role = StoredRole {
        name: "both".into(),
        permissions: vec![grant(Kind::Read), grant(Kind::Write)],
    };
    let options = Some(new_user::Options { no_password: true });
    let user =
        StoredUser { name: "certified".into(), password: "hash".into(), roles: vec![], options };
    let accounts = Accounts { enabled: true, users: vec![user], roles: vec![role] };
    let import = |accounts| ImportRequest { accounts: Some(accounts), ..Default::default() };
    assert_eq!(server.attempt(Op::Import, &import(accounts.clone())), Err(Error::ROOT_LACKS_ROLE));
    server.run(Op::Import, &import(Accounts { enabled: false, ..accounts }));
    let Accounts { users, roles, .. } = server.keyspace.take_dataset().accounts().clone();
    assert_eq!(
        (&users[0].password[..], &roles[0].permissions[..]),
        ("", &[grant(Kind::Readwrite)][..])
    );
}
