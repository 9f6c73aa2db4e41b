//! Several groups on the same hosts.

use std::sync::Arc;

use hedgerow_disk::MemoryDirectory;
use hedgerow_replica::{Config, Contact, Event, GroupId, MemberId, Operation};

use crate::common::{Process, config, time};

const OTHER: GroupId = GroupId(300);

/// Hosts 0 to 2 are the root group, and hosts 1 to 3 the other.
struct Hosts {
    processes: [Process; 4],
    ticks: u64,
}

impl Hosts {
    fn start() -> Self {
        let contact = |host| Contact {
            id: MemberId(host),
            name: format!("m{host}"),
            address: format!("host:{host}"),
            key: None,
        };
        let mut processes: [Process; 4] = Default::default();
        for (group, hosts) in [(GroupId::ROOT, 0..3), (OTHER, 1..4)] {
            for host in hosts.clone() {
                let founder = config(MemberId(host), hosts.clone().map(contact).collect());
                let config =
                    Config { group, entropy: founder.entropy + u128::from(host), ..founder };
                processes[host as usize].open(config, Arc::new(MemoryDirectory::default()));
            }
        }
        for process in &mut processes {
            process.io.events.extend((0..4).map(MemberId).map(Event::LinkUp));
        }
        Self { processes, ticks: 0 }
    }

    fn ask(&mut self, host: usize, group: GroupId, operation: Operation) -> String {
        self.processes[host].driver.request(time(self.ticks), group, operation, ());
        loop {
            self.ticks += 100;
            for from in 0..self.processes.len() {
                self.processes[from].take_turn(time(self.ticks));
                for (to, message) in std::mem::take(&mut self.processes[from].io.sent) {
                    self.processes[to.0 as usize]
                        .io
                        .events
                        .push(Event::Message(MemberId(from as u64), message));
                }
            }
            if let Some(answer) = self.processes[host].io.answer.take() {
                return answer;
            }
        }
    }

    /// The commands that a group has run, without their times and random numbers.
    fn commands(&mut self, host: usize, group: GroupId) -> Vec<String> {
        let text = self.ask(host, group, Operation::Query("".into()));
        text.split_whitespace().map(|entry| entry.split('@').next().unwrap().to_owned()).collect()
    }
}

#[test]
fn groups_share_their_hosts_links_and_keep_their_logs_apart() {
    let mut hosts = Hosts::start();
    for (host, group, command) in
        [(1, GroupId::ROOT, "a"), (1, OTHER, "x"), (0, GroupId::ROOT, "b"), (3, OTHER, "y")]
    {
        hosts.ask(host, group, Operation::Command(command.into()));
    }
    assert_eq!(hosts.commands(2, GroupId::ROOT), ["a", "b"]);
    assert_eq!(hosts.commands(2, OTHER), ["x", "y"]);
    assert_eq!(hosts.processes[0].io.peers, [1, 2].map(MemberId));
    assert_eq!(hosts.processes[1].io.peers, [0, 2, 3].map(MemberId));
}
