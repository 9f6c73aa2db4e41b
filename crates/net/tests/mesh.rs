//! The mesh over real sockets on loopback.

use std::time::Duration;

use bytes::Bytes;
use hedgerow_net::{Authority, Endpoint, Event, Member, Mesh, NetError, Principal, Terms, ask};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::Receiver;

const PATIENCE: Duration = Duration::from_secs(30);

struct Cluster {
    authority: Authority,
    terms: Terms,
    members: Vec<(Mesh, Receiver<Event>)>,
}

impl Cluster {
    /// Three members, with the links from the first up.
    async fn start() -> Self {
        let (mut listeners, mut members) = (Vec::new(), Vec::new());
        for name in ["a", "b", "c"] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap().to_string();
            members.push(Member { name: name.into(), address });
            listeners.push(listener);
        }
        let terms = Terms { version: 1, cluster: 7, members, message_bytes_max: 2 << 20 };
        let authority = Authority::generate().unwrap();
        let mut cluster = Self { authority, terms, members: Vec::new() };
        for (index, listener) in listeners.into_iter().enumerate() {
            let principal = Principal::Member(&cluster.terms.members[index].name);
            let endpoint = cluster.endpoint(principal, cluster.terms.clone());
            cluster.members.push(Mesh::start(endpoint, index, listener));
        }
        for _ in 0..2 {
            cluster.next(0, |event| matches!(event, Event::LinkUp(_)).then_some(())).await;
        }
        cluster
    }

    fn endpoint(&self, principal: Principal<'_>, terms: Terms) -> Endpoint {
        let own = self.authority.issue(principal).unwrap();
        Endpoint::new(terms, &self.authority.key_pair().certificate, &own).unwrap()
    }

    async fn next<T>(&mut self, member: usize, pick: impl Fn(Event) -> Option<T>) -> T {
        loop {
            let event = tokio::time::timeout(PATIENCE, self.members[member].1.recv()).await;
            if let Some(picked) = pick(event.unwrap().unwrap()) {
                return picked;
            }
        }
    }

    async fn next_message(&mut self, member: usize) -> (usize, Bytes) {
        let message = |event| match event {
            Event::Message(from, bytes) => Some((from, bytes)),
            _ => None,
        };
        self.next(member, message).await
    }

    async fn assert_delivers(&mut self, message: Bytes) {
        assert!(self.members[0].0.send_bulk(1, message.clone()));
        assert_eq!(self.next_message(1).await, (0, message));
    }
}

#[tokio::test]
async fn messages_of_any_size_arrive_whole_and_in_order() {
    let mut cluster = Cluster::start().await;
    let sizes = [0, 1, 65_531, 65_532, 65_536, 65_537, 2 << 20, 3];
    let messages = sizes.map(|size| Bytes::from_iter((0..size).map(|at| (at % 251) as u8)));
    messages.iter().for_each(|message| assert!(cluster.members[0].0.send_bulk(1, message.clone())));
    for message in messages {
        assert_eq!(cluster.next_message(1).await, (0, message));
    }
}

#[tokio::test]
async fn an_urgent_message_overtakes_bulk_data_that_is_under_way() {
    let mut cluster = Cluster::start().await;
    let bulk = Bytes::from(vec![7; 1 << 20]);
    (0..60).for_each(|_| assert!(cluster.members[0].0.send_bulk(1, bulk.clone())));
    assert_eq!(cluster.next_message(1).await.1, bulk);
    assert!(cluster.members[0].0.send_urgent(1, b"vote"));
    let mut arrivals = Vec::new();
    for _ in 0..60 {
        arrivals.push(cluster.next_message(1).await.1);
    }
    assert!(arrivals[..30].contains(&"vote".into()));
    assert_eq!(arrivals.iter().filter(|&message| *message == bulk).count(), 59);
}

#[tokio::test]
async fn an_oversized_message_ends_the_connection_and_the_link_comes_back() {
    let mut cluster = Cluster::start().await;
    cluster.members[0].0.send_bulk(1, vec![0; 3 << 20].into());
    cluster.next(1, |event| matches!(event, Event::LinkDown(0)).then_some(())).await;
    cluster.next(0, |event| matches!(event, Event::LinkUp(1)).then_some(())).await;
    cluster.assert_delivers("again".into()).await;
}

#[tokio::test]
async fn a_peer_that_stops_reading_loses_messages_and_delays_nobody() {
    let mut cluster = Cluster::start().await;
    let bulk = Bytes::from(vec![0; 256 << 10]);
    let mut queued = 0;
    while cluster.members[0].0.send_bulk(2, bulk.clone()) {
        queued += 1;
        assert!(queued < 2000, "the queue has no bound");
        cluster.assert_delivers("vote".into()).await;
    }
    cluster.assert_delivers("vote".into()).await;
}

#[tokio::test]
async fn garbage_and_idle_strangers_only_lose_their_own_connections() {
    let mut cluster = Cluster::start().await;
    let address = cluster.terms.members[1].address.clone();
    let mut idle = Vec::new();
    for _ in 0..200 {
        idle.push(TcpStream::connect(&address).await.unwrap());
    }
    let mut garbage = TcpStream::connect(&address).await.unwrap();
    garbage.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    for mut closed in [garbage, idle.remove(0)] {
        let _ = tokio::time::timeout(PATIENCE, closed.read_to_end(&mut Vec::new())).await.unwrap();
    }
    cluster.assert_delivers("still here".into()).await;
}

#[tokio::test]
async fn only_this_clusters_administrator_is_answered() {
    let mut cluster = Cluster::start().await;
    let terms = cluster.terms.clone();
    let call = async |endpoint: Endpoint| ask(&endpoint, 1, "question".into(), PATIENCE).await;

    let newer = cluster.endpoint(Principal::Administrator, Terms { version: 2, ..terms.clone() });
    assert!(matches!(call(newer).await, Err(NetError::Version { ours: 2, theirs: 1 })));
    let other = cluster.endpoint(Principal::Administrator, Terms { cluster: 8, ..terms.clone() });
    assert!(matches!(call(other).await, Err(NetError::OtherCluster)));
    let unlisted = cluster.endpoint(Principal::Member("d"), terms.clone());
    assert!(matches!(call(unlisted).await, Err(NetError::Io(_))));
    let foreign = Authority::generate().unwrap();
    let own = foreign.issue(Principal::Administrator).unwrap();
    let stranger = Endpoint::new(terms.clone(), &foreign.key_pair().certificate, &own).unwrap();
    assert!(matches!(call(stranger).await, Err(NetError::Io(_))));

    let administrator = cluster.endpoint(Principal::Administrator, terms);
    let respond = cluster.next(1, |event| match event {
        Event::AdminCall(request, respond) => respond.send(request.slice(..5)).ok(),
        _ => None,
    });
    assert_eq!(tokio::join!(call(administrator), respond).0.unwrap(), "quest");
}

/// The stranger trusts the member, so the refusal is the member's own.
#[tokio::test]
async fn a_certificate_from_another_authority_is_refused() {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

    let mut cluster = Cluster::start().await;
    let forged = Authority::generate().unwrap().issue(Principal::Member("a")).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    let authority = cluster.authority.key_pair().certificate;
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
    let chain = vec![CertificateDer::from_pem_slice(forged.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(forged.key.as_bytes()).unwrap();
    #[allow(deprecated, reason = "only one provider is built in")]
    let config = rustls::ClientConfig::builder().with_root_certificates(roots);
    let config = std::sync::Arc::new(config.with_client_auth_cert(chain, key).unwrap());

    let socket = TcpStream::connect(&cluster.terms.members[1].address).await.unwrap();
    let name = "b.member.hedgerow.invalid".try_into().unwrap();
    let mut stream = tokio_rustls::TlsConnector::from(config).connect(name, socket).await.unwrap();
    let refusal = stream.read_u8().await.unwrap_err();
    assert!(refusal.to_string().contains("fatal alert"), "{refusal}");
    cluster.assert_delivers("still here".into()).await;
}
