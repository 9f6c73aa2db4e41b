use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;

use super::{Closer, Connection, Receipt, TIMEOUT, VALUE, push_key};
use crate::RedisClient;

/// A Redis connection, with a thread that reads its replies.
pub(super) struct Pipeline {
    stream: TcpStream,
    unanswered: mpsc::Sender<(usize, Receipt)>,
    requests: Vec<u8>,
}

impl Pipeline {
    pub(super) fn connect(port: u16) -> io::Result<Self> {
        let (stream, (unanswered, sent)) = (RedisClient::connect(port)?.stream, mpsc::channel());
        stream.set_write_timeout(Some(TIMEOUT)).and(stream.set_read_timeout(Some(TIMEOUT)))?;
        let replies = BufReader::new(stream.try_clone()?);
        std::thread::spawn(move || read(replies, sent));
        Ok(Self { stream, unanswered, requests: Vec::new() })
    }
}

fn read(mut replies: impl BufRead, sent: mpsc::Receiver<(usize, Receipt)>) -> io::Result<()> {
    let mut line = Vec::new();
    for (count, receipt) in sent {
        let mut are_ok = true;
        for _ in 0..count {
            line.clear();
            replies.read_until(b'\n', &mut line)?;
            match line[..] {
                [] => return Err(io::ErrorKind::UnexpectedEof.into()),
                [b'-', ..] => are_ok = false,
                [b'$', b'0'..=b'9', ..] => _ = replies.skip_until(b'\n')?,
                _ => {}
            }
        }
        receipt.sign(are_ok);
    }
    Ok(())
}

impl Connection for Pipeline {
    fn send(&mut self, keys: &[u64], reads: bool, receipt: Receipt) -> io::Result<()> {
        let value = format!("\r\n${}\r\n{VALUE}\r\n", VALUE.len());
        let (before, after) = match reads {
            true => ("*2\r\n$3\r\nGET\r\n$16\r\n", "\r\n"),
            false => ("*3\r\n$3\r\nSET\r\n$16\r\n", &*value),
        };
        self.requests.clear();
        for &key in keys {
            self.requests.extend_from_slice(before.as_bytes());
            push_key(&mut self.requests, key);
            self.requests.extend_from_slice(after.as_bytes());
        }
        self.stream.write_all(&self.requests)?;
        self.unanswered.send((keys.len(), receipt)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn closer(&self) -> io::Result<Closer> {
        let stream = self.stream.try_clone()?;
        Ok(Box::new(move || _ = stream.shutdown(Shutdown::Both)))
    }
}
