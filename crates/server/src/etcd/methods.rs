//! Every call that is served.

use hedgerow_etcd::Op;

/// How a call is served.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    /// The request goes to the keyspace as it is.
    Command(Op),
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
    Status,
    Alarm,
    Hash,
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
    }
}

/// The calls that have many responses.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Streaming {
    Watch,
    KeepAlive,
    Observe,
    Snapshot,
    Health,
}

/// One call of the API.
pub(super) struct Method {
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
            path: concat!("/", $group, "/", stringify!($name)),
            routes: &[$($route),*],
            request: concat!("etcd.", stringify!($request)),
            response: concat!("etcd.", stringify!($response)),
            service: $service,
        },)*)*]
    };
}

use Service::*;

const METHODS: &[Method] = methods! {
    "etcdserverpb.KV" {
        Range "kv/range": RangeRequest -> RangeResponse = Command(Op::Range);
        Put "kv/put": PutRequest -> PutResponse = Command(Op::Put);
        Txn "kv/txn": TxnRequest -> TxnResponse = Command(Op::Txn);
        DeleteRange "kv/deleterange": DeleteRequest -> DeleteResponse = Command(Op::DeleteRange);
        Compact "kv/compaction": RevisionRequest -> Done = Command(Op::Compact);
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
        MemberList "cluster/member/list": Empty -> MemberList = MemberList;
        MemberAdd "cluster/member/add": Empty -> Done = Instead("run `hedgerow member add`");
        MemberRemove "cluster/member/remove": Empty -> Done = Instead("run `hedgerow member remove`");
        MemberUpdate "cluster/member/update": Empty -> Done = Instead("run `hedgerow member remove` and `hedgerow member add`");
        MemberPromote "cluster/member/promote": Empty -> Done = Instead("a member from `hedgerow member add` gets its vote by itself");
    }
    "etcdserverpb.Maintenance" {
        Status "maintenance/status": Empty -> StatusResponse = Status;
        Alarm "maintenance/alarm": AlarmRequest -> AlarmResponse = Alarm;
        Defragment "maintenance/defragment": Empty -> Done = Command(Op::MayAdminister);
        Hash "maintenance/hash": Empty -> HashResponse = Hash;
        HashKV "maintenance/hashkv": RevisionRequest -> HashResponse = Hash;
        Snapshot "maintenance/snapshot": Empty -> SnapshotResponse = Stream(Streaming::Snapshot);
        MoveLeader "maintenance/transfer-leadership": Empty -> Done = Instead("the lead moves by itself; `hedgerow status` shows it");
        Downgrade "maintenance/downgrade": Empty -> Done = Instead("run `hedgerow backup` before changing versions");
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
    "hedgerow.Import" {
        Import: ImportRequest -> Done = Command(Op::Import);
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

    pub(super) fn has_header(&self) -> bool {
        !matches!(self.service, Health | Stream(Streaming::Health))
    }
}
