//! Reads requests from a byte stream that may be cut anywhere.

use super::inline;
use crate::STRING_BYTES_MAX;
use crate::item::{self, push_length};
use crate::number::parse_integer;
use crate::program::{ItemLimit, LOGGED_ITEM_BYTES_MAX};

const LINE_BYTES_MAX: usize = 64 << 10;
const ARGUMENTS_MAX: i64 = 4 << 20;

/// The buffer of a larger request is freed once it has been handled.
const RETAINED_BYTES_MAX: usize = 16 << 10;

/// The text after "Protocol error: ". The stream cannot be read any further.
pub(crate) type ProtocolError = String;

/// What the parser needs next.
#[derive(Clone, Copy, Debug, Default)]
enum Expecting {
    #[default]
    Request,
    Length,
    /// This many more bytes of an argument, and then its line end.
    Bytes(usize),
}

/// Copies arguments as they arrive, so a declared length reserves nothing.
#[derive(Debug)]
pub(crate) struct Parser {
    limit: ItemLimit,
    expecting: Expecting,
    arguments_left: usize,
    item: Vec<u8>,
}

impl Parser {
    pub(crate) fn new(limit: ItemLimit) -> Self {
        Self { limit, expecting: Expecting::Request, arguments_left: 0, item: Vec::new() }
    }

    /// The memory that it holds.
    pub(crate) fn bytes(&self) -> usize {
        self.item.len()
    }

    /// Consumes `input` up to the end of the next request, and returns that as a program item.
    /// Returns `None` once what is left is less than a line.
    pub(crate) fn next(&mut self, input: &mut &[u8]) -> Result<Option<&[u8]>, ProtocolError> {
        loop {
            match self.expecting {
                Expecting::Request => {
                    self.item.clear();
                    let is_inline = input.first() != Some(&b'*');
                    let what = if is_inline { "inline request" } else { "mbulk count string" };
                    let Some(line) = take_line(input, what)? else { return Ok(None) };
                    if !is_inline {
                        self.begin_array(&line[1..])?;
                        continue;
                    }
                    let words = inline::split(line).ok_or("unbalanced quotes in request")?;
                    if !words.is_empty() {
                        item::push(&mut self.item, &words);
                        return Ok(Some(&self.item));
                    }
                }
                Expecting::Length => {
                    if self.take_short_arguments(input) {
                        return Ok(Some(&self.item));
                    }
                    if let Some(&other) = input.first().filter(|&&first| first != b'$') {
                        return Err(format!("expected '$', got '{}'", char::from(other)));
                    }
                    let Some(line) = take_line(input, "bulk count string")? else {
                        return Ok(None);
                    };
                    self.begin_argument(&line[1..])?;
                }
                Expecting::Bytes(left) => {
                    let (arrived, rest) = input.split_at(left.min(input.len()));
                    // Copying a larger buffer as it doubles would hold up other clients.
                    if self.item.len() + arrived.len() > LOGGED_ITEM_BYTES_MAX / 2 {
                        self.item.reserve(left + RETAINED_BYTES_MAX);
                    }
                    self.item.extend_from_slice(arrived);
                    (*input, self.expecting) = (rest, Expecting::Bytes(left - arrived.len()));
                    let Some((line_end, rest)) = input.split_first_chunk() else { return Ok(None) };
                    // Redis skips these two bytes unseen, and so stores a miscounted value.
                    if line_end != b"\r\n" {
                        return Err("invalid CRLF in request".into());
                    }
                    *input = rest;
                    self.arguments_left -= 1;
                    if self.arguments_left == 0 {
                        self.expecting = Expecting::Request;
                        return Ok(Some(&self.item));
                    }
                    self.expecting = Expecting::Length;
                }
            }
        }
    }

    /// A quicker way for the usual arguments, which are short and have arrived whole. Returns whether it has
    /// completed the request.
    #[inline]
    fn take_short_arguments(&mut self, input: &mut &[u8]) -> bool {
        while let Some((argument, rest)) = split_short_argument(input)
            && self.limit.admits(self.item.len() + argument.len())
        {
            self.item.push(argument.len() as u8);
            self.item.extend_from_slice(argument);
            *input = rest;
            self.arguments_left -= 1;
            if self.arguments_left == 0 {
                self.expecting = Expecting::Request;
                return true;
            }
        }
        false
    }

    /// The request that has just been returned, without a copy.
    pub(crate) fn take_request(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.item)
    }

    /// Lets go of a large request that has been handled.
    pub(crate) fn release(&mut self) {
        if matches!(self.expecting, Expecting::Request) && self.item.capacity() > RETAINED_BYTES_MAX
        {
            self.item = Vec::new();
        }
    }

    fn begin_array(&mut self, digits: &[u8]) -> Result<(), ProtocolError> {
        let count = parse_integer(digits).filter(|&count| count <= ARGUMENTS_MAX);
        if let count @ 1.. = count.ok_or("invalid multibulk length")? {
            (self.expecting, self.arguments_left) = (Expecting::Length, count as usize);
            push_length(&mut self.item, count as u64);
        }
        Ok(())
    }

    fn begin_argument(&mut self, digits: &[u8]) -> Result<(), ProtocolError> {
        let length = parse_integer(digits).and_then(|length| usize::try_from(length).ok());
        let length = length.filter(|&length| length <= STRING_BYTES_MAX);
        let length = length.ok_or("invalid bulk length")?;
        if !self.limit.admits(self.item.len() + length) {
            return Err(format!("request is larger than {}", self.limit));
        }
        push_length(&mut self.item, length as u64);
        self.expecting = Expecting::Bytes(length);
        Ok(())
    }
}

/// A well-formed argument of under 100 bytes, and what follows it.
#[inline]
fn split_short_argument(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = match input {
        [b'$', ones @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => (ones - b'0', rest),
        [b'$', tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => {
            (10 * (tens - b'0') + (ones - b'0'), rest)
        }
        _ => return None,
    };
    let (argument, rest) = rest.split_at_checked(length.into())?;
    Some((argument, rest.strip_prefix(b"\r\n")?))
}

#[inline]
fn take_line<'a>(input: &mut &'a [u8], what: &str) -> Result<Option<&'a [u8]>, ProtocolError> {
    match input.iter().take(LINE_BYTES_MAX).position(|&byte| byte == b'\n') {
        Some(end) => {
            let line = &input[..end];
            *input = &input[end + 1..];
            Ok(Some(line.strip_suffix(b"\r").unwrap_or(line)))
        }
        None if input.len() >= LINE_BYTES_MAX => Err(format!("too big {what}")),
        None => Ok(None),
    }
}
