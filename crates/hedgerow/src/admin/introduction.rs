//! How a member without settings gets them from a peer, where peers have keys for their hosts.

use hedgerow_replica::{Change, Contact, Operation};
use serde::{Deserialize, Serialize};

use super::Service;
use super::protocol::{Answer, Failure, encode};
use crate::host::Call;
use crate::{Member, MemberStatus};

/// Who asks.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Introduction {
    pub(super) name: String,
    pub(super) address: String,
}

/// The cluster that a member would found. All founders must have the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct FoundingPlan {
    /// Each as `NAME=HOST:PORT`, in order.
    pub(super) founders: Vec<String>,
    pub(super) token: String,
}

/// What a peer answers.
#[derive(Serialize, Deserialize)]
pub(super) enum Welcome {
    /// It has no settings either. It has a plan unless it is to join a cluster that runs.
    Blank(Option<FoundingPlan>),
    /// The text of the caller's `member.toml`, but for its keys.
    Settings(String),
}

impl Service {
    /// A caller that had the settings before has lost its disk. It gets its old id, with which it then asks to rejoin.
    pub(super) async fn welcome(&self, Introduction { name, address }: Introduction) -> Answer {
        let caller = Member::new(&name, &address).map_err(|it| Failure::Final(it.to_string()))?;
        let directory = self.call(Call::Directory).await?;
        let is_founding = self.call(Call::Status).await?.epoch == 0 && directory.may_found();
        if !is_founding {
            // A member that is behind may not know the caller yet, or any more.
            self.submit(Operation::Barrier).await?;
        }
        let members = self.call(Call::Status).await?.members;
        let is_caller = |it: &&MemberStatus| it.address.eq_ignore_ascii_case(caller.address());
        let Some(known) = members.iter().find(is_caller) else {
            let advice = "add it with `etcdctl member add` first";
            return Err(Failure::Final(format!("no member has the address {address}; {advice}")));
        };
        if known.reachable {
            return Err(Failure::Passing(format!("{} is running at {address}", known.name)));
        }
        let named = caller.with_id(known.contact().id);
        if known.name != named.name {
            if is_founding {
                return Err(Failure::Final(format!("the founder at {address} is {}", known.name)));
            }
            let change = Change::Rename(named.id, named.name.clone());
            self.submit(Operation::Change(change, None)).await?;
        }
        let renamed = |old: Contact| if old.id == named.id { named.clone() } else { old };
        let mut settings = directory.settings.for_member(&named.name, is_founding);
        settings.members = members.iter().map(MemberStatus::contact).map(renamed).collect();
        settings.host_keys = None;
        tracing::info!(member = name, address, "a member without data has asked for the settings");
        Ok(encode(&Welcome::Settings(settings.to_string())).into())
    }
}
