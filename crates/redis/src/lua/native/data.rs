//! Lua values, copied out of the interpreter so that safe code can work on them.

#![deny(unsafe_code)]

use crate::number::print_general;

/// A function's number in Lua's registry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reference(pub(crate) i32);

/// A Lua value.
#[derive(Clone, Debug, Default)]
pub(crate) enum Data {
    #[default]
    Nil,
    Bool(bool),
    Number(f64),
    Text(Vec<u8>),
    Table(Box<Table>),
    /// `cjson.null`.
    Null,
    Function(Reference),
    /// Only to be handed to Lua: a function with these values of its own.
    Closure(super::Native, Box<Table>),
    Coroutine,
    /// A table below the depth that was asked for.
    TooDeep,
}

/// The contents of a Lua table.
#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    /// Under 1, 2, 3 and so on.
    pub(crate) items: Vec<Data>,
    /// The others, in Lua's order.
    pub(crate) pairs: Vec<(Data, Data)>,
}

impl Table {
    pub(crate) fn get(&self, name: &str) -> Option<&Data> {
        self.pairs.iter().find(|(key, _)| key.as_text() == Some(name.as_bytes())).map(|it| &it.1)
    }

    pub(crate) fn len(&self) -> usize {
        self.items.len() + self.pairs.len()
    }

    /// Lets `visit` see each key and value.
    pub(crate) fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(&Data, &Data) -> Result<(), E>,
    ) -> Result<(), E> {
        self.items
            .iter()
            .zip(1..)
            .try_for_each(|(item, at)| visit(&Data::Number(at.into()), item))?;
        self.pairs.iter().try_for_each(|(key, value)| visit(key, value))
    }
}

impl Data {
    pub(crate) fn text(bytes: impl AsRef<[u8]>) -> Self {
        Self::Text(bytes.as_ref().to_vec())
    }

    pub(crate) fn count(count: usize) -> Self {
        Self::Number(count as f64)
    }

    pub(crate) fn array(items: impl IntoIterator<Item = Self>) -> Self {
        Self::Table(Box::new(Table { items: items.into_iter().collect(), pairs: Vec::new() }))
    }

    pub(crate) fn map(pairs: Vec<(Self, Self)>) -> Self {
        Self::Table(Box::new(Table { items: Vec::new(), pairs }))
    }

    /// A table with one field.
    pub(crate) fn field(name: &str, value: Self) -> Self {
        Self::map(vec![(Self::text(name), value)])
    }

    pub(crate) fn as_text(&self) -> Option<&[u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Nil => "nil",
            Self::Bool(_) => "boolean",
            Self::Number(_) => "number",
            Self::Text(_) => "string",
            Self::Table(_) | Self::TooDeep => "table",
            Self::Null => "userdata",
            Self::Function(_) | Self::Closure(..) => "function",
            Self::Coroutine => "thread",
        }
    }

    pub(crate) fn into_message(self) -> Vec<u8> {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => print_general(number).into(),
            Self::Bool(it) => it.to_string().into(),
            other => other.type_name().into(),
        }
    }

    /// The text of the reply to a script that raised this.
    pub(crate) fn into_error(self) -> Vec<u8> {
        match self {
            Self::Table(table) => {
                table.get("err").and_then(Self::as_text).unwrap_or(b"ERR unknown error").into()
            }
            other => [b"ERR ", &other.into_message()[..]].concat(),
        }
    }
}

/// Why a function that is written in Rust raises an error.
#[derive(Debug)]
pub(crate) enum Failure {
    /// Lua adds the caller's line.
    Message(String),
    /// About the argument with this number, from 1. Lua adds the function's name too.
    Argument(usize, String),
    Value(Data),
    /// By Lua code that it called. The error is on top of the stack.
    Raised,
    /// The budget is spent.
    Spent,
}

impl From<&str> for Failure {
    fn from(message: &str) -> Self {
        Self::Message(message.into())
    }
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self::Message(message)
    }
}
