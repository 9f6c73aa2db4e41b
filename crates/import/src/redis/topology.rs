//! Finding the servers that take the source's writes: one, the one that sentinels name, or a Cluster's primaries.

use anyhow::{Context, bail, ensure};

use super::cluster::Shard;
use super::link::{Lenient, Link, words};
use super::server::Info;
use crate::address::parse_login;
use crate::{Address, Fatal, Import, QUICK_TIMEOUT};

/// A server that has a part of the keys, or all.
pub(super) struct Primary {
    pub(super) address: Address,
    pub(super) link: Link,
    /// Only in a Cluster.
    pub(super) shard: Option<Shard>,
}

impl Primary {
    /// It stays the same through a failover.
    pub(super) fn name(&self) -> String {
        match &self.shard {
            Some(shard) => format!(
                "slots {:016x}",
                xxhash_rust::xxh3::xxh3_64(format!("{:?}", shard.slots).as_bytes())
            ),
            None => "the source".into(),
        }
    }

    pub(super) fn covers(&self, key: &[u8]) -> bool {
        self.shard.as_ref().is_none_or(|shard| shard.covers(key))
    }
}

/// What is known of the source's servers.
pub(super) struct Topology<'a> {
    import: &'a Import,
    /// Those that were given, and the sentinels or primaries that they have named.
    known: Vec<Address>,
    /// The sentinel that has answered last, if the source has any.
    sentinel: Option<Link>,
    /// That of the primary which sentinels name.
    login: Vec<Vec<u8>>,
}

impl<'a> Topology<'a> {
    pub(super) fn new(mut known: Vec<Address>, import: &'a Import) -> Self {
        let login = known[0].login.clone();
        if let Some(own) = &import.sentinel_login {
            known.iter_mut().for_each(|sentinel| sentinel.login = parse_login(own));
        }
        Self { import, known, sentinel: None, login }
    }

    fn learn(&mut self, address: Address) {
        if !self.known.contains(&address) {
            self.known.push(address);
        }
    }

    fn open(&self, address: &Address) -> anyhow::Result<Link> {
        Link::open(address, &self.import.tls)
    }

    /// Asks the known servers in turn, until the answer of one makes sense.
    pub(super) fn primaries(&mut self) -> anyhow::Result<Vec<Primary>> {
        let mut outcome = self.ask_first();
        for _ in 1..self.known.len() {
            if outcome.is_ok() {
                break;
            }
            self.known.rotate_left(1);
            outcome = self.ask_first();
        }
        outcome
    }

    fn ask_first(&mut self) -> anyhow::Result<Vec<Primary>> {
        let address = self.known[0].clone();
        let mut link = self.open(&address).map_err(|error| match self.import.sentinel_login {
            Some(_) => error.context("with --sentinel-login (HEDGEROW_IMPORT_SENTINEL_LOGIN)"),
            None => error,
        })?;
        link.set_timeout(QUICK_TIMEOUT)?;
        let info = Info::read(&mut link)?;
        if info.is_of_sentinel() {
            let name = self.primary_name(&mut link)?;
            for other in link.call(words!["SENTINEL", "SENTINELS", name])?.items() {
                let place = format!("{}:{}", other.field("ip").text(), other.field("port").text());
                address.at(&place).into_iter().for_each(|other| self.learn(other));
            }
            self.sentinel = Some(link);
            let address = self.named_by_sentinel()?;
            let mut link = self.open(&address)?;
            ensure!(Info::read(&mut link)?.get("role") == "master", "{address} is no primary yet");
            Ok(vec![Primary { address, link, shard: None }])
        } else if info.is_in_cluster() {
            self.cluster(address, &mut link)
        } else {
            link.set_timeout(crate::TIMEOUT)?;
            Ok(vec![Primary { address, link, shard: None }])
        }
    }

    fn primary_name(&self, sentinel: &mut Link) -> anyhow::Result<String> {
        let all = sentinel.call(words!["SENTINEL", "MASTERS"])?;
        let names = Vec::from_iter(all.items().iter().map(|primary| primary.field("name").text()));
        match (&self.import.primary_name, &names[..]) {
            (Some(name), _) if names.contains(name) => Ok(name.clone()),
            (None, [only]) => Ok(only.clone()),
            _ => bail!(Fatal(format!(
                "the sentinel {} watches {names:?}; choose one with --sentinel-name",
                sentinel.name
            ))),
        }
    }

    fn named_by_sentinel(&mut self) -> anyhow::Result<Address> {
        let mut sentinel = self.sentinel.take().context("no sentinel answers")?;
        let name = self.primary_name(&mut sentinel)?;
        let place = sentinel.call(words!["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name])?;
        self.sentinel = Some(sentinel);
        let place = format!("{}:{}", place.at(0).text(), place.at(1).text());
        let primary =
            self.known[0].at(&place).map(|it| Address { login: self.login.clone(), ..it });
        primary.with_context(|| format!("a sentinel names {place:?} as the primary"))
    }

    fn cluster(&mut self, address: Address, link: &mut Link) -> anyhow::Result<Vec<Primary>> {
        let view = Shard::read(link)?;
        let others = view.others.iter().map(|peer| {
            // A certificate is for the name, where there is one.
            let place =
                peer.named_place.as_ref().filter(|_| address.has_tls).unwrap_or(&peer.place);
            address.at(place).with_context(|| format!("the primary {place:?} has no address"))
        });
        let own = (!view.slots.is_empty()).then(|| Ok(address.clone()));
        let mut primaries = Vec::<Primary>::new();
        for address in own.into_iter().chain(others).collect::<Result<Vec<_>, _>>()? {
            self.learn(address.clone());
            let mut link = self.open(&address)?;
            let shard = Shard::read(&mut link)?;
            let is_agreed = !shard.slots.is_empty()
                && shard.others.len() + 1
                    == view.others.len() + usize::from(!view.slots.is_empty())
                && !primaries.iter().flat_map(|it| &it.shard).any(|other| other.overlaps(&shard));
            ensure!(is_agreed, "the Cluster's servers disagree on the slots of {address}");
            primaries.push(Primary { address, link, shard: Some(shard) });
        }
        ensure!(!primaries.is_empty(), "no server of the Cluster has slots");
        // The first speaks for the functions, so it must be the same every time.
        primaries.sort_by_key(|it| it.shard.as_ref().map(|shard| *shard.slots[0].start()));
        Ok(primaries)
    }

    /// Fails if `primary` no longer is one, or has other slots or peers. A server that does not answer shows nothing.
    pub(super) fn confirm(&mut self, primary: &mut Primary) -> anyhow::Result<()> {
        if let Some(shard) = &primary.shard {
            match Shard::read(&mut primary.link) {
                Ok(latest) => ensure!(latest == *shard, "the Cluster has changed"),
                Err(error) => ensure!(primary.link.is_broken, error),
            }
        } else if self.sentinel.is_some() {
            let named = self.named_by_sentinel()?;
            ensure!(named == primary.address, "the sentinels have made {named} the primary");
        }
        Ok(())
    }
}
