//! A replicated counter: three members in one process, one of which stops.

use std::io::{self, Cursor, Read};
use std::net::TcpListener;

use hedgerow::{Context, Engine, LogTime, Member, Node, Options, StateMachine};

#[derive(Default)]
struct Counter(i64);

impl StateMachine for Counter {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        match String::from_utf8_lossy(command).parse::<i64>() {
            Ok(amount) => self.0 = self.0.saturating_add(amount),
            Err(error) => return error.to_string().into(),
        }
        self.query(b"", context.now())
    }

    fn query(&self, _query: &[u8], _now: LogTime) -> Vec<u8> {
        self.0.to_string().into()
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.0.to_le_bytes()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        let mut bytes = [0; 8];
        snapshot.read_exact(&mut bytes)?;
        self.0 = i64::from_le_bytes(bytes);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (mut members, mut free_ports) = (Vec::new(), Vec::new());
    for name in ["a", "b", "c"] {
        let port = TcpListener::bind("127.0.0.1:0")?;
        members.push(Member::new(name, &port.local_addr()?.to_string())?);
        free_ports.push(port);
    }
    drop(free_ports);
    let directory = tempfile::tempdir()?;
    hedgerow::init(&directory, &members, Engine::QuePaxa)?;

    // In production each of these is a process on a machine of its own.
    let mut nodes = Vec::new();
    for member in &members {
        let home = directory.path().join(member.name());
        nodes.push(Node::start(home, Counter::default(), Options::default()).await?);
    }

    nodes[0].propose("40").await?;
    nodes[0].stop().await?;
    nodes[1].propose("2").await?;
    let total = String::from_utf8(nodes[2].query("").await?)?;
    println!("with member a stopped, member c reads {total}");
    assert_eq!(total, "42");
    Ok(())
}
