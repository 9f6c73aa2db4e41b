//! A connection's side of client-side caching, and what else is noted of its reads.

use std::collections::BTreeSet;
use std::ops::Bound;

use hedgerow_machine::Version;

use super::client::{Action, Client};
use super::connections::is_on;
use crate::budget::Budget;
use crate::commands::{Command, Handler, integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::registry::{Activity, RegistrationGuard, Tracker, TrackingProfile, prefix_of};
use crate::resp::Reply;

/// What one connection's prefixes may take, counting `PREFIX_OVERHEAD_BYTES` for each.
const PREFIXES_BYTES_MAX: usize = 256 << 10;
const PREFIX_OVERHEAD_BYTES: usize = 64;

/// What finding the readable ones among one command's keys may take.
const TRACKING_STEPS_MAX: usize = 2_000_000;

/// Eviction hears of this many of one command's keys.
const COUNTED_KEYS_MAX: usize = 4096;

/// The keys that a connection is told of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    /// All that it reads.
    #[default]
    Reads,
    /// Those that it reads after CLIENT CACHING YES.
    OptIn,
    /// Those that it reads, unless after CLIENT CACHING NO.
    OptOut,
    /// All that start with one of its prefixes.
    Broadcast,
}

/// What CLIENT TRACKING ON has asked for.
#[derive(Clone, Debug, Default)]
pub(super) struct TrackingOptions {
    mode: Mode,
    redirect: Option<u64>,
    ignores_own: bool,
    prefixes: BTreeSet<Vec<u8>>,
}

/// A connection that caches.
#[derive(Debug)]
pub(super) struct Tracked {
    options: TrackingOptions,
    /// It has the connection closed if its member may have missed a change.
    guard: RegistrationGuard,
    /// Whether CLIENT CACHING has made an exception of the next command, or of the transaction that is open.
    pub(super) is_excepted: bool,
}

fn add_prefix(prefixes: &mut BTreeSet<Vec<u8>>, new: &[u8], old: &BTreeSet<Vec<u8>>) -> Outcome {
    let longer = || {
        prefixes
            .range::<[u8], _>((Bound::Included(new), Bound::Unbounded))
            .next()
            .filter(|it| it.starts_with(new))
    };
    if let Some(other) = prefix_of(new, prefixes).or_else(longer) {
        let (first, relation, second) = match old.contains(other) {
            true => (new, &b"an existing"[..], &other[..]),
            false => (&other[..], &b"another provided"[..], new),
        };
        let rule = b"'. Prefixes for a single client must not overlap.";
        return Err(CommandError::joining(&[
            b"ERR Prefix '",
            first,
            b"' overlaps with ",
            relation,
            b" prefix '",
            second,
            rule,
        ]));
    }
    prefixes.insert(new.to_vec());
    Ok(())
}

impl Client {
    pub(super) fn choose_tracking(&mut self, args: &[&[u8]]) -> Outcome {
        let (mut options, mut prefixes, mut words) =
            (TrackingOptions::default(), Vec::new(), args[1..].iter());
        let [mut is_broadcast, mut opts_in, mut opts_out] = [false; 3];
        while let Some(word) = words.next() {
            match &keyword(word)[..] {
                b"BCAST" => is_broadcast = true,
                b"OPTIN" => opts_in = true,
                b"OPTOUT" => opts_out = true,
                b"NOLOOP" => options.ignores_own = true,
                b"PREFIX" => prefixes.push(*words.next().ok_or(CommandError::SYNTAX)?),
                b"REDIRECT" => {
                    let word = words.next().ok_or(CommandError::SYNTAX)?;
                    if options.redirect.is_some() {
                        return Err(CommandError::new(
                            "ERR A client can only redirect to a single other client",
                        ));
                    }
                    let id = integer(word)?;
                    let target = self.server.registry.connection(id as u64);
                    target.filter(|it| it.profile().user_id == self.user()).ok_or(
                        CommandError::new("ERR The client ID you want redirect to does not exist"),
                    )?;
                    options.redirect = Some(id as u64);
                }
                _ => return Err(CommandError::SYNTAX),
            }
        }
        if !is_on(args[0])? {
            self.act(Action::Track(None));
            return Ok(());
        }
        let old = self.tracking.as_ref().map(|it| &it.options);
        let refusal = match old.map(|it| it.mode) {
            _ if !self.server.registry.has_keyspace() => {
                "ERR a proxy cannot track keys, since no quorum signs invalidations"
            }
            _ if !is_broadcast && !prefixes.is_empty() => {
                "ERR PREFIX option requires BCAST mode to be enabled"
            }
            Some(old) if (old == Mode::Broadcast) != is_broadcast => {
                "ERR You can't switch BCAST mode on/off before disabling tracking for this client, and then re-enabling it with a different mode."
            }
            _ if is_broadcast && (opts_in || opts_out) => {
                "ERR OPTIN and OPTOUT are not compatible with BCAST"
            }
            _ if opts_in && opts_out => "ERR You can't specify both OPTIN mode and OPTOUT mode",
            Some(old) if (old == Mode::OptIn && opts_out) || (old == Mode::OptOut && opts_in) => {
                "ERR You can't switch OPTIN/OPTOUT mode before disabling tracking for this client, and then re-enabling it with a different mode."
            }
            _ => "",
        };
        if !refusal.is_empty() {
            return Err(CommandError::new(refusal));
        }
        let modes =
            [(is_broadcast, Mode::Broadcast), (opts_in, Mode::OptIn), (opts_out, Mode::OptOut)];
        options.mode = modes
            .into_iter()
            .find_map(|(is_chosen, mode)| is_chosen.then_some(mode))
            .unwrap_or_default();
        if is_broadcast {
            options.prefixes = self.joined_prefixes(
                &old.map(|it| it.prefixes.clone()).unwrap_or_default(),
                &prefixes,
            )?;
        }
        self.act(Action::Track(Some(options)));
        Ok(())
    }

    /// No prefix at all stands for the empty one.
    fn joined_prefixes(
        &self,
        old: &BTreeSet<Vec<u8>>,
        new: &[&[u8]],
    ) -> Result<BTreeSet<Vec<u8>>, CommandError> {
        let lengths = old.iter().map(Vec::len).chain(new.iter().map(|it| it.len()));
        if lengths.map(|len| len + PREFIX_OVERHEAD_BYTES).sum::<usize>() > PREFIXES_BYTES_MAX {
            return Err(CommandError::new("ERR a client's prefixes may take 256 KiB"));
        }
        let mut all = old.clone();
        new.iter().try_for_each(|prefix| add_prefix(&mut all, prefix, old))?;
        if new.is_empty() {
            all = [Vec::new()].into();
        }
        let is_allowed = all.iter().all(|prefix| self.rights().may_read_all_under(prefix));
        is_allowed.then_some(all).ok_or(CommandError::new("NOPERM No permissions to access a key"))
    }

    pub(super) fn set_tracking(&mut self, options: Option<TrackingOptions>) {
        if self.tracking.is_none() && options.is_none() {
            return;
        }
        let tracker = options.as_ref().map(|it| Tracker {
            mailbox: self.mailbox.clone(),
            connection: self.server.registry.connection_id(self.id),
            redirect: it.redirect,
            ignores_own: it.ignores_own,
            prefixes: it.prefixes.clone(),
        });
        let old_guard = self.tracking.take().map(|it| it.guard);
        self.tracking = options.map(|options| {
            let guard = old_guard.unwrap_or_else(|| self.register(Activity::Tracking));
            guard.rest_on(self.user());
            Tracked { options, guard, is_excepted: false }.into()
        });
        self.mailbox.profile().tracking = self.tracking.as_ref().map(|it| TrackingProfile {
            redirect: it.options.redirect,
            is_broadcast: it.options.mode == Mode::Broadcast,
            is_redirect_broken: false,
        });
        self.server.registry.set_tracker(self.id, tracker);
    }

    /// A connection that logs in anew goes on caching, so its tracking rests on that user too.
    pub(super) fn rest_tracking_on_user(&self) {
        self.tracking.iter().for_each(|tracked| tracked.guard.rest_on(self.user()));
    }

    pub(super) fn choose_caching(&mut self, answer: &[u8]) -> Outcome {
        let Some(tracked) = &mut self.tracking else {
            return Err(CommandError::new(
                "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled",
            ));
        };
        match (&keyword(answer)[..], tracked.options.mode) {
            (b"YES", Mode::OptIn) | (b"NO", Mode::OptOut) => tracked.is_excepted = true,
            (b"YES", _) => {
                return Err(CommandError::new(
                    "ERR CLIENT CACHING YES is only valid when tracking is enabled in OPTIN mode.",
                ));
            }
            (b"NO", _) => {
                return Err(CommandError::new(
                    "ERR CLIENT CACHING NO is only valid when tracking is enabled in OPTOUT mode.",
                ));
            }
            _ => return Err(CommandError::SYNTAX),
        }
        Ok(())
    }

    /// Whether the client may cache the reply to a command that is about to be sent, and so its keys must be listed.
    #[inline]
    pub(super) fn may_cache(&self, command: &Command) -> bool {
        let Some(tracked) = &self.tracking else { return false };
        let is_chosen = match tracked.options.mode {
            Mode::Reads => true,
            Mode::OptIn => tracked.is_excepted,
            Mode::OptOut => !tracked.is_excepted,
            Mode::Broadcast => false,
        };
        is_chosen
            && matches!(
                command.handler,
                Handler::Read(_) | Handler::Caching { .. } | Handler::Script(_)
            )
    }

    /// Whether [`note_reads`](Self::note_reads) may have anything to do.
    pub(super) fn notes_reads(&self) -> bool {
        self.tracking.is_some() || self.server.registry.reads.is_wanted()
    }

    /// Notes the keys of a command that is about to be sent, for the client's cache and for eviction.
    #[inline]
    pub(super) fn note_reads(&self, command: &Command, words: &[&[u8]]) {
        if self.may_cache(command) {
            self.track_keys(command, words);
        }
        self.count_reads(command, words);
    }

    #[inline]
    pub(super) fn count_reads(&self, command: &Command, words: &[&[u8]]) {
        if self.server.registry.reads.is_wanted()
            && (command.name == "touch" || !self.mailbox.profile().choices.is_no_touch)
        {
            let budget = Budget::for_session();
            for (position, key) in
                command.keys.among(words).into_iter().enumerate().take(COUNTED_KEYS_MAX)
            {
                if command.reads_key(words, position)
                    && self.rights().may_read(key, &budget) == Ok(true)
                {
                    self.server.registry.reads.count(self.db(), key);
                }
            }
        }
    }

    /// A key that the user may not read is not tracked, since an invalidation would show when it changes.
    pub(super) fn track_keys(&self, command: &Command, words: &[&[u8]]) {
        let (mut keys, budget) =
            (command.keys.among(words), Budget::allowance(TRACKING_STEPS_MAX, Version::LATEST));
        keys.retain(|key| self.rights().may_read(key, &budget) == Ok(true));
        if budget.is_spent() {
            // The client might cache a key that is not tracked.
            return self.mailbox.kill();
        }
        self.server.registry.track(&self.mailbox, self.id, &keys);
    }

    /// CLIENT GETREDIR and CLIENT TRACKINGINFO.
    pub(super) fn show_tracking(&self, name: &str, reply: &mut Reply) {
        let redirect =
            self.tracking.as_ref().map_or(-1, |it| it.options.redirect.unwrap_or(0) as i64);
        if name == "client|getredir" {
            return reply.integer(redirect);
        }
        let (off, mut flags) =
            (TrackingOptions::default(), vec![if self.tracking.is_some() { "on" } else { "off" }]);
        let options = self.tracking.as_ref().map_or(&off, |it| &it.options);
        flags.extend(
            match (options.mode, self.tracking.as_ref().is_some_and(|it| it.is_excepted)) {
                (Mode::Reads, _) => &[][..],
                (Mode::Broadcast, _) => &["bcast"],
                (Mode::OptIn, false) => &["optin"],
                (Mode::OptIn, true) => &["optin", "caching-yes"],
                (Mode::OptOut, false) => &["optout"],
                (Mode::OptOut, true) => &["optout", "caching-no"],
            },
        );
        flags.extend(options.ignores_own.then_some("noloop"));
        flags.extend(
            self.mailbox
                .profile()
                .tracking
                .is_some_and(|it| it.is_redirect_broken)
                .then_some("broken_redirect"),
        );
        reply.map(3);
        reply.field("flags").set(flags.len());
        flags.into_iter().for_each(|flag| reply.bulk(flag));
        reply.field("redirect").integer(redirect);
        reply.field("prefixes").bulks(&Vec::from_iter(&options.prefixes));
    }
}
