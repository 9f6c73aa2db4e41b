//! Sentinel, subscribers and waiters, on real processes.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use hedgerow::Engine;
use hedgerow_bench::{Cluster, Network, Shape, free_ports, wait_until};
use redis::TypedCommands;
use redis::sentinel::{SentinelClient, SentinelServerType};
use rustix::process::Signal;

use crate::common::*;

/// Increments and reads a counter wherever Sentinel says, and panics if it ever goes back.
fn count(ports: &[u16], acknowledged: &AtomicI64, is_wanted: &AtomicBool) {
    let addresses = Vec::from_iter(ports.iter().map(|port| format!("redis://127.0.0.1:{port}")));
    let mut sentinel =
        SentinelClient::build(addresses, "mymaster".into(), None, SentinelServerType::Master)
            .unwrap();
    let mut use_one_connection = || -> redis::RedisResult<()> {
        let mut connection = sentinel.get_connection()?;
        connection.client_setname("counter")?;
        while is_wanted.load(SeqCst) {
            let read = connection.get_int("counter")?.unwrap_or(0) as i64;
            assert!(read >= acknowledged.load(SeqCst));
            let incremented = connection.incr("counter", 1)? as i64;
            assert!(incremented > read);
            acknowledged.store(incremented, SeqCst);
        }
        Ok(())
    };
    while is_wanted.load(SeqCst)
        && let Err(error) = use_one_connection()
    {
        eprintln!("the client looks for another member: {error}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_sentinel_client_moves_by_itself_and_its_counter_never_goes_back() {
    let network = Network::start(3).unwrap();
    let mut cluster =
        Cluster::start_with(BINARY.as_ref(), 3, Some(&network), Engine::QuePaxa).unwrap();
    static ACKNOWLEDGED: AtomicI64 = AtomicI64::new(0);
    static IS_WANTED: AtomicBool = AtomicBool::new(true);
    let sentinels = free_ports(3).unwrap();
    let restart = |cluster: &mut Cluster, member: usize| {
        cluster.serve_arguments = vec![format!("--sentinel={}", sentinels[member])];
        cluster.restart(member).unwrap();
        network.register(member, cluster.process(member).id());
        cluster.wait_until_ready(member).unwrap();
    };
    (0..3).for_each(|member| restart(&mut cluster, member));
    let ports = sentinels.clone();
    let client = std::thread::spawn(move || count(&ports, &ACKNOWLEDGED, &IS_WANTED));
    let await_progress = || {
        let goal = ACKNOWLEDGED.load(SeqCst) + 100;
        wait_until("the client goes on", || (ACKNOWLEDGED.load(SeqCst) > goal).then_some(()))
            .unwrap();
    };
    let serving = |cluster: &Cluster| {
        let serves = |&it: &usize| {
            call(&mut cluster.client(it).unwrap(), "CLIENT LIST").contains("name=counter")
        };
        wait_until("the client is found", || (0..3).find(serves)).unwrap()
    };
    for signal in [Signal::TERM, Signal::KILL] {
        await_progress();
        let member = serving(&cluster);
        cluster.process(member).signal(signal).unwrap();
        cluster.processes[member].take().unwrap().exit_status().unwrap();
        await_progress();
        restart(&mut cluster, member);
    }
    let member = serving(&cluster);
    network.shape(|from, to| Shape { is_cut: from == member || to == member, ..Shape::default() });
    await_progress();
    IS_WANTED.store(false, SeqCst);
    client.join().unwrap();
}

#[test]
fn a_subscriber_that_stops_reading_is_cut_off_and_the_others_are_not() {
    let cluster = start(3);
    let [mut publisher, mut deaf, mut attentive] = [0, 1, 1].map(|it| cluster.client(it).unwrap());
    call(&mut deaf, "SUBSCRIBE news");
    call(&mut attentive, "SUBSCRIBE news");
    let publish = format!("PUBLISH news {}", "x".repeat(1 << 20));
    let mut counts =
        (0..100).map(|_| (call(&mut publisher, &publish), attentive.reply().unwrap()).0);
    assert!(counts.position(|count| count == "1").is_some_and(|mebibytes| mebibytes >= 32));
}

#[test]
fn a_waiter_that_has_hung_up_takes_nothing() {
    let cluster = start(3);
    let [mut pusher, mut waiter] = [0, 0].map(|it| cluster.client(it).unwrap());
    let mut await_waiters = |count| {
        let waiters =
            || (call(&mut pusher, "CLIENT LIST").matches("flags=b").count() == count).then_some(());
        wait_until("the member notices", waiters).unwrap();
    };
    waiter.stream.write_all(b"BLPOP queue 0\r\n").unwrap();
    await_waiters(1);
    drop(waiter);
    await_waiters(0);
    call(&mut pusher, "RPUSH queue job");
    assert_eq!(call(&mut cluster.client(1).unwrap(), "BLMOVE queue taken LEFT LEFT 0"), "job");
}
