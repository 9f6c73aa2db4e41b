//! The calls that show and change users and roles. The server has put hashes in place of passwords.

use hedgerow_machine::Version;
use prost::Message;

use super::auth::{Auth, ROOT, Rights, Role, User};
use crate::Error;
use crate::command::{Op, Outcome, reply};
use crate::migration;
use crate::proto::permission::Kind;
use crate::proto::{
    Accounts, AuthStatus, Header, Login, Named, Permission, PermissionGrant, PermissionList,
    RoleGrant, RoleList, RoleRequest, StoredRole, StoredUser, UserList, new_user,
};

/// They are part of every checkpoint's note.
const RIGHTS_BYTES_MAX: usize = 4 << 20;

fn ensure(holds: bool, error: Error) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(error) }
}

fn permissions_of(role: &Role) -> Vec<Permission> {
    let show = |((key, end), &perm_type): (&(Vec<u8>, Vec<u8>), _)| Permission {
        perm_type,
        key: key.clone().into(),
        range_end: end.clone().into(),
    };
    role.iter().map(show).collect()
}

impl Auth {
    /// The users and roles as etcd stores them.
    pub(super) fn accounts(&self) -> Accounts {
        let user = |(name, user): (&String, &User)| StoredUser {
            name: name.clone(),
            password: user.password_hash.clone(),
            roles: user.roles.iter().cloned().collect(),
            options: Some(new_user::Options { no_password: user.password_hash.is_empty() }),
        };
        let role = |(name, role): (&String, &Role)| StoredRole {
            name: name.clone(),
            permissions: permissions_of(role),
        };
        let (users, roles) =
            (self.users.iter().map(user).collect(), self.roles.iter().map(role).collect());
        Accounts { enabled: self.is_enabled, users, roles }
    }

    /// Takes all of them, or none.
    pub(super) fn import(&mut self, accounts: Accounts) -> Result<(), Error> {
        let (mut users, mut roles) = (self.users.clone(), self.roles.clone());
        for StoredRole { name, permissions } in accounts.roles {
            ensure(
                permissions.iter().all(|it| Kind::try_from(it.perm_type).is_ok()),
                Error::NO_PERMISSION_GIVEN,
            )?;
            let mut role = Role::new();
            for Permission { perm_type, key, range_end } in permissions {
                // etcd can have one range twice, with a different kind each time.
                let kind = role.entry((key.into(), range_end.into())).or_insert(perm_type);
                *kind = if *kind == perm_type { perm_type } else { Kind::Readwrite.into() };
            }
            roles.insert(name, role);
        }
        for StoredUser { name, password, roles, options } in &accounts.users {
            // etcd keeps a password that is set for such a user, and never takes it.
            let has_none = options.is_some_and(|it| it.no_password);
            let password_hash = if has_none { String::new() } else { password.clone() };
            users.insert(
                name.clone(),
                User { password_hash, roles: roles.iter().cloned().collect() },
            );
        }
        let is_enabled = self.is_enabled || accounts.enabled;
        ensure(
            !is_enabled || users.get(ROOT).is_some_and(|it| it.roles.contains(ROOT)),
            Error::ROOT_LACKS_ROLE,
        )?;
        let size = postcard::to_stdvec(&(&users, &roles)).map_or(0, |it| it.len());
        ensure(size <= RIGHTS_BYTES_MAX, Error::TOO_MANY_RIGHTS)?;
        accounts.users.iter().for_each(|user| self.tokens.remove_all_of(&user.name));
        (self.users, self.roles, self.is_enabled) = (users, roles, is_enabled);
        self.revision += 1;
        Ok(())
    }

    /// Each user may see itself and its own roles.
    pub(super) fn show(
        &self,
        (op, bytes): (Op, &[u8]),
        rights: &Rights<'_>,
        header: Option<Header>,
    ) -> Outcome {
        let Named { name } = Named::decode(bytes)?;
        match (op, rights) {
            (Op::UserGet, Rights::Of(_, own, _)) if name == *own => {}
            (Op::RoleGet, Rights::Of(.., user)) if user.roles.contains(&name) => {}
            _ => rights.check_all()?,
        }
        match op {
            Op::UserGet => {
                let roles = &self.users.get(&name).ok_or(Error::NO_USER)?.roles;
                reply(&RoleList { header, roles: roles.iter().cloned().collect() })
            }
            Op::RoleGet => {
                let role = self.roles.get(&name).ok_or(Error::NO_ROLE)?;
                reply(&PermissionList { header, perm: permissions_of(role) })
            }
            Op::UserList => {
                reply(&UserList { header, users: self.users.keys().cloned().collect() })
            }
            _ => reply(&RoleList { header, roles: self.roles.keys().cloned().collect() }),
        }
    }

    pub(super) fn status(&self, header: Option<Header>) -> Outcome {
        reply(&AuthStatus { header, enabled: self.is_enabled, auth_revision: self.revision })
    }

    pub(super) fn change(&mut self, op: Op, bytes: &[u8], version: Version) -> Result<(), Error> {
        if matches!(op, Op::UserAdd | Op::UserGrantRole | Op::RoleAdd | Op::RoleGrantPermission) {
            let size = postcard::to_stdvec(&(&self.users, &self.roles)).map_or(0, |it| it.len());
            ensure(size + bytes.len() <= RIGHTS_BYTES_MAX, Error::TOO_MANY_RIGHTS)?;
        }
        match op {
            Op::AuthEnable => {
                let root = self.users.get(ROOT).ok_or(Error::NO_ROOT)?;
                ensure(root.roles.contains(ROOT), Error::ROOT_LACKS_ROLE)?;
                self.is_enabled = true;
            }
            Op::AuthDisable => (self.is_enabled, self.tokens) = Default::default(),
            Op::UserAdd | Op::UserDelete | Op::UserChangePassword => {
                self.change_user(op, Login::decode(bytes)?)?
            }
            Op::UserGrantRole | Op::UserRevokeRole => {
                let has_changed = self.change_grant(op, RoleGrant::decode(bytes)?)?;
                if !has_changed && !migration::counts_repeated_grants(version) {
                    return Ok(());
                }
            }
            Op::RoleGrantPermission => {
                let PermissionGrant { name, perm } = PermissionGrant::decode(bytes)?;
                let perm = perm.ok_or(Error::NO_PERMISSION_GIVEN)?;
                Kind::try_from(perm.perm_type).map_err(|_| Error::NO_PERMISSION_GIVEN)?;
                let (key, end) = (&perm.key[..], &perm.range_end[..]);
                let holds_keys = !key.is_empty() && (matches!(end, [] | [0]) || key < end);
                ensure(
                    holds_keys || !migration::refuses_empty_permissions(version),
                    Error::BAD_AUTH_CHANGE,
                )?;
                let role = self.roles.get_mut(&name).ok_or(Error::NO_ROLE)?;
                role.insert((perm.key.into(), perm.range_end.into()), perm.perm_type);
            }
            _ => self.change_role(op, RoleRequest::decode(bytes)?)?,
        }
        self.revision += 1;
        Ok(())
    }

    fn spare_root(&self, names: &[&str]) -> Result<(), Error> {
        ensure(!self.is_enabled || names.iter().any(|name| *name != ROOT), Error::BAD_AUTH_CHANGE)
    }

    fn change_user(
        &mut self,
        op: Op,
        Login { name, password: password_hash }: Login,
    ) -> Result<(), Error> {
        match op {
            Op::UserAdd => {
                ensure(!name.is_empty(), Error::EMPTY_USER)?;
                ensure(!self.users.contains_key(&name), Error::USER_EXISTS)?;
                self.users.insert(name.clone(), User { password_hash, ..User::default() });
            }
            Op::UserDelete => {
                self.spare_root(&[&name])?;
                self.users.remove(&name).ok_or(Error::NO_USER)?;
            }
            _ => self.users.get_mut(&name).ok_or(Error::NO_USER)?.password_hash = password_hash,
        }
        self.tokens.remove_all_of(&name);
        Ok(())
    }

    /// Returns whether the user's roles have changed.
    fn change_grant(&mut self, op: Op, RoleGrant { user, role }: RoleGrant) -> Result<bool, Error> {
        if op == Op::UserRevokeRole {
            self.spare_root(&[&user, &role])?;
        }
        let roles = &mut self.users.get_mut(&user).ok_or(Error::NO_USER)?.roles;
        if op == Op::UserRevokeRole {
            return ensure(roles.remove(&role), Error::ROLE_NOT_GRANTED).map(|()| true);
        }
        ensure(role == ROOT || self.roles.contains_key(&role), Error::NO_ROLE)?;
        Ok(roles.insert(role))
    }

    fn change_role(
        &mut self,
        op: Op,
        RoleRequest { role, key, range_end }: RoleRequest,
    ) -> Result<(), Error> {
        match op {
            Op::RoleAdd => {
                ensure(!role.is_empty(), Error::EMPTY_ROLE)?;
                ensure(!self.roles.contains_key(&role), Error::ROLE_EXISTS)?;
                self.roles.insert(role, Default::default());
            }
            Op::RoleDelete => {
                self.spare_root(&[&role])?;
                self.roles.remove(&role).ok_or(Error::NO_ROLE)?;
                self.users.values_mut().for_each(|user| _ = user.roles.remove(&role));
            }
            _ => {
                let role = self.roles.get_mut(&role).ok_or(Error::NO_ROLE)?;
                role.remove(&(key.into(), range_end.into()))
                    .ok_or(Error::PERMISSION_NOT_GRANTED)?;
            }
        }
        Ok(())
    }
}
