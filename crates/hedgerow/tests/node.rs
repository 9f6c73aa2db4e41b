//! The library as its users see it: real files, real sockets, and a machine of their own.

use std::io::{self, Cursor, Read};
use std::path::Path;

use hedgerow::{
    COMMAND_BYTES_MAX, Context, Engine, Error, LogTime, Member, Node, Options, Request,
    RequestError, Response, SlowReply, StateMachine,
};
use hedgerow_net::free_ports;
use tempfile::TempDir;

/// Keeps the first byte of every command.
#[derive(Default)]
struct Initials(Vec<u8>);

impl StateMachine for Initials {
    fn apply(&mut self, command: &[u8], _: &mut Context) -> Vec<u8> {
        self.0.extend(command.first());
        self.0.clone()
    }

    fn query(&self, query: &[u8], _: LogTime) -> Vec<u8> {
        assert_ne!(query, b"panic");
        self.0.clone()
    }

    fn begin_query(&self, query: &[u8], now: LogTime) -> Response {
        match query {
            b"panic on a worker" => Response::Slow(SlowReply::new(Default::default(), || panic!())),
            _ => Response::Ready(self.query(query, now)),
        }
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.0.clone()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.0.clear();
        snapshot.read_to_end(&mut self.0).map(drop)
    }
}

fn members(size: usize) -> Vec<Member> {
    let member = |(at, port)| Member::new(&format!("m{at}"), &format!("127.0.0.1:{port}")).unwrap();
    free_ports(size).unwrap().into_iter().enumerate().map(member).collect()
}

fn init(size: usize) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    hedgerow::init(&directory, &members(size), Engine::QuePaxa).unwrap();
    directory
}

async fn start(directory: &Path, member: usize) -> Result<Node, Error> {
    Node::start(directory.join(format!("m{member}")), Initials::default(), Options::default()).await
}

/// On a busy machine a quorum may be slow to form, and this error is safe to retry.
async fn patiently(node: &Node, request: Request) -> Vec<u8> {
    for _ in 0..20 {
        match node.submit(request.clone()).await.await {
            Err(RequestError::NotExecuted) => {}
            other => return other.unwrap(),
        }
    }
    panic!("no quorum formed");
}

#[tokio::test]
async fn a_member_that_fell_behind_the_log_catches_up_by_a_checkpoint_and_restarts_from_it() {
    let directory = init(3);
    let mut nodes = Vec::new();
    for member in 0..3 {
        nodes.push(start(directory.path(), member).await.unwrap());
    }
    let mut expected = patiently(&nodes[2], Request::Command("!".into())).await;
    nodes[2].stop().await.unwrap();
    // Three checkpoints' worth.
    for _ in 0..28 {
        let command = vec![expected.len() as u8; 4 << 20];
        expected = patiently(&nodes[expected.len() % 2], Request::Command(command)).await;
    }
    for _ in 0..2 {
        let node = start(directory.path(), 2).await.unwrap();
        assert_eq!(patiently(&node, Request::Query(Vec::new())).await, expected);
        node.stop().await.unwrap();
        assert!(
            hedgerow::check(directory.path().join("m2"), &Options::default()).unwrap().checkpointed
                > 0
        );
    }
}

#[tokio::test]
async fn pipelined_commands_run_in_order_and_survive_a_restart() {
    let directory = init(1);
    let node = start(directory.path(), 0).await.unwrap();
    patiently(&node, Request::Command(Vec::new())).await;
    let mut pending = Vec::new();
    for byte in 0..=255 {
        pending.push(node.submit(Request::Command(vec![byte])).await);
    }
    for (byte, reply) in (0..=255).zip(pending) {
        assert_eq!(reply.await.unwrap(), Vec::from_iter(0..=byte));
    }
    assert_eq!(node.propose(vec![0; COMMAND_BYTES_MAX + 1]).await, Err(RequestError::TooLarge));
    assert!(matches!(start(directory.path(), 0).await, Err(Error::Locked(_))));

    node.stop().await.unwrap();
    assert_eq!(node.propose("late").await, Err(RequestError::NotExecuted));
    let node = start(directory.path(), 0).await.unwrap();
    assert_eq!(patiently(&node, Request::Query(Vec::new())).await, Vec::from_iter(0..=255));
}

#[tokio::test]
async fn a_panic_in_a_query_stops_the_node_and_hangs_nobody() {
    let directory = init(1);
    let node = start(directory.path(), 0).await.unwrap();
    assert_eq!(node.query("panic").await, Err(RequestError::NotExecuted));
    assert!(matches!(node.stopped().await, Err(Error::Panicked)));
}

#[tokio::test]
async fn a_panic_on_a_worker_fails_only_its_request() {
    let directory = init(1);
    let node = start(directory.path(), 0).await.unwrap();
    assert_eq!(patiently(&node, Request::Command("a".into())).await, b"a");
    assert_eq!(node.query("panic on a worker").await, Err(RequestError::OutcomeUnknown));
    assert_eq!(patiently(&node, Request::Command("b".into())).await, b"ab");
}

#[tokio::test]
async fn another_clusters_data_is_refused() {
    let (ours, theirs) = (init(1), init(1));
    start(theirs.path(), 0).await.unwrap().stop().await.unwrap();
    std::fs::rename(theirs.path().join("m0/data"), ours.path().join("m0/data")).unwrap();
    let refusal = start(ours.path(), 0).await.unwrap_err();
    assert!(
        matches!(&refusal, Error::Settings(why) if why.to_string().contains("another cluster")),
        "{refusal}"
    );
}

#[tokio::test]
async fn a_backup_is_whole_though_its_calls_are_cancelled_and_a_failed_one_never_ends() {
    let directory = init(1);
    let node = start(directory.path(), 0).await.unwrap();
    let expected = patiently(&node, Request::Command("kept".into())).await;
    let (mut backup, mut too_late, mut bytes) = (node.backup(), node.backup(), Vec::new());
    loop {
        tokio::select! {
            biased;
            part = backup.next() => match part.unwrap() {
                Some(part) => bytes.extend(part),
                None => break,
            },
            () = tokio::task::yield_now() => {}
        }
    }
    drop(backup);
    node.stop().await.unwrap();
    for _ in 0..2 {
        assert!(matches!(too_late.next().await, Err(Error::Refused(_))));
    }

    let (file, restored) = (directory.path().join("backup"), directory.path().join("restored"));
    std::fs::write(&file, bytes).unwrap();
    hedgerow::restore(file, &restored, &members(1), Engine::QuePaxa, |_, _| {}).unwrap();
    let node = start(&restored, 0).await.unwrap();
    assert_eq!(patiently(&node, Request::Query(Vec::new())).await, expected);
}
