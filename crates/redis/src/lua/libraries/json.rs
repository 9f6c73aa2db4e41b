//! `cjson`'s encoder and decoder. Its strings are bytes, and need not be UTF-8.

use super::json_settings::{self, DEFAULTS, DEPTH_MAX, OFF, ON, Settings};
use crate::lua::native::{Call, Data, Failure, Native, Results, Table};
use crate::number::{parse_double_loosely, print_to_digits};

/// What it takes to list a hole in an array, and to write its `null`.
const STEPS_PER_HOLE: usize = 8;
const BYTES_PER_HOLE: usize = 24;

/// The letters of the short escapes, and what they stand for.
const ESCAPES: [&[u8; 8]; 2] = [b"\"\\/bfnrt", b"\"\\/\x08\x0c\n\r\t"];

pub(super) const FUNCTIONS: &[(&str, Native)] = &[("encode", encode), ("decode", decode)];

fn check_count(call: &Call<'_>) -> Result<(), Failure> {
    (call.count == 1)
        .then_some(())
        .ok_or_else(|| Failure::Argument(1, "expected 1 argument".into()))
}

fn encode(call: &Call<'_>) -> Results {
    check_count(call)?;
    let mut settings = json_settings::of(call);
    settings.encode_depth = settings.encode_depth.min(DEPTH_MAX);
    let mut encoder = Encoder { call, settings, json: Vec::new() };
    encoder.write(&call.data(1, settings.encode_depth)?)?;
    Ok(vec![Data::Text(encoder.json)])
}

fn refusal(value: &Data, why: &str) -> Failure {
    format!("Cannot serialise {}: {why}", value.type_name()).into()
}

fn write_text(text: &[u8], json: &mut Vec<u8>) {
    json.push(b'"');
    for &byte in text {
        match ESCAPES[1].iter().position(|&it| it == byte) {
            Some(at) => json.extend([b'\\', ESCAPES[0][at]]),
            None if byte.is_ascii_control() => json.extend(format!("\\u{byte:04x}").bytes()),
            None => json.push(byte),
        }
    }
    json.push(b'"');
}

/// Writes Lua's values as JSON.
struct Encoder<'a, 'run> {
    call: &'a Call<'run>,
    settings: Settings,
    json: Vec<u8>,
}

impl Encoder<'_, '_> {
    fn write(&mut self, value: &Data) -> Result<(), Failure> {
        match value {
            Data::Nil | Data::Null => self.json.extend(b"null"),
            Data::Bool(it) => self.json.extend(it.to_string().bytes()),
            Data::Number(it) => match self.settings.encodes_invalid_numbers {
                OFF if !it.is_finite() => return Err(refusal(value, "must not be NaN or Inf")),
                choice if choice != ON && !it.is_finite() => self.json.extend(b"null"),
                _ if it.is_nan() => self.json.extend(b"nan"),
                _ => self.json.extend(print_to_digits(*it, self.settings.precision).bytes()),
            },
            Data::Text(text) => {
                self.call.gather(2 * text.len())?;
                self.call.spend(text.len()).map(|()| write_text(text, &mut self.json))?
            }
            Data::Table(table) => self.write_table(table)?,
            Data::TooDeep => {
                let depth = self.settings.encode_depth + 1;
                return Err(format!("Cannot serialise, excessive nesting ({depth})").into());
            }
            _ => return Err(refusal(value, "type not supported")),
        }
        Ok(())
    }

    /// The elements, holes too, if the table is to be written as an array.
    fn as_array<'t>(&self, table: &'t Table) -> Result<Option<Vec<&'t Data>>, Failure> {
        let position = |key: &Data| match *key {
            Data::Number(at) if at >= 1.0 && at.fract() == 0.0 => Some(at as usize),
            _ => None,
        };
        let Some(positions) =
            table.pairs.iter().map(|it| position(&it.0)).collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        let len = positions.iter().copied().max().unwrap_or(table.items.len());
        let is_sparse = |it: Settings| {
            it.sparse_ratio > 0 && len > it.sparse_safe_len.max(it.sparse_ratio * table.len())
        };
        if is_sparse(self.settings) {
            return match self.settings.converts_sparse_arrays {
                OFF => Err("Cannot serialise table: excessively sparse array".into()),
                _ => Ok(None),
            };
        }
        // Copying the table has paid for as many holes as the defaults allow.
        if is_sparse(DEFAULTS) {
            self.call.spend(len.saturating_mul(STEPS_PER_HOLE))?;
            self.call.gather(len * BYTES_PER_HOLE)?;
        }
        let mut elements = Vec::from_iter(&table.items);
        elements.resize(len, &Data::Nil);
        positions.iter().zip(&table.pairs).for_each(|(at, (_, value))| elements[at - 1] = value);
        Ok((len > 0).then_some(elements))
    }

    fn write_table(&mut self, table: &Table) -> Result<(), Failure> {
        let elements = self.as_array(table)?;
        let [open, close] = *if elements.is_some() { b"[]" } else { b"{}" };
        self.json.push(open);
        match elements {
            Some(elements) => elements
                .into_iter()
                .try_for_each(|it| self.write(it).map(|()| self.json.push(b',')))?,
            None => table.try_for_each(|key, value| {
                match key {
                    Data::Text(_) => self.write(key)?,
                    Data::Number(it) => write_text(
                        print_to_digits(*it, self.settings.precision).as_bytes(),
                        &mut self.json,
                    ),
                    _ => return Err(refusal(key, "table key must be a number or string")),
                }
                self.json.push(b':');
                self.write(value).map(|()| self.json.push(b','))
            })?,
        }
        self.json.pop_if(|last| *last == b',');
        self.json.push(close);
        Ok(())
    }
}

/// Whether it starts as no number of JSON does, like `+1`, `0x1`, `01` or `-inf`.
fn is_lax_number(word: &[u8]) -> bool {
    !matches!(
        word.strip_prefix(b"-").unwrap_or(word),
        [b'1'..=b'9', ..] | [b'0'] | [b'0', b'.' | b'e' | b'E', ..]
    )
}

/// One token of JSON.
enum Token {
    Value(Data),
    Mark(u8),
    End,
    Invalid(&'static str),
}

/// Reads JSON into Lua's values.
struct Parser<'a, 'run> {
    call: &'a Call<'run>,
    settings: Settings,
    json: &'a [u8],
    at: usize,
    /// Of the latest token.
    start: usize,
}

fn decode(call: &Call<'_>) -> Results {
    check_count(call)?;
    let mut parser =
        Parser { call, settings: json_settings::of(call), json: call.text(1)?, at: 0, start: 0 };
    call.spend(parser.json.len())?;
    let first = parser.next();
    let value = parser.value(first, 0)?;
    match parser.next() {
        Token::End => Ok(vec![value]),
        other => Err(parser.expected("the end", &other)),
    }
}

impl Parser<'_, '_> {
    fn expected(&self, wanted: &str, found: &Token) -> Failure {
        let found = match found {
            Token::Value(Data::Text(_)) => "T_STRING",
            Token::Value(Data::Number(_)) => "T_NUMBER",
            Token::Value(Data::Bool(_)) => "T_BOOLEAN",
            Token::Value(_) => "T_NULL",
            Token::Mark(b'{') => "T_OBJ_BEGIN",
            Token::Mark(b'}') => "T_OBJ_END",
            Token::Mark(b'[') => "T_ARR_BEGIN",
            Token::Mark(b']') => "T_ARR_END",
            Token::Mark(b':') => "T_COLON",
            Token::Mark(_) => "T_COMMA",
            Token::End => "T_END",
            Token::Invalid(why) => why,
        };
        format!("Expected {wanted} but found {found} at character {}", self.start + 1).into()
    }

    fn value(&mut self, token: Token, depth: usize) -> Result<Data, Failure> {
        self.call.spend_on_value(0)?;
        let (close, ending) = match token {
            Token::Value(value) => return Ok(value),
            Token::Mark(b'[' | b'{') if depth == self.settings.decode_depth.min(DEPTH_MAX) => {
                let (depth, at) = (depth + 1, self.at);
                return Err(format!(
                    "Found too many nested data structures ({depth}) at character {at}"
                )
                .into());
            }
            Token::Mark(b'[') => (b']', "comma or array end"),
            Token::Mark(b'{') => (b'}', "comma or object end"),
            other => return Err(self.expected("value", &other)),
        };
        let (mut table, mut token) = (self.call.new_table()?, self.next());
        if matches!(token, Token::Mark(mark) if mark == close) {
            return Ok(Data::Table(table));
        }
        loop {
            match close {
                b']' => table.items.push(self.value(token, depth + 1)?),
                _ => table.pairs.push(self.pair(token, depth + 1)?),
            }
            token = match self.next() {
                Token::Mark(b',') => self.next(),
                Token::Mark(mark) if mark == close => return Ok(Data::Table(table)),
                other => return Err(self.expected(ending, &other)),
            };
        }
    }

    fn pair(&mut self, token: Token, depth: usize) -> Result<(Data, Data), Failure> {
        let Token::Value(key @ Data::Text(_)) = token else {
            return Err(self.expected("object key string", &token));
        };
        let token = match self.next() {
            Token::Mark(b':') => self.next(),
            other => return Err(self.expected("colon", &other)),
        };
        Ok((key, self.value(token, depth)?))
    }

    fn next(&mut self) -> Token {
        self.at += self.json[self.at..].iter().take_while(|it| b" \t\r\n".contains(it)).count();
        self.start = self.at;
        let rest = &self.json[self.at..];
        let word = &rest[..rest
            .iter()
            .take_while(|it| it.is_ascii_alphanumeric() || b"+-.".contains(it))
            .count()];
        self.at += word.len().max(rest.len().min(1));
        match (word, rest.first()) {
            (_, None) => Token::End,
            (_, Some(b'"')) => {
                self.text().map_or_else(Token::Invalid, |text| Token::Value(Data::Text(text)))
            }
            (_, Some(&mark @ (b'{' | b'}' | b'[' | b']' | b':' | b','))) => Token::Mark(mark),
            (b"null", _) => Token::Value(Data::Null),
            (b"true" | b"false", _) => Token::Value(Data::Bool(word == b"true")),
            _ => match parse_double_loosely(word, false) {
                Some(number)
                    if !word.is_empty()
                        && (self.settings.decodes_invalid_numbers == ON
                            || !is_lax_number(word)) =>
                {
                    Token::Value(Data::Number(number))
                }
                _ if matches!(rest[0], b'-' | b'0'..=b'9') => Token::Invalid("invalid number"),
                _ => Token::Invalid("invalid token"),
            },
        }
    }

    fn text(&mut self) -> Result<Vec<u8>, &'static str> {
        let (mut text, opening) = (Vec::new(), self.start);
        loop {
            self.start = self.at;
            self.at += match self.json[self.at..] {
                [] | [0, ..] => return Err("unexpected end of string"),
                [b'"', ..] => break,
                [b'\\', b'u', ..] => {
                    let letter = self.unicode().ok_or("invalid unicode escape code")?;
                    text.extend(letter.encode_utf8(&mut [0; 4]).bytes());
                    6 * letter.len_utf16()
                }
                [b'\\', ref rest @ ..] => {
                    let at = ESCAPES[0].iter().position(|it| Some(it) == rest.first());
                    text.push(ESCAPES[1][at.ok_or("invalid escape code")?]);
                    2
                }
                [byte, ..] => {
                    text.push(byte);
                    1
                }
            };
        }
        (self.start, self.at) = (opening, self.at + 1);
        Ok(text)
    }

    fn unicode(&self) -> Option<char> {
        let unit = |escape: &[u8]| {
            let digits = escape.strip_prefix(b"\\u")?.iter().map(|&it| char::from(it).to_digit(16));
            digits.into_iter().try_fold(0, |unit, digit| Some(unit << 4 | digit? as u16))
        };
        char::decode_utf16(self.json[self.at..].chunks_exact(6).map_while(unit)).next()?.ok()
    }
}
