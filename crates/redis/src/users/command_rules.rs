//! The commands of one selector. The rules are stored, and not what they come to, so that a category takes in
//! the commands of later releases.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::commands::{CATEGORIES, Command, Effect, Keys, find_by_full_name};

/// Valkey's commands that are left out here. Rules may name them, since ACL files do.
const LEFT_OUT: &str = "debug failover migrate module module|help module|list module|load \
    module|loadex module|unload pfdebug pfselftest psync replconf replicaof restore-asking \
    script|debug shutdown slaveof sync";

const UNKNOWN: &str = "Unknown command or category name in ACL";

/// What a rule is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Subject {
    Category(String),
    /// A command with all its subcommands, or one subcommand.
    Command(String),
    /// A command without subcommands, when its first argument is this.
    FirstArgument {
        command: String,
        argument: String,
    },
    /// What `hedgerow user add --read-only` denies.
    Changing,
    /// What `hedgerow user add --prefix` denies.
    Global,
}

impl Subject {
    /// Reads what follows a rule's sign.
    pub(super) fn parse(text: &[u8], allows: bool) -> Result<Self, &'static str> {
        let text = str::from_utf8(text).map_err(|_| UNKNOWN)?.to_ascii_lowercase();
        if let Some(category) = text.strip_prefix('@') {
            let is_known = CATEGORIES.contains(&category);
            return is_known.then(|| Self::Category(category.into())).ok_or(UNKNOWN);
        }
        if find_by_full_name(text.as_bytes()).is_some() || LEFT_OUT.split(' ').any(|it| it == text)
        {
            return Ok(Self::Command(text));
        }
        let (name, argument) = text.rsplit_once('|').filter(|_| allows).ok_or(UNKNOWN)?;
        let has_subcommands = match find_by_full_name(name.as_bytes()) {
            Some(command) if command.depth > 1 => {
                return Err("Allowing first-arg of a subcommand is not supported");
            }
            Some(command) => !command.subcommands().is_empty() && name != "sentinel",
            None if name == "debug" => false,
            None => return Err(UNKNOWN),
        };
        if argument.is_empty() || argument.contains(char::is_whitespace) {
            return Err("Syntax error");
        }
        let subject = Self::FirstArgument { command: name.into(), argument: argument.into() };
        (!has_subcommands).then_some(subject).ok_or(UNKNOWN)
    }

    /// The commands that it is about whatever their arguments.
    fn commands(&self) -> Vec<&'static Command> {
        let changes_member = |command: &Command| {
            command.is_kill() || matches!(command.name, "config|resetstat" | "latency|reset")
        };
        let all = Command::all_with_subcommands();
        match self {
            Self::Category(name) => all.filter(|it| it.is_in_category(name.as_bytes())).collect(),
            Self::Command(name) => {
                let named = find_by_full_name(name.as_bytes()).into_iter();
                named.flat_map(|it| [it].into_iter().chain(it.subcommands())).collect()
            }
            Self::FirstArgument { .. } => Vec::new(),
            Self::Changing => all
                .filter(|it| {
                    it.effect != Effect::None || it.is_in_category(b"write") || changes_member(it)
                })
                .collect(),
            Self::Global => all.filter(|it| it.keys == Keys::Whole || changes_member(it)).collect(),
        }
    }

    /// Whether a rule about this leaves an earlier one about `other` without effect.
    fn supersedes(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Command(own),
                Self::Command(name) | Self::FirstArgument { command: name, .. },
            ) => {
                name.strip_prefix(own).is_some_and(|rest| rest.is_empty() || rest.starts_with('|'))
            }
            _ => self == other,
        }
    }

    /// As Valkey's rules name it, without their signs.
    fn names(&self) -> Vec<String> {
        let commands = || self.commands().into_iter();
        match self {
            Self::Category(name) => vec![format!("@{name}")],
            Self::Command(name) => vec![name.clone()],
            Self::FirstArgument { command, argument } => vec![format!("{command}|{argument}")],
            Self::Changing => {
                let others = commands().filter(|it| !it.is_in_category(b"write"));
                ["@write"].into_iter().chain(others.map(|it| it.name)).map(String::from).collect()
            }
            Self::Global => commands().map(|it| it.name.into()).collect(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Rule {
    subject: Subject,
    allows: bool,
}

/// What the rules come to.
#[derive(Clone, Debug)]
struct Permissions {
    /// By the commands' numbers.
    is_allowed: Vec<bool>,
    /// The commands that are allowed with one first argument, by their names.
    first_arguments: Vec<(String, String)>,
    allows_writes: bool,
}

/// The last rule about a command decides.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CommandRules {
    /// What holds where no rule does.
    allows_others: bool,
    rules: Vec<Rule>,
    #[serde(skip)]
    permissions: OnceLock<Permissions>,
}

impl PartialEq for CommandRules {
    fn eq(&self, other: &Self) -> bool {
        self.allows_others == other.allows_others && self.rules == other.rules
    }
}

impl CommandRules {
    /// Every command, or none.
    pub(super) fn uniform(allows: bool) -> Self {
        Self { allows_others: allows, ..Self::default() }
    }

    pub(super) fn add(&mut self, subject: Subject, allows: bool) {
        self.rules.retain(|rule| !subject.supersedes(&rule.subject));
        self.rules.push(Rule { subject, allows });
        self.permissions.take();
    }

    fn permissions(&self) -> &Permissions {
        self.permissions.get_or_init(|| {
            let mut is_allowed = vec![self.allows_others; Command::all_with_subcommands().count()];
            let mut first_arguments: Vec<(String, String)> = Vec::new();
            for Rule { subject, allows } in &self.rules {
                for command in subject.commands() {
                    is_allowed[command.number()] = *allows;
                    first_arguments.retain(|(name, _)| name != command.name);
                }
                if let Subject::FirstArgument { command, argument } = subject {
                    first_arguments.push((command.clone(), argument.clone()));
                }
            }
            let is_ever_allowed = |command: &Command| {
                is_allowed[command.number()]
                    || first_arguments.iter().any(|(name, _)| name == command.name)
            };
            let allows_writes =
                Command::all_with_subcommands().any(|it| it.writes_data() && is_ever_allowed(it));
            Permissions { is_allowed, first_arguments, allows_writes }
        })
    }

    #[inline]
    pub(super) fn is_all(&self) -> bool {
        self.allows_others && self.rules.is_empty()
    }

    pub(super) fn allow(&self, command: &Command, words: &[&[u8]]) -> bool {
        let Permissions { is_allowed, first_arguments, .. } = self.permissions();
        let fits = |(name, argument): &(String, String)| {
            name == command.name
                && words.get(1).is_some_and(|it| it.eq_ignore_ascii_case(argument.as_bytes()))
        };
        is_allowed[command.number()] || first_arguments.iter().any(fits)
    }

    pub(super) fn allows_writes(&self) -> bool {
        self.is_all() || self.permissions().allows_writes
    }

    /// As rules.
    pub(crate) fn describe(&self) -> String {
        let sign = |allows: bool| if allows { '+' } else { '-' };
        let mut words = vec![format!("{}@all", sign(self.allows_others))];
        for Rule { subject, allows } in &self.rules {
            words.extend(subject.names().iter().map(|name| format!("{}{name}", sign(*allows))));
        }
        words.join(" ")
    }
}
