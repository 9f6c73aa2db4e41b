//! Alarms, and getting space back.

use super::*;

#[test]
fn an_alarm_that_is_raised_by_hand_refuses_writes_on_all_members_until_it_is_disarmed() {
    let cluster = start(2);
    let (operator, client) = (Client::of(&cluster, 0), Client::of(&cluster, 1));
    let page = |path| http_get(cluster.etcd_ports[1], path).unwrap();
    client.put("key", "value").unwrap();
    for (kind, refusal, readiness) in
        [(alarm::Kind::Nospace, Error::NO_SPACE, 200), (alarm::Kind::Corrupt, Error::CORRUPT, 503)]
    {
        let act = |action: alarm_request::Action| {
            let request = AlarmRequest { action: action.into(), member_id: 7, alarm: kind.into() };
            operator.call::<AlarmResponse>("Maintenance/Alarm", request).unwrap().alarms.len()
        };
        assert_eq!(act(alarm_request::Action::Activate), 1);
        assert_eq!(
            (client.put("key", "other"), client.get("key")),
            (Err(refusal), Ok("value".into()))
        );
        assert_eq!(
            page("/health").1,
            format!(r#"{{"health":"false","reason":"ALARM {}"}}"#, kind.as_str_name())
        );
        assert_eq!(page("/readyz").0, readiness);
        assert_eq!([(); 2].map(|()| act(alarm_request::Action::Deactivate)), [1, 0]);
        client.put("key", "value").unwrap();
    }
}

#[test]
fn a_physical_compaction_frees_the_quota_and_a_defragmentation_the_disk() {
    let cluster = start(1);
    let client = Client::of(&cluster, 0);
    let used_mib =
        || client.call::<StatusResponse>("Maintenance/Status", ()).unwrap().db_size_in_use >> 20;
    let defragmented_mib = || {
        client.call::<Done>("Maintenance/Defragment", ()).unwrap();
        cluster.status(0).unwrap().store_file_bytes >> 20
    };
    let revision = (0..30).map(|_| client.put("key", vec![7; 1 << 20]).unwrap()).max().unwrap();
    assert!(used_mib() == 30 && defragmented_mib() >= 30);
    client.call::<Done>("KV/Compact", CompactionRequest { revision, physical: true }).unwrap();
    assert_eq!(used_mib(), 1);
    assert!(defragmented_mib() < 12);
}
