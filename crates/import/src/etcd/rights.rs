//! Lists the users and roles that the target lacks.
//!
//! A server does not give out passwords, so the operator adds these, and an import only compares them. Only a file has them.

use std::collections::{BTreeMap, BTreeSet};

use hedgerow_etcd::Error;
use hedgerow_etcd::proto::permission::Kind;
use hedgerow_etcd::proto::{
    Login, LoginResponse, Named, Permission, PermissionList, RoleList, UserList,
};

use super::link::{Link, is};
use crate::{Quoted, Report};

/// This role may do anything, whether it has been added or not.
const ROOT: &str = "root";

/// What each user or role has been granted, in words.
type Grants = BTreeMap<String, BTreeSet<String>>;

/// One server's users and roles.
struct Rights {
    users: Grants,
    roles: Grants,
    is_enabled: bool,
}

/// etcd can have one range twice among `all` of a role's permissions, with a different kind each time.
fn describe(permission: &Permission, all: &[Permission]) -> String {
    let has_other_kind = |it: &Permission| {
        (&it.key, &it.range_end) == (&permission.key, &permission.range_end)
            && it.perm_type != permission.perm_type
    };
    let kind =
        if all.iter().any(has_other_kind) { Kind::Readwrite } else { permission.perm_type() };
    let (kind, key) = (kind.as_str_name().to_lowercase(), Quoted(&permission.key));
    match &permission.range_end[..] {
        [] => format!("{kind} {key}"),
        [0] => format!("{kind} from {key} on"),
        end => format!("{kind} from {key} up to {}", Quoted(end)),
    }
}

impl Rights {
    async fn read(link: &Link) -> anyhow::Result<Self> {
        let (mut users, mut roles) = (Grants::new(), Grants::new());
        for name in link.call::<UserList>("etcdserverpb.Auth/UserList", &()).await?.users {
            let user = Named { name };
            let RoleList { roles, .. } = link.call("etcdserverpb.Auth/UserGet", &user).await?;
            let roles = roles.iter().map(|role| format!("the role {}", Quoted(role.as_bytes())));
            users.insert(user.name, roles.collect());
        }
        let names = link.call::<RoleList>("etcdserverpb.Auth/RoleList", &()).await?.roles;
        for name in names.into_iter().filter(|name| name != ROOT) {
            let role = Named { name };
            let PermissionList { perm, .. } = link.call("etcdserverpb.Auth/RoleGet", &role).await?;
            roles.insert(role.name, perm.iter().map(|it| describe(it, &perm)).collect());
        }
        // Authentication needs the user root, and a login works only while it is on.
        let is_enabled =
            users.contains_key(ROOT) && (link.login.is_some() || takes_logins(link).await?);
        Ok(Self { users, roles, is_enabled })
    }
}

/// etcd 3.4 has no call that tells, but it refuses an empty login in other words while it is off.
async fn takes_logins(link: &Link) -> anyhow::Result<bool> {
    match link.call::<LoginResponse>("etcdserverpb.Auth/Authenticate", &Login::default()).await {
        Err(error) if is(&error, &Error::AUTH_DISABLED) => Ok(false),
        Err(error) if !is(&error, &Error::LOGIN_FAILED) => Err(error),
        _ => Ok(true),
    }
}

fn list_differences(noun: &str, theirs: &Grants, ours: &Grants, report: &mut Report) {
    for (name, grants) in theirs.iter().filter(|&(name, grants)| ours.get(name) != Some(grants)) {
        let mut grants = Vec::from_iter(grants.iter().map(String::as_str)).join(", ");
        if grants.is_empty() {
            grants = "no rights".into();
        }
        let verb = if ours.contains_key(name) { "change" } else { "add" };
        let name = Quoted(name.as_bytes());
        report
            .missing
            .push(format!("the {noun} {name}, with {grants}: {verb} it with `etcdctl {noun}`"));
    }
}

pub(super) async fn list_missing(
    source: &Link,
    target: &Link,
    report: &mut Report,
) -> anyhow::Result<()> {
    let theirs = match Rights::read(source).await {
        Err(error) if is(&error, &Error::DENIED) => {
            let what = "any users and roles, which the source shows only to the role root";
            report.missing.push(what.into());
            return Ok(());
        }
        outcome => outcome?,
    };
    let ours = Rights::read(target).await?;
    list_differences("role", &theirs.roles, &ours.roles, report);
    list_differences("user", &theirs.users, &ours.users, report);
    if theirs.is_enabled && !ours.is_enabled {
        report.missing.push("the need to log in: run `etcdctl auth enable`".into());
    }
    Ok(())
}
