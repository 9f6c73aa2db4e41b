//! Exports, and clusters that start from them. `scripts/check_files.py` has real servers read and write such files.

use std::fs;

use hedgerow::Engine;
use hedgerow_bench::Cluster;

use crate::common::*;

#[test]
fn an_export_is_verified_restored_and_imported() {
    let (old, scratch) =
        (Cluster::start(BINARY.as_ref(), 1).unwrap(), tempfile::tempdir().unwrap());
    let (client, file) = (&mut old.client(0).unwrap(), scratch.path().join("dump.rdb"));
    ["RPUSH list a b", "SET lock 1 EX 1000", "HSETEX hash EX 1000 FIELDS 1 a 1"]
        .iter()
        .for_each(|it| _ = call(client, it));
    let export =
        |flags: &[&str]| old.administer(&["export"], &[&["--redis", text(&file)], flags].concat());
    assert!(export(&[]).unwrap_err().to_string().contains("--for"));
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    assert!(export(&["--for", "redis"]).unwrap().contains("3 keys"));

    let new = Cluster::start_from(BINARY.as_ref(), 2, None, &["restore", text(&file)]).unwrap();
    let copy = &mut new.client(1).unwrap();
    assert_eq!([call(copy, "LINDEX list 1"), call(copy, "HGET hash a")], ["b", "1"]);
    assert!((900..=1000).contains(&call(copy, "TTL lock").parse().unwrap()));
    let into = format!("--into=redis://127.0.0.1:{}", new.redis_ports[0]);
    assert_refused(&["import", text(&file), &into], "give --replace");

    let (whole, target) = (fs::read(&file).unwrap(), scratch.path().join("new"));
    fs::write(&file, &whole[..whole.len() - 9]).unwrap();
    assert_refused(&["verify", text(&file)], "cut short");
    assert_refused(&["import", text(&file), &into, "--replace"], "cut short");
    assert_refused(
        &["restore", text(&file), text(&target), "--member", "a=127.0.0.1:1"],
        "cut short",
    );
    assert_eq!((call(copy, "DBSIZE"), target.exists()), ("3".into(), false));
}

#[test]
fn a_cluster_of_hotstuff_is_exported_too_and_no_other_file_is_overwritten() {
    let cluster = Cluster::start_with(BINARY.as_ref(), 4, None, Engine::HotStuff).unwrap();
    let (client, file) = (&mut cluster.client(0).unwrap(), cluster.directory().join("dump.rdb"));
    assert_eq!(call(client, "SET a 1"), "OK");
    assert!(call(client, "SYNC").contains("hedgerow export"));
    assert!(cluster.administer(&["export"], &["--redis", text(&file)]).unwrap().contains("1 keys"));
    fs::write(&file, "notes").unwrap();
    assert!(
        cluster
            .administer(&["export"], &["--redis", text(&file)])
            .unwrap_err()
            .to_string()
            .contains("no export")
    );
}
