//! The flags of etcd 3.4 to 3.7, and what becomes of each.

/// Those that do what they do in etcd, each with a line of help.
pub(super) const APPLIED: &[(&str, &str)] = &[
    ("name", "This member's name [default: default]"),
    ("data-dir", "Where it keeps its settings and data [default: NAME.etcd]"),
    ("config-file", "Take all settings from this YAML file, and none from flags or variables"),
    ("listen-client-urls", "Where to serve clients [default: http://localhost:2379]"),
    ("listen-client-http-urls", "More of those"),
    ("advertise-client-urls", "What the list of members gives for this one"),
    ("listen-metrics-urls", "Where to serve only metrics and health"),
    ("listen-peer-urls", "Where to listen for peers [default: http://localhost:2380]"),
    (
        "initial-advertise-peer-urls",
        "Where peers dial this member [default: http://localhost:2380]",
    ),
    (
        "initial-cluster",
        "All members, as NAME=URL with commas between; read only while there is no data",
    ),
    ("initial-cluster-state", "new, or existing after `etcdctl member add` [default: new]"),
    ("initial-cluster-token", "What the founders of one cluster share"),
    ("cert-file", "The certificate for clients at https:// URLs"),
    ("key-file", "Its key"),
    ("trusted-ca-file", "Take only clients with a certificate from these authorities"),
    ("client-cert-auth", "Take the common name in a client's certificate as its user"),
    ("client-cert-allowed-hostname", "A client's certificate must be for one of these hosts"),
    ("client-cert-allowed-cn", "It must have one of these common names"),
    ("auto-tls", "Make a certificate for clients, which they cannot verify"),
    ("tls-min-version", "TLS1.2 or TLS1.3, for clients"),
    ("tls-max-version", "Likewise"),
    ("cipher-suites", "The suites of TLS 1.2 that clients may use"),
    ("peer-cert-file", "The certificate for peers, which must be for both servers and clients"),
    ("peer-key-file", "Its key"),
    ("peer-trusted-ca-file", "The authorities that peers must have a certificate from"),
    ("peer-client-cert-auth", "Peers must show their certificates, with this or without"),
    ("peer-cert-allowed-cn", "A peer's certificate must have one of these common names"),
    ("peer-cert-allowed-hostname", "It must be for one of these hosts"),
    ("auto-compaction-mode", "periodic or revision [default: periodic]"),
    (
        "auto-compaction-retention",
        "The history to keep: a time, hours or revisions [default: 0, for all]",
    ),
    ("quota-backend-bytes", "Sets the cluster's quota; below 0 for none [default: as it is]"),
    ("max-request-bytes", "The longest request, up to 32 MiB [default: 1572864]"),
    ("max-txn-ops", "The most operations in a transaction, up to 16384 [default: 128]"),
    ("watch-progress-notify-interval", "How often quiet watchers hear of progress [default: 5s]"),
    ("enable-grpc-gateway", "Serve calls in JSON too [default: true]"),
    ("cors", "The sites whose pages may make those [default: none]"),
    ("log-level", "debug, info, warn or error [default: info]"),
    ("log-format", "json or console [default: json]"),
    ("version", "Print the version of etcd whose API this is"),
    ("help", "Print this"),
];

/// Those that tune Raft, bbolt or other parts that are not here, or choose what is always so.
pub(super) const NOT_NEEDED: &str = "
    heartbeat-interval election-timeout initial-election-tick-advance pre-vote raft-read-timeout raft-write-timeout
    snapshot-count snapshot-catchup-entries max-snapshots max-wals wal-dir strict-reconfig-check max-learners
    backend-batch-interval backend-batch-limit backend-bbolt-freelist-type bootstrap-defrag-threshold-megabytes
    compaction-batch-limit compaction-sleep-interval memory-mlock unsafe-no-fsync feature-gates
    initial-corrupt-check corrupt-check-time compact-hash-check-enabled compact-hash-check-time downgrade-check-time
    enable-lease-checkpoint enable-lease-checkpoint-persist txn-mode-write-with-shared-buffer
    stop-grpc-service-on-defrag warning-apply-duration warning-unary-request-duration
    grpc-keepalive-min-time grpc-keepalive-interval grpc-keepalive-timeout max-concurrent-streams
    socket-reuse-port socket-reuse-address
    client-cert-file client-key-file peer-auto-tls
    peer-skip-client-san-verification self-signed-cert-validity
    metrics enable-pprof debug logger log-output log-outputs log-package-levels enable-log-rotation
    log-rotation-config-json enable-distributed-tracing distributed-tracing-address distributed-tracing-service-name
    distributed-tracing-instance-id distributed-tracing-sampling-rate v2-deprecation
    proxy-failure-wait proxy-refresh-interval proxy-dial-timeout proxy-write-timeout proxy-read-timeout
    discovery-fallback discovery-proxy discovery-srv-name discovery-dial-timeout discovery-request-timeout
    discovery-keepalive-time discovery-keepalive-timeout discovery-insecure-transport
    discovery-insecure-skip-tls-verify discovery-cert discovery-key discovery-cacert discovery-user discovery-password";

/// Those whose value is fixed here, each with what holds in its place.
pub(super) const FIXED: &[(&str, &str)] = &[
    ("auth-token", "tokens are random, work on every member, and end an hour after their last use"),
    ("auth-token-ttl", "a token ends an hour after its last use"),
    ("bcrypt-cost", "passwords are hashed with Argon2id"),
];

/// A flag that asks for something that is not done, and that must not seem to be.
pub(super) struct Refused {
    pub(super) names: &'static [&'static str],
    /// The value that asks for nothing, which is taken.
    pub(super) usual: &'static str,
    pub(super) advice: &'static str,
}

pub(super) const REFUSED: &[Refused] = &[
    Refused {
        names: &["discovery", "discovery-srv", "discovery-token", "discovery-endpoints"],
        usual: "",
        advice: "list the members in --initial-cluster",
    },
    Refused { names: &["force-new-cluster"], usual: "false", advice: "run `hedgerow rebuild`" },
    Refused {
        names: &["enable-v2", "enable-v2v3"],
        usual: "false",
        advice: "only the v3 API is served",
    },
    Refused { names: &["proxy"], usual: "off", advice: "point clients at the members" },
    Refused {
        names: &["client-crl-file", "peer-crl-file"],
        usual: "",
        advice: "revoked certificates would be taken; use a new authority, or the flags for allowed names",
    },
    Refused {
        names: &["peer-client-cert-file", "peer-client-key-file"],
        usual: "",
        advice: "give --peer-cert-file a certificate that is for both servers and clients",
    },
    Refused { names: &["host-whitelist"], usual: "*", advice: "use TLS, which checks the host" },
];

/// Those that take no value, unless it follows `=`.
pub(super) const SWITCHES: &str = "
    version help client-cert-auth auto-tls peer-client-cert-auth peer-auto-tls enable-grpc-gateway
    initial-election-tick-advance pre-vote strict-reconfig-check memory-mlock unsafe-no-fsync initial-corrupt-check
    compact-hash-check-enabled enable-lease-checkpoint enable-lease-checkpoint-persist
    txn-mode-write-with-shared-buffer stop-grpc-service-on-defrag socket-reuse-port socket-reuse-address
    peer-skip-client-san-verification enable-pprof debug enable-log-rotation enable-distributed-tracing
    discovery-insecure-transport discovery-insecure-skip-tls-verify force-new-cluster enable-v2";

pub(super) fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}

pub(super) fn is_known(name: &str) -> bool {
    APPLIED.iter().chain(FIXED).any(|(listed, _)| *listed == name)
        || REFUSED.iter().any(|refused| refused.names.contains(&name))
        || is_in(NOT_NEEDED, name)
}
