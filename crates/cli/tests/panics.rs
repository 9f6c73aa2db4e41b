//! A state machine that panics on a command, in nodes of the library that the binary administers.

use std::io::{self, Cursor, Read};
use std::path::Path;
use std::process::Output;
use std::time::Duration;

use hedgerow::{
    Administrator, Client, Context, Engine, Error, Halt, LogTime, Member, Node, Options,
    RequestError, StateMachine, Status,
};
use hedgerow_bench::free_ports;
use tempfile::TempDir;

use crate::common::{hedgerow, text};

/// Appends each command to a text. Unless it is fixed, it panics half way through any that ends in `!`.
#[derive(Default)]
struct Text {
    text: Vec<u8>,
    is_fixed: bool,
}

impl StateMachine for Text {
    fn apply(&mut self, command: &[u8], _: &mut Context) -> Vec<u8> {
        self.text.extend(command);
        assert!(self.is_fixed || !command.ends_with(b"!"));
        Vec::new()
    }

    fn query(&self, _: &[u8], _: LogTime) -> Vec<u8> {
        self.text.clone()
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.text.clone()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.text.clear();
        snapshot.read_to_end(&mut self.text).map(drop)
    }
}

struct Nodes {
    directory: TempDir,
    nodes: Vec<Node>,
}

fn member(at: usize, port: u16) -> Member {
    Member::new(&format!("m{at}"), &format!("127.0.0.1:{port}")).unwrap()
}

async fn start(directory: &Path, member: usize, is_fixed: bool) -> Node {
    let machine = Text { is_fixed, ..Text::default() };
    Node::start(directory.join(format!("m{member}")), machine, Options::default()).await.unwrap()
}

async fn until<T>(node: &Node, find: impl Fn(Status) -> Option<T>) -> T {
    let poll = async {
        loop {
            match find(node.status().await.unwrap()) {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), poll).await.unwrap()
}

async fn ready(node: &Node) {
    until(node, |status| status.ready.then_some(())).await;
}

async fn halt(node: &Node) -> Halt {
    until(node, |status| status.halt).await
}

async fn read(client: &Client) -> String {
    loop {
        if let Ok(text) = client.query("").await {
            return String::from_utf8(text).unwrap();
        }
    }
}

impl Nodes {
    async fn start(engine: Engine, are_fixed: &[bool]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let ports = free_ports(are_fixed.len()).unwrap().into_iter().enumerate();
        let members = Vec::from_iter(ports.map(|(at, port)| member(at, port)));
        hedgerow::init(&directory, &members, engine).unwrap();
        let mut nodes = Vec::new();
        for (member, &is_fixed) in are_fixed.iter().enumerate() {
            nodes.push(start(directory.path(), member, is_fixed).await);
        }
        for node in &nodes {
            ready(node).await;
        }
        Self { directory, nodes }
    }

    async fn restart(&mut self, member: usize, is_fixed: bool) {
        _ = self.nodes[member].stop().await;
        self.nodes[member] = start(self.directory.path(), member, is_fixed).await;
    }

    /// Starts each member again once it asks for that.
    async fn restart_when_asked(&mut self, is_fixed: bool) {
        for member in 0..self.nodes.len() {
            assert!(matches!(self.nodes[member].stopped().await, Err(Error::MustRestart)));
            self.restart(member, is_fixed).await;
        }
    }

    async fn common_halt(&self) -> Halt {
        let first = halt(&self.nodes[0]).await;
        for node in &self.nodes {
            assert_eq!(halt(node).await.command, first.command);
        }
        first
    }

    /// Stops all, once m0's disk holds what has been decided. A decision is synced only with a later vote.
    async fn stop_with_decisions_synced(&mut self, is_fixed: bool) {
        self.nodes[2].stop().await.unwrap();
        self.nodes[1].stop().await.unwrap();
        let decisions = self.nodes[0].status().await.unwrap().decisions;
        // Each start of a member puts a batch into the log, and this one needs m0's vote.
        self.restart(1, is_fixed).await;
        until(&self.nodes[0], |status| (status.decisions > decisions).then_some(())).await;
        self.nodes[0].stop().await.unwrap();
        _ = self.nodes[1].stop().await;
    }

    fn run(&self, command: &str, arguments: &str) -> tokio::task::JoinHandle<Output> {
        let mut words = vec![command.to_owned(), text(self.directory.path()).to_owned()];
        words.extend(arguments.split_whitespace().map(String::from));
        tokio::task::spawn_blocking(move || hedgerow(&Vec::from_iter(words.iter().map(|it| &**it))))
    }

    async fn assert_refused(&self, position: u64, cause: &str) {
        let error =
            String::from_utf8(self.run("skip", &position.to_string()).await.unwrap().stderr)
                .unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn members_that_all_panic_go_on_voting_and_skip_leaves_out_that_command_alone_for_good() {
    let mut cluster = Nodes::start(Engine::QuePaxa, &[false; 3]).await;
    let mut replies = Vec::new();
    for command in ["a", "b!", "c"] {
        replies.push(cluster.nodes[0].submit(hedgerow::Request::Command(command.into())).await);
    }
    for (reply, expected) in replies.into_iter().zip([true, false, false]) {
        assert_eq!(reply.await.is_ok(), expected);
    }
    let Halt { position, .. } = cluster.common_halt().await;
    assert_eq!(cluster.nodes[1].propose("refused").await, Err(RequestError::NotExecuted));
    let status = cluster.run("status", "").await.unwrap();
    let line = format!("m2 has stopped applying at position {position}");
    assert!(!status.status.success() && String::from_utf8(status.stdout).unwrap().contains(&line));
    cluster.assert_refused(position + 1, &format!("has halted at position {position}")).await;

    cluster.nodes[2].stop().await.unwrap();
    cluster.assert_refused(position, "m2 may have applied it").await;
    let decisions = cluster.nodes[0].status().await.unwrap().decisions;
    cluster.restart(2, false).await;
    assert_eq!(halt(&cluster.nodes[2]).await.position, position);
    // Each start of a member puts a batch into the log.
    until(&cluster.nodes[0], |status| (status.decisions > decisions).then_some(())).await;

    let skip = cluster.run("skip", &position.to_string());
    cluster.restart_when_asked(false).await;
    assert!(skip.await.unwrap().status.success());
    cluster.nodes[1].propose("d").await.unwrap();
    cluster.restart(0, true).await;
    let directory = cluster.directory.path();
    let newcomer = member(3, free_ports(1).unwrap()[0]);
    ready(&cluster.nodes[0]).await;
    Administrator::open(directory).unwrap().add(&newcomer).await.unwrap();
    cluster.nodes.push(start(directory, 3, true).await);
    for node in &cluster.nodes {
        ready(node).await;
        assert_eq!(read(node.client()).await, "acd");
    }
}

#[tokio::test]
async fn a_member_that_panics_alone_starts_again_once_and_its_command_cannot_be_skipped() {
    let mut cluster = Nodes::start(Engine::QuePaxa, &[true, true, false]).await;
    cluster.nodes[0].propose("a!").await.unwrap();
    assert!(matches!(cluster.nodes[2].stopped().await, Err(Error::MustRestart)));
    cluster.restart(2, false).await;
    let Halt { position, .. } = halt(&cluster.nodes[2]).await;
    cluster.assert_refused(position, "m0 has got past").await;

    // The halted member's vote makes the quorum.
    cluster.nodes[1].stop().await.unwrap();
    while cluster.nodes[0].propose("b").await == Err(RequestError::NotExecuted) {}
    cluster.restart(2, true).await;
    assert_eq!(read(cluster.nodes[2].client()).await, "a!b");
}

#[tokio::test]
async fn a_request_is_skipped_under_hotstuff_too_and_its_client_goes_on() {
    let mut cluster = Nodes::start(Engine::HotStuff, &[false; 4]).await;
    let client = Client::connect(cluster.directory.path()).await.unwrap();
    read(&client).await;
    client.propose("a").await.unwrap();
    let poison = client.submit(hedgerow::Request::Command("b!".into())).await;
    let skip = cluster.run("skip", &format!("{} --force", cluster.common_halt().await.position));
    cluster.restart_when_asked(true).await;
    assert!(skip.await.unwrap().status.success());
    assert_eq!(poison.await, Err(RequestError::OutcomeUnknown));
    assert_eq!(read(&client).await, "a");
}

#[tokio::test]
async fn a_command_that_an_earlier_release_has_answered_is_not_skipped() {
    let mut cluster = Nodes::start(Engine::QuePaxa, &[true]).await;
    cluster.nodes[0].propose("a!").await.unwrap();
    cluster.restart(0, false).await;
    cluster.assert_refused(cluster.common_halt().await.position, "may have been applied").await;
    cluster.restart(0, true).await;
    assert_eq!(read(cluster.nodes[0].client()).await, "a!");
}

#[tokio::test]
async fn a_learner_that_has_no_state_yet_holds_up_no_skip_and_leaves_the_command_out_too() {
    let mut cluster = Nodes::start(Engine::QuePaxa, &[false; 3]).await;
    let newcomer = member(3, free_ports(1).unwrap()[0]);
    Administrator::open(&cluster.directory).unwrap().add(&newcomer).await.unwrap();
    cluster.nodes[0].propose("a").await.unwrap();
    cluster.nodes[0].propose("b!").await.unwrap_err();
    let position = cluster.common_halt().await.position;
    let learner = start(cluster.directory.path(), 3, true).await;
    let skip = cluster.run("skip", &format!("{position} --force"));
    cluster.restart_when_asked(false).await;
    assert!(skip.await.unwrap().status.success());
    assert_eq!(read(learner.client()).await, "a");
}

#[tokio::test]
async fn if_a_member_is_lost_another_is_salvaged_without_the_command_and_takes_no_part_again() {
    let mut cluster = Nodes::start(Engine::QuePaxa, &[false; 3]).await;
    cluster.nodes[0].propose("a").await.unwrap();
    cluster.nodes[0].propose("b!").await.unwrap_err();
    cluster.common_halt().await;
    cluster.stop_with_decisions_synced(false).await;
    let (old, new) = (cluster.directory.path(), tempfile::tempdir().unwrap());
    let start_first = |options| Node::start(old.join("m0"), Text::default(), options);
    let halted = start_first(Options::default().salvage()).await.unwrap();
    assert!(matches!(halted.stopped().await, Err(Error::MustRestart)));
    let salvaged = start_first(Options::default().salvage()).await.unwrap();
    let only = format!("--member=m0=127.0.0.1:{}", free_ports(1).unwrap()[0]);
    let rebuilt = cluster.run("rebuild", &format!("{} {only}", text(new.path()))).await.unwrap();
    assert!(rebuilt.status.success(), "{rebuilt:?}");
    assert_eq!(read(start(new.path(), 0, false).await.client()).await, "a");
    salvaged.stop().await.unwrap();
    let refusal = start_first(Options::default()).await.unwrap_err();
    assert!(refusal.to_string().contains("must not take part again"), "{refusal}");
}

#[tokio::test]
async fn a_salvage_never_leaves_out_a_command_that_another_release_has_answered() {
    let mut cluster = Nodes::start(Engine::QuePaxa, &[true; 3]).await;
    let data = cluster.directory.path().join("m0");
    cluster.nodes[0].propose("a!").await.unwrap();
    cluster.stop_with_decisions_synced(true).await;
    let salvage = |is_fixed| {
        Node::start(&data, Text { is_fixed, ..Text::default() }, Options::default().salvage())
    };
    let new = tempfile::tempdir().unwrap();
    let arguments =
        format!("{} --member=m0=127.0.0.1:{}", text(new.path()), free_ports(1).unwrap()[0]);
    let halted = salvage(false).await.unwrap();
    halt(&halted).await;
    let refusal = cluster.run("rebuild", &arguments).await.unwrap().stderr;
    assert!(String::from_utf8(refusal).unwrap().contains("m0 has halted"));
    halted.stop().await.unwrap();

    let _salvaged = salvage(true).await.unwrap();
    let rebuilt = cluster.run("rebuild", &arguments).await.unwrap();
    assert!(rebuilt.status.success(), "{rebuilt:?}");
    assert_eq!(read(start(new.path(), 0, true).await.client()).await, "a!");
}
