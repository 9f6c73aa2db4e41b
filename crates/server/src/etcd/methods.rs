//! Every call that is served.

use hedgerow_etcd::Op;

/// How a call is served.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    /// The request goes to the keyspace as it is.
    Command(Op),
    Range,
    Txn,
    Compact,
    AddUser,
    ChangePassword,
    Authenticate,
    Lock,
    Unlock,
    Campaign,
    Proclaim,
    Leader,
    Resign,
    MemberList,
    MemberAdd,
    MemberRemove,
    MemberUpdate,
    MemberPromote,
    Status,
    Alarm,
    Defragment,
    Hash,
    MoveLeader,
    Health,
    /// It is not. Says what to run instead.
    Instead(&'static str),
    Stream(Streaming),
}

impl Service {
    /// Whether the server sends commands of its own making for it.
    pub(super) fn makes_commands(self) -> bool {
        matches!(self, AddUser | ChangePassword | Authenticate)
            || matches!(self, Lock | Unlock | Campaign | Proclaim | Resign)
            || matches!(
                self,
                Compact | Alarm | MemberAdd | MemberRemove | MemberUpdate | MemberPromote
            )
    }
}

/// The calls that have many responses.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Streaming {
    Watch,
    KeepAlive,
    Observe,
    Range,
    Snapshot,
    Health,
    Reflection,
}

impl Streaming {
    /// Whether it has many requests too.
    pub(super) fn is_bidirectional(self) -> bool {
        matches!(self, Self::Watch | Self::KeepAlive | Self::Reflection)
    }
}

/// One call of the API.
pub(super) struct Method {
    /// The name of its gRPC service, with the package.
    pub(super) group: &'static str,
    pub(super) name: &'static str,
    /// gRPC's.
    path: &'static str,
    /// The JSON gateway's, after the version.
    routes: &'static [&'static str],
    /// The names of the messages.
    pub(super) request: &'static str,
    pub(super) response: &'static str,
    pub(super) service: Service,
}

macro_rules! methods {
    ($($group:literal { $($name:ident $($route:literal)*: $request:ident -> $response:ident = $service:expr;)* })*) => {
        &[$($(Method {
            group: $group,
            name: stringify!($name),
            path: concat!("/", $group, "/", stringify!($name)),
            routes: &[$($route),*],
            request: concat!("etcd.", stringify!($request)),
            response: concat!("etcd.", stringify!($response)),
            service: $service,
        },)*)*]
    };
}

use Service::*;

pub(super) static METHODS: &[Method] = methods! {
    "etcdserverpb.KV" {
        Range "kv/range": RangeRequest -> RangeResponse = Range;
        RangeStream: RangeRequest -> RangeStreamResponse = Stream(Streaming::Range);
        Put "kv/put": PutRequest -> PutResponse = Command(Op::Put);
        Txn "kv/txn": TxnRequest -> TxnResponse = Txn;
        DeleteRange "kv/deleterange": DeleteRequest -> DeleteResponse = Command(Op::DeleteRange);
        Compact "kv/compaction": CompactionRequest -> Done = Compact;
    }
    "etcdserverpb.Watch" {
        Watch "watch": WatchRequest -> WatchResponse = Stream(Streaming::Watch);
    }
    "etcdserverpb.Lease" {
        LeaseGrant "lease/grant": GrantRequest -> LeaseResponse = Command(Op::LeaseGrant);
        LeaseRevoke "lease/revoke" "kv/lease/revoke": LeaseRequest -> Done = Command(Op::LeaseRevoke);
        LeaseKeepAlive "lease/keepalive": LeaseRequest -> LeaseResponse = Stream(Streaming::KeepAlive);
        LeaseTimeToLive "lease/timetolive" "kv/lease/timetolive": LeaseRequest -> LeaseResponse = Command(Op::LeaseTimeToLive);
        LeaseLeases "lease/leases" "kv/lease/leases": Empty -> LeaseList = Command(Op::LeaseLeases);
    }
    "v3lockpb.Lock" {
        Lock "lock/lock": LockRequest -> LockResponse = Lock;
        Unlock "lock/unlock": UnlockRequest -> Done = Unlock;
    }
    "v3electionpb.Election" {
        Campaign "election/campaign": LockRequest -> CampaignResponse = Campaign;
        Proclaim "election/proclaim": ProclaimRequest -> Done = Proclaim;
        Leader "election/leader": LockRequest -> LeaderResponse = Leader;
        Observe "election/observe": LockRequest -> LeaderResponse = Stream(Streaming::Observe);
        Resign "election/resign": ProclaimRequest -> Done = Resign;
    }
    "etcdserverpb.Cluster" {
        MemberList "cluster/member/list": MemberListRequest -> MemberList = MemberList;
        MemberAdd "cluster/member/add": MemberAddRequest -> MemberAddResponse = MemberAdd;
        MemberRemove "cluster/member/remove": MemberRequest -> MemberList = MemberRemove;
        MemberUpdate "cluster/member/update": MemberRequest -> MemberList = MemberUpdate;
        MemberPromote "cluster/member/promote": MemberRequest -> MemberList = MemberPromote;
    }
    "etcdserverpb.Maintenance" {
        Status "maintenance/status": Empty -> StatusResponse = Status;
        Alarm "maintenance/alarm": AlarmRequest -> AlarmResponse = Alarm;
        Defragment "maintenance/defragment": Empty -> Done = Defragment;
        Hash "maintenance/hash": Empty -> HashResponse = Hash;
        HashKV "maintenance/hashkv": RevisionRequest -> HashResponse = Hash;
        Snapshot "maintenance/snapshot": Empty -> SnapshotResponse = Stream(Streaming::Snapshot);
        MoveLeader "maintenance/transfer-leadership": MoveLeaderRequest -> Done = MoveLeader;
        Downgrade "maintenance/downgrade": Empty -> Done = Instead("run `hedgerow upgrade --hold` before an upgrade that may be undone");
    }
    "etcdserverpb.Auth" {
        AuthEnable "auth/enable": Empty -> Done = Command(Op::AuthEnable);
        AuthDisable "auth/disable": Empty -> Done = Command(Op::AuthDisable);
        AuthStatus "auth/status": Empty -> AuthStatus = Command(Op::AuthStatus);
        Authenticate "auth/authenticate": Login -> LoginResponse = Authenticate;
        UserAdd "auth/user/add": NewUser -> Done = AddUser;
        UserGet "auth/user/get": Named -> RoleList = Command(Op::UserGet);
        UserList "auth/user/list": Empty -> UserList = Command(Op::UserList);
        UserDelete "auth/user/delete": Named -> Done = Command(Op::UserDelete);
        UserChangePassword "auth/user/changepw": NewPassword -> Done = ChangePassword;
        UserGrantRole "auth/user/grant": RoleGrant -> Done = Command(Op::UserGrantRole);
        UserRevokeRole "auth/user/revoke": RoleRevocation -> Done = Command(Op::UserRevokeRole);
        RoleAdd "auth/role/add": Named -> Done = Command(Op::RoleAdd);
        RoleGet "auth/role/get": RoleRequest -> PermissionList = Command(Op::RoleGet);
        RoleList "auth/role/list": Empty -> RoleList = Command(Op::RoleList);
        RoleDelete "auth/role/delete": RoleRequest -> Done = Command(Op::RoleDelete);
        RoleGrantPermission "auth/role/grant": PermissionGrant -> Done = Command(Op::RoleGrantPermission);
        RoleRevokePermission "auth/role/revoke": RoleRequest -> Done = Command(Op::RoleRevokePermission);
    }
    "grpc.health.v1.Health" {
        Check: Empty -> Health = Health;
        Watch: Empty -> Health = Stream(Streaming::Health);
    }
    "grpc.reflection.v1.ServerReflection" {
        ServerReflectionInfo: ReflectionRequest -> ReflectionResponse = Stream(Streaming::Reflection);
    }
    "grpc.reflection.v1alpha.ServerReflection" {
        ServerReflectionInfo: ReflectionRequest -> ReflectionResponse = Stream(Streaming::Reflection);
    }
    "hedgerow.Import" {
        Import: ImportRequest -> Done = Command(Op::Import);
        Follow: FollowRequest -> FollowResponse = Command(Op::Follow);
    }
};

impl Method {
    pub(super) fn of_grpc(path: &str) -> Option<&'static Self> {
        METHODS.iter().find(|method| method.path == path)
    }

    pub(super) fn of_gateway(path: &str) -> Option<&'static Self> {
        let route = ["/v3/", "/v3beta/"].iter().find_map(|version| path.strip_prefix(version))?;
        METHODS.iter().find(|method| method.routes.contains(&route))
    }

    /// Whether its responses start with a header.
    pub(super) fn has_header(&self) -> bool {
        !matches!(
            self.service,
            Health | Stream(Streaming::Health | Streaming::Reflection | Streaming::Range)
        )
    }

    /// Its place in [`METHODS`].
    pub(super) fn index(&self) -> usize {
        METHODS.element_offset(self).expect("there are no other methods")
    }

    /// Whether a member without a vote can serve it.
    pub(super) fn is_for_learners(&self) -> bool {
        matches!(
            self.service,
            Status | MemberList | Health | Stream(Streaming::Health | Streaming::Reflection)
        )
    }
}
