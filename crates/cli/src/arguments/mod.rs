//! The command line. Scripts rely on these spellings.

#[cfg(feature = "bench")]
pub(crate) mod bench;
#[cfg(feature = "ledger")]
pub(crate) mod ledger;
mod moving;
#[cfg(feature = "sim")]
pub(crate) mod sim;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use clap::{Args, Parser, Subcommand};
use hedgerow::{Certificates, CommitRule, Engine, Member};
use hedgerow_database::QuotaSetting;

use crate::settings::Settings;

pub(crate) use self::moving::{ClientTls, Export, Import};

/// A replicated, durable, linearizable database that keeps committing without its leader.
#[derive(Parser)]
#[command(name = "hedgerow", version)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a local cluster of real processes until Ctrl-C
    Dev(Dev),
    /// Write the settings and keys of a new cluster
    Init(Init),
    /// Run one member
    Serve(Serve),
    /// Run one member with etcd's flags, variables and file; so does this program if it is called etcd
    #[command(disable_help_flag = true)]
    Etcd {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Serve Redis clients for a hotstuff cluster, and believe no single member
    Proxy(Proxy),
    /// Make a key for a member or a client of a hotstuff cluster, and its public half
    Keygen {
        /// The key to write, such as member.key; the public half then goes to member.pub
        file: PathBuf,
    },
    /// Manage whose commands a hotstuff cluster runs
    #[command(subcommand)]
    Client(ClientCommand),
    /// Show the cluster at a glance; exit 1 without a quorum
    Status(Status),
    /// Add, remove or replace a member
    #[command(subcommand)]
    Member(MemberCommand),
    /// Change the consensus engine
    #[command(subcommand)]
    Engine(EngineCommand),
    /// Show the cluster version, which rises by itself once every member's release supports the next
    Upgrade(Upgrade),
    /// Leave out the command on which every member has panicked; all must be running
    Skip {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// Where the members have stopped applying, as `hedgerow status` shows
        position: u64,
        /// Skip it even if it may have been applied before a restart, which then loses its write
        #[arg(long)]
        force: bool,
    },
    /// Write a consistent backup while the cluster runs
    Backup {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The file to write, or - for standard output; an earlier backup there is replaced once the new one is whole
        file: PathBuf,
        /// Encrypt it for this public key of age, such as age1...; may be repeated
        #[arg(long, value_name = "RECIPIENT")]
        encrypt_to: Vec<Recipient>,
    },
    /// Write a new cluster, of any size, that starts from a backup, an RDB file or a snapshot of etcd
    Restore {
        #[command(flatten)]
        backup: BackupSource,
        #[command(flatten)]
        new: Init,
    },
    /// Check that a backup, an RDB file or a snapshot of etcd is whole, without restoring it
    Verify(BackupSource),
    /// Write a new cluster from a running survivor of one whose quorum is gone; may lose writes
    Rebuild {
        /// The old cluster's directory, with the administrator's key
        #[arg(value_name = "OLDDIR")]
        old: PathBuf,
        #[command(flatten)]
        new: Init,
    },
    /// Copy a Redis or an etcd into a cluster, from a server or a file; exit 1 if anything is left out
    Import(Import),
    /// Write one moment's data as a file for Redis, Valkey or etcd
    Export(Export),
    /// Manage who may log in
    #[command(subcommand)]
    User(UserCommand),
    /// Show or set how much data the cluster takes
    Quota {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// A size such as 20GiB, none, or auto for a third of the smallest voter's disk
        #[arg(value_name = "SIZE")]
        limit: Option<Limit>,
        /// Remove Redis keys at the quota, by a policy such as allkeys-lru; noeviction ends that
        #[arg(long, value_name = "POLICY")]
        evict: Option<hedgerow_database::EvictionPolicy>,
    },
    /// List the keys that were damaged on every member, on which commands fail until they are deleted
    Lost {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// Delete them all, also those whose names are unknown
        #[arg(long)]
        delete: bool,
    },
    /// Let a new cluster start whose members' directories are read-only; run it once, by hand
    Found {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
    },
    /// Write new keys for the members and the administrator, and revoke the administrator's old one
    Renew {
        /// The cluster's directory, with the authority's key
        dir: PathBuf,
    },
    /// Verify the files of a member that is stopped, and change nothing; exit 1 on damage
    Check(Check),
    /// Run and use a payment network
    #[command(subcommand)]
    #[cfg(feature = "ledger")]
    Ledger(ledger::Ledger),
    /// Simulate clusters under faults; exit 1 on a violation
    #[cfg(feature = "sim")]
    Sim(sim::Sim),
    /// Measure local clusters under load and faults, beside Valkey and etcd
    #[cfg(feature = "bench")]
    Bench(bench::Bench),
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Upgrade {
    /// The cluster's directory, with the administrator's key
    pub(crate) dir: PathBuf,
    /// Keep the version from rising, so that members can go back to the release before
    #[arg(long, conflicts_with = "release")]
    pub(crate) hold: bool,
    /// Let it rise again
    #[arg(long)]
    pub(crate) release: bool,
}

#[derive(Subcommand)]
pub(crate) enum MemberCommand {
    /// Write DIR/NAME for a new member, which votes once it is served and has caught up
    Add {
        /// The cluster's directory, with the authority's and the administrator's keys
        dir: PathBuf,
        /// The member, and the address at which its peers dial it
        #[arg(value_name = "NAME=HOST:PORT")]
        member: Member,
        /// Under hotstuff: the public half of a key that the member has made
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
    /// Take a member out, unless that would lose the quorum
    Remove {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The member
        name: String,
    },
    /// Rebuild a member from its peers, with the same address and new keys
    Replace {
        /// The cluster's directory, with the authority's and the administrator's keys
        dir: PathBuf,
        /// The member
        name: String,
        /// Under hotstuff: the public half of a key that the member has made
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
pub(crate) enum ClientCommand {
    /// Write DIR/NAME.client for a proxy with a key of its own
    Add {
        /// The cluster's directory, with the authority's and the administrator's keys
        dir: PathBuf,
        /// The client
        name: String,
        /// The public half of a key that the client has made
        #[arg(long, value_name = "FILE")]
        key: Option<PathBuf>,
    },
    /// Refuse a client's key from now on
    Remove {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The client
        name: String,
    },
    /// List the clients
    List {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
    },
}

#[derive(Subcommand)]
pub(crate) enum EngineCommand {
    /// Go on with another engine, while the cluster serves
    Set {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// quepaxa, racs or rabia
        engine: Engine,
    },
}

#[derive(Subcommand)]
pub(crate) enum UserCommand {
    /// Add a user, with the password on standard input
    Add {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The user; `default` is the one that logs in with a password alone
        name: String,
        /// Let it only read
        #[arg(long)]
        read_only: bool,
        /// Let it name only keys that start so; may be given several times
        #[arg(long = "prefix", value_name = "PREFIX", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        prefixes: Vec<String>,
        /// Replace the password and the rights of a user that exists, and log it out
        #[arg(long)]
        replace: bool,
    },
    /// Change a user by Valkey's ACL rules, such as -flushall or ~cache:*
    Set {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The user
        name: String,
        /// The rules, which apply in order; give a password as # and its SHA-256
        #[arg(required = true, allow_hyphen_values = true, value_name = "RULE")]
        rules: Vec<String>,
    },
    /// Add the users of an ACL file or of a running Redis, or make them what it says; other users stay
    Load {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// A file with a line `user NAME RULE...` for each, or the redis:// URL of a server that has them
        #[arg(value_name = "FILE|URL")]
        file: PathBuf,
        #[command(flatten)]
        tls: ClientTls,
    },
    /// Let a user's clients change the users, the quota and eviction
    Grant {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The user; while there are none, `default` stands for every client
        name: String,
    },
    /// Take that right away again
    Revoke {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The user
        name: String,
    },
    /// Remove a user, whose connections lose their rights at once
    Remove {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
        /// The user
        name: String,
    },
    /// List the users and their rights
    List {
        /// The cluster's directory, with the administrator's key
        dir: PathBuf,
    },
}

/// A quota, as it is typed.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub(crate) QuotaSetting);

impl FromStr for Limit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.trim(), text.trim().parse::<bytesize::ByteSize>()) {
            ("auto", _) => Ok(Self(QuotaSetting::Auto)),
            ("none", _) => Ok(Self(QuotaSetting::Lifted)),
            (_, Ok(size)) if size.as_u64() > 0 => Ok(Self(QuotaSetting::Fixed(size.as_u64()))),
            _ => Err("expected a size above zero, such as 20GiB, or auto or none"),
        }
    }
}

/// A public key of age.
#[derive(Clone)]
pub(crate) struct Recipient(pub(crate) Arc<dyn age::Recipient + Send + Sync>);

impl FromStr for Recipient {
    type Err = &'static str;

    #[expect(deprecated, reason = "most keys that users have are of the classic kind")]
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let classic = text.trim().parse().map(|key: age::x25519::Recipient| Self(Arc::new(key)));
        let post_quantum =
            || text.trim().parse().map(|key: age::pq::Recipient| Self(Arc::new(key)));
        classic
            .or_else(|_| post_quantum())
            .map_err(|_| "expected a public key as age-keygen prints it, which starts with age1")
    }
}

#[derive(Args)]
pub(crate) struct BackupSource {
    /// The backup, a file or directory that `import` takes, or - for standard input
    pub(crate) file: PathBuf,
    /// The file with the key of age that it was encrypted for, as age-keygen writes it
    #[arg(long, value_name = "FILE")]
    pub(crate) identity: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Dev {
    /// Members of a new cluster [default: 3, or 4 under hotstuff]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=13))]
    pub(crate) nodes: Option<u8>,
    /// The consensus engine: quepaxa, racs, rabia or hotstuff [default: quepaxa, or the cluster's own]
    #[arg(long)]
    pub(crate) engine: Option<Engine>,
    /// Where the cluster keeps its data between runs
    #[arg(long, default_value = "hedgerow-dev")]
    pub(crate) dir: PathBuf,
    /// The first member's Redis port; the others follow it. Under hotstuff, the proxy's
    #[arg(long, default_value_t = 6379, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) port: u16,
    /// The first member's etcd port; the others follow it [default: free ones]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) etcd_port: Option<u16>,
}

#[derive(Args)]
pub(crate) struct Init {
    /// A directory that is empty or missing
    pub(crate) dir: PathBuf,
    /// A member, and the address at which its peers dial it; give 1 to 13
    #[arg(long = "member", value_name = "NAME=HOST:PORT", required = true, num_args = 1)]
    pub(crate) members: Vec<Member>,
    /// The consensus engine: quepaxa, racs, rabia or hotstuff
    #[arg(long, default_value_t)]
    pub(crate) engine: Engine,
    /// When hotstuff commits: two-chain or three-chain [default: two-chain]
    #[arg(long, value_name = "RULE")]
    pub(crate) commit_rule: Option<CommitRule>,
    /// What hotstuff's certificates are: ed25519 or bls [default: ed25519]
    #[arg(long, value_name = "KIND")]
    pub(crate) certificates: Option<Certificates>,
    /// Under hotstuff: the public half of a key that a member has made
    #[arg(long = "key", value_name = "NAME=FILE")]
    pub(crate) keys: Vec<String>,
}

#[derive(Args)]
#[command(mut_arg("redis", |arg| arg.required(true)))]
#[command(mut_arg("http", |arg| arg.hide(true)), mut_arg("data", |arg| arg.hide(true)))]
#[command(mut_arg("peer_listen", |arg| arg.hide(true)))]
#[command(mut_arg("etcd", |arg| arg.hide(true)), mut_arg("etcd_url", |arg| arg.hide(true)))]
pub(crate) struct Proxy {
    /// A client's directory, such as DIR/default.client, or the cluster's
    pub(crate) dir: PathBuf,
    #[command(flatten)]
    pub(crate) settings: Settings,
    /// Stop when standard input closes
    #[arg(long, hide = true)]
    pub(crate) supervised: bool,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// The member's directory, as written by `init`
    #[arg(value_name = "DIR/NAME")]
    pub(crate) dir: PathBuf,
    /// Take what flags and the environment leave unset from here [default: DIR/NAME/serve.toml]
    #[arg(long, env = "HEDGEROW_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) settings: Settings,
    /// Hedge, or under RACS complain, after this long instead of a measured time; only for experiments
    #[arg(long, value_name = "MILLISECONDS")]
    pub(crate) hedge_delay: Option<u32>,
    /// Talk to no peer, and only let `hedgerow rebuild` copy the data, as after a fork
    #[arg(long)]
    pub(crate) salvage: bool,
    /// Stop when standard input closes, so that a member never outlives its supervisor
    #[arg(long, hide = true)]
    pub(crate) supervised: bool,
}

#[derive(Args)]
pub(crate) struct Status {
    /// The cluster's directory, with the administrator's key
    pub(crate) dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// First wait this long at most until every member is ready and votes; exit 1 if one is not
    #[arg(long, value_name = "SECONDS")]
    pub(crate) wait: Option<u32>,
}

#[derive(Args)]
pub(crate) struct Check {
    /// The member's directory, as written by `init`
    #[arg(value_name = "DIR/NAME")]
    pub(crate) dir: PathBuf,
    /// The file that it is served with [default: DIR/NAME/serve.toml]
    #[arg(long, env = "HEDGEROW_CONFIG", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Where its log and its store are [default: as in that file, or DIR/NAME/data]
    #[arg(long, env = "HEDGEROW_DATA", value_name = "PATH")]
    pub(crate) data: Option<PathBuf>,
}
