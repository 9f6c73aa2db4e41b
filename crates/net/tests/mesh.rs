//! The mesh over real sockets on loopback.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_net::{
    AdminConnection, Authority, ConnectionConfig, Endpoint, Event, HostKeys, KeyFiles, KeyPair,
    Member, Mesh, NetError, Principal, Provenance, VersionRange,
};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::Receiver;

const PATIENCE: Duration = Duration::from_secs(30);
const CONFIG: ConnectionConfig = ConnectionConfig {
    private: 0,
    versions: VersionRange { oldest: 2, newest: 2 },
    cluster: 7,
    message_bytes_max: 2 << 20,
};

struct Cluster {
    authority: Authority,
    scratch: TempDir,
    routes: Vec<Member>,
    members: Vec<(Mesh, Receiver<Event>)>,
}

impl Cluster {
    /// Three members, with the links from the first up.
    async fn start() -> Self {
        let (authority, scratch) = (Authority::generate().unwrap(), tempfile::tempdir().unwrap());
        let mut cluster = Self { authority, scratch, routes: Vec::new(), members: Vec::new() };
        for id in 0..3 {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap().to_string();
            cluster.routes.push(Member { id, name: id.to_string(), address });
            cluster
                .members
                .push(Mesh::start(cluster.endpoint(Principal::Member(id), CONFIG), listener));
        }
        for (at, (mesh, _)) in cluster.members.iter_mut().enumerate() {
            let peers = cluster.routes.iter().filter(|peer| peer.id != at as u64);
            mesh.set_peers(peers.cloned().collect(), Vec::new());
        }
        for _ in 0..2 {
            cluster.next(0, |event| matches!(event, Event::LinkUp(_)).then_some(())).await;
        }
        cluster
    }

    fn write_keys(&self, principal: Principal, authority: &Authority) -> KeyFiles {
        self.write_pair(principal, authority, authority.issue(principal).unwrap())
    }

    fn write_pair(&self, principal: Principal, authority: &Authority, keys: KeyPair) -> KeyFiles {
        let KeyPair { certificate, key } = keys;
        let write = |kind: &str, text: String| {
            let path = self.scratch.path().join(format!("{principal:?}.{kind}"));
            std::fs::write(&path, format!("\u{feff}{}", text.replace('\n', " \r\n"))).unwrap();
            std::fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
            path
        };
        let authority = Some(write("authority", authority.key_pair().certificate));
        KeyFiles { certificate: write("crt", certificate), key: write("key", key), authority }
    }

    fn endpoint(&self, principal: Principal, config: ConnectionConfig) -> Endpoint {
        Endpoint::new(config, principal, self.write_keys(principal, &self.authority)).unwrap()
    }

    async fn next<T>(&mut self, member: usize, pick: impl Fn(Event) -> Option<T>) -> T {
        loop {
            let event = tokio::time::timeout(PATIENCE, self.members[member].1.recv()).await;
            if let Some(picked) = pick(event.unwrap().unwrap()) {
                return picked;
            }
        }
    }

    async fn next_message(&mut self, member: usize) -> (u64, Bytes) {
        let message = |event| match event {
            Event::Message(from, bytes) => Some((from, bytes)),
            _ => None,
        };
        self.next(member, message).await
    }

    async fn assert_delivers(&mut self, message: Bytes) {
        assert!(self.members[0].0.send(1, message.clone(), false));
        assert_eq!(self.next_message(1).await, (0, message));
    }
}

#[tokio::test]
async fn messages_of_any_size_arrive_whole_and_in_order() {
    let mut cluster = Cluster::start().await;
    let sizes = [0, 1, 65_531, 65_532, 65_536, 65_537, 2 << 20, 3];
    let messages = sizes.map(|size| Bytes::from_iter((0..size).map(|at| (at % 251) as u8)));
    messages
        .iter()
        .for_each(|message| assert!(cluster.members[0].0.send(1, message.clone(), false)));
    for message in messages {
        assert_eq!(cluster.next_message(1).await, (0, message));
    }
}

#[tokio::test]
async fn an_urgent_message_overtakes_bulk_data_that_is_under_way() {
    let mut cluster = Cluster::start().await;
    let bulk = Bytes::from(vec![7; 1 << 20]);
    (0..60).for_each(|_| assert!(cluster.members[0].0.send(1, bulk.clone(), false)));
    assert_eq!(cluster.next_message(1).await.1, bulk);
    assert!(cluster.members[0].0.send(1, "vote".into(), true));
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
    cluster.members[0].0.send(1, vec![0; 3 << 20].into(), false);
    cluster.next(1, |event| matches!(event, Event::LinkDown(0)).then_some(())).await;
    cluster.next(0, |event| matches!(event, Event::LinkUp(1)).then_some(())).await;
    cluster.assert_delivers("again".into()).await;
}

#[tokio::test]
async fn a_peer_that_stops_reading_loses_messages_and_delays_nobody() {
    let mut cluster = Cluster::start().await;
    let bulk = Bytes::from(vec![0; 256 << 10]);
    let mut queued = 0;
    while cluster.members[0].0.send(2, bulk.clone(), false) {
        queued += 1;
        assert!(queued < 2000, "the queue has no bound");
        cluster.assert_delivers("vote".into()).await;
    }
    cluster.assert_delivers("vote".into()).await;
}

#[tokio::test]
async fn garbage_and_idle_strangers_only_lose_their_own_connections() {
    let mut cluster = Cluster::start().await;
    let address = cluster.routes[1].address.clone();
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
    let route = cluster.routes[1].clone();
    let call = async |endpoint: Endpoint| AdminConnection::open(&endpoint, &route).await;

    let newer = cluster.endpoint(
        Principal::Administrator,
        ConnectionConfig { versions: VersionRange { oldest: 3, newest: 4 }, ..CONFIG },
    );
    assert!(matches!(call(newer).await, Err(NetError::Version { .. })));
    let other =
        cluster.endpoint(Principal::Administrator, ConnectionConfig { cluster: 8, ..CONFIG });
    assert!(matches!(call(other).await, Err(NetError::OtherCluster)));
    let foreign = cluster.write_keys(Principal::Administrator, &Authority::generate().unwrap());
    let stranger = Endpoint::new(CONFIG, Principal::Administrator, foreign).unwrap();
    assert!(matches!(call(stranger).await, Err(NetError::Io(_))));

    let mut connection = call(cluster.endpoint(Principal::Administrator, CONFIG)).await.unwrap();
    connection.send(b"question").await.unwrap();
    let mut far_end = cluster
        .next(1, |it| if let Event::Admin(connection) = it { Some(connection) } else { None })
        .await;
    assert_eq!(far_end.receive(PATIENCE).await.unwrap(), "question");
}

#[tokio::test]
async fn with_keys_for_hosts_a_link_comes_up_only_to_the_member_that_was_dialled() {
    let (authority, scratch) = (Authority::generate().unwrap(), tempfile::tempdir().unwrap());
    let mut cluster = Cluster { authority, scratch, routes: Vec::new(), members: Vec::new() };
    for id in 0..2 {
        let (principal, authority) = (Principal::Member(id), &cluster.authority);
        let pair = authority.issue_for_hosts(vec!["127.0.0.1".into()]).unwrap();
        let KeyFiles { certificate, key, authority } =
            cluster.write_pair(principal, authority, pair);
        let (authority, allowed) = (authority.unwrap(), Default::default());
        let keys = HostKeys { certificate, key, authority, allowed };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        cluster.routes.push(Member { id, name: id.to_string(), address });
        let endpoint = Endpoint::with_host_keys(CONFIG, principal, keys).unwrap();
        cluster.members.push(Mesh::start(endpoint, listener));
    }
    let mistaken = Member { id: 2, ..cluster.routes[1].clone() };
    let outcome = AdminConnection::open(&cluster.members[0].0.endpoint(), &mistaken).await;
    assert!(matches!(outcome, Err(NetError::OtherMember)));

    cluster.members[0].0.set_peers(vec![mistaken, cluster.routes[1].clone()], Vec::new());
    cluster.next(0, |event| matches!(event, Event::LinkUp(1)).then_some(())).await;
    cluster.assert_delivers("to the right one".into()).await;
}

#[tokio::test]
async fn a_member_that_was_removed_is_cut_off_and_told() {
    let mut cluster = Cluster::start().await;
    cluster.assert_delivers("welcome".into()).await;
    cluster.members[1].0.set_peers(vec![cluster.routes[2].clone()], vec![0]);
    cluster.next(0, |event| matches!(event, Event::Dismissed(_)).then_some(())).await;
    assert!(!cluster.members[0].0.send(1, "vote".into(), true));
}

#[tokio::test]
async fn keys_that_are_replaced_count_from_the_next_connection_and_broken_ones_never() {
    let cluster = Cluster::start().await;
    let call = async |authority: &Authority| {
        let files = cluster.write_keys(Principal::Administrator, authority);
        AdminConnection::open(
            &Endpoint::new(CONFIG, Principal::Administrator, files).unwrap(),
            &cluster.routes[1],
        )
        .await
    };
    let successor = Authority::generate().unwrap();
    assert!(call(&successor).await.is_err());
    let files = cluster.write_keys(Principal::Member(1), &successor);
    assert!(call(&successor).await.is_ok() && call(&cluster.authority).await.is_err());
    std::fs::write(&files.key, successor.issue(Principal::Member(1)).unwrap().key).unwrap();
    assert!(call(&successor).await.is_ok());
}

#[tokio::test]
async fn a_revoked_key_loses_its_open_connections_and_gets_no_new_ones_in_either_direction() {
    let mut cluster = Cluster::start().await;
    let (route, old) =
        (cluster.routes[1].clone(), cluster.endpoint(Principal::Administrator, CONFIG));
    let mut connection = AdminConnection::open(&old, &route).await.unwrap();
    let mut far_end = cluster
        .next(1, |it| if let Event::Admin(connection) = it { Some(connection) } else { None })
        .await;
    cluster.assert_delivers("with the old key".into()).await;

    cluster.members[1]
        .0
        .accept_only([(Principal::Administrator, 1), (Principal::Member(0), 1)].into());
    connection.send(b"question").await.unwrap();
    assert!(matches!(far_end.receive(PATIENCE).await, Err(NetError::PeerRevoked)));
    assert!(matches!(far_end.send(b"answer").await, Err(NetError::PeerRevoked)));
    assert!(matches!(AdminConnection::open(&old, &route).await, Err(NetError::Revoked)));
    cluster.next(1, |event| matches!(event, Event::LinkDown(0)).then_some(())).await;
    cluster.next(0, |event| matches!(event, Event::LinkDown(1)).then_some(())).await;
    assert!(!cluster.members[1].0.is_connected(0));

    let renewed =
        cluster.authority.issue_after(Principal::Member(0), &Provenance::default().renewed());
    cluster.write_pair(Principal::Member(0), &cluster.authority, renewed.unwrap());
    cluster.next(0, |event| matches!(event, Event::LinkUp(1)).then_some(())).await;
    cluster.assert_delivers("with the new key".into()).await;
}

/// Time is paused, so it leaps ahead whenever all tasks wait.
#[tokio::test(start_paused = true)]
async fn a_link_comes_up_although_its_handshake_takes_a_minute() {
    let (authority, scratch) = (Authority::generate().unwrap(), tempfile::tempdir().unwrap());
    let mut cluster = Cluster { authority, scratch, routes: Vec::new(), members: Vec::new() };
    let [near, far, relay] = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0"));
    let (near, far, relay) = (near.await.unwrap(), far.await.unwrap(), relay.await.unwrap());
    let (far_address, address) =
        (far.local_addr().unwrap(), relay.local_addr().unwrap().to_string());
    for (id, listener) in [(0, near), (1, far)] {
        cluster
            .members
            .push(Mesh::start(cluster.endpoint(Principal::Member(id), CONFIG), listener));
    }
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = relay.accept().await {
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_secs(60)).await;
                tokio::io::copy_bidirectional(
                    &mut caller,
                    &mut TcpStream::connect(far_address).await?,
                )
                .await
            });
        }
    });
    cluster.members[0].0.set_peers(vec![Member { id: 1, name: "far".into(), address }], Vec::new());
    let event =
        tokio::time::timeout(Duration::from_secs(86_400), cluster.members[0].1.recv()).await;
    assert!(matches!(event, Ok(Some(Event::LinkUp(1)))));
}

/// Connects to member 1 without this crate's help. Returns the greeting that it gets, or why not.
async fn greet(cluster: &Cluster, keys: KeyPair, claimed_id: &[u8]) -> std::io::Result<Vec<u8>> {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

    let mut roots = rustls::RootCertStore::empty();
    let authority = cluster.authority.key_pair().certificate;
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).unwrap()).unwrap();
    let chain = vec![CertificateDer::from_pem_slice(keys.certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(keys.key.as_bytes()).unwrap();
    #[allow(deprecated, reason = "only one provider is built in")]
    let config = rustls::ClientConfig::builder().with_root_certificates(roots);
    let config = std::sync::Arc::new(config.with_client_auth_cert(chain, key).unwrap());

    let socket = TcpStream::connect(&cluster.routes[1].address).await?;
    let name = "0000000000000001.member.hedgerow.invalid".try_into().unwrap();
    let mut stream = tokio_rustls::TlsConnector::from(config).connect(name, socket).await?;
    stream
        .write_all(&[&[0, 0, 0, 24 + claimed_id.len() as u8], &GREETING[..], claimed_id].concat())
        .await?;
    let mut answer = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut answer).await.map(|_| answer)
}

const GREETING: [u8; 24] = [0, 0, 0, 2, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 7];

/// The caller trusts the member, so each refusal is the member's own.
#[tokio::test]
async fn a_certificate_admits_only_the_one_for_whom_the_cluster_issued_it() {
    let mut cluster = Cluster::start().await;
    let (issue, id) = (|| cluster.authority.issue(Principal::Member(9)).unwrap(), u64::to_be_bytes);
    assert_eq!(greet(&cluster, issue(), &id(9)).await.unwrap(), GREETING);
    for another in [&id(0)[..], &[]] {
        assert!(greet(&cluster, issue(), another).await.is_err());
    }
    let forged = Authority::generate().unwrap().issue(Principal::Member(9)).unwrap();
    assert!(greet(&cluster, forged, &id(9)).await.is_err());
    cluster.assert_delivers("still here".into()).await;
}
