//! Lua's patterns. Its own matcher can take exponential time and any amount of stack.

use crate::lua::native::{Call, Data, Failure};

const CAPTURES_MAX: usize = 32;
const DEPTH_MAX: usize = 200;

/// Where a capture ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Open,
    /// The capture is `()`, which stands for its place.
    Position,
    At(usize),
}

/// One search of a text, and its captures.
pub(super) struct Matcher<'a, 'run> {
    call: &'a Call<'run>,
    text: &'a [u8],
    captures: Vec<(usize, End)>,
    depth: usize,
}

/// Where the match ends.
type Found = Result<Option<usize>, Failure>;

fn is_in_class(byte: u8, letter: u8) -> bool {
    let is_in = match letter.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => byte.is_ascii_whitespace() || byte == 0x0b,
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return byte == letter,
    };
    is_in == letter.is_ascii_lowercase()
}

/// `set` is what stands between the brackets, after any caret.
fn is_in_set(byte: u8, mut set: &[u8]) -> bool {
    loop {
        let is_in;
        (is_in, set) = match set {
            [] => return false,
            [b'%', letter, rest @ ..] => (is_in_class(byte, *letter), rest),
            [low, b'-', high, rest @ ..] => ((low..=high).contains(&&byte), rest),
            [one, rest @ ..] => (*one == byte, rest),
        };
        if is_in {
            return true;
        }
    }
}

fn fits(byte: u8, item: &[u8]) -> bool {
    match item {
        b"." => true,
        [b'%', letter] => is_in_class(byte, *letter),
        [b'[', b'^', set @ .., b']'] => !is_in_set(byte, set),
        [b'[', set @ .., b']'] => is_in_set(byte, set),
        literal => literal == [byte],
    }
}

/// Splits off the first item that matches one byte.
fn split_item(pattern: &[u8]) -> Result<(&[u8], &[u8]), Failure> {
    let mut len = match pattern {
        b"%" => return Err("malformed pattern (ends with '%')".into()),
        [b'%', ..] => return Ok(pattern.split_at(2)),
        [b'[', b'^', ..] => 2,
        [b'[', ..] => 1,
        _ => return Ok(pattern.split_at(1)),
    };
    // A bracket that comes first is a member.
    loop {
        len += 1 + usize::from(*pattern.get(len).ok_or("malformed pattern (missing ']')")? == b'%');
        if pattern.get(len) == Some(&b']') {
            return Ok(pattern.split_at(len + 1));
        }
    }
}

impl<'a, 'run> Matcher<'a, 'run> {
    pub(super) fn new(call: &'a Call<'run>, text: &'a [u8]) -> Self {
        Self { call, text, captures: Vec::new(), depth: 0 }
    }

    /// The first match that starts at `first` or, unless it is anchored, later.
    pub(super) fn search(
        &mut self,
        pattern: &[u8],
        first: usize,
        is_anchored: bool,
    ) -> Result<Option<(usize, usize)>, Failure> {
        for start in (first..=self.text.len()).take(if is_anchored { 1 } else { usize::MAX }) {
            self.captures.clear();
            if let Some(end) = self.nested(start, pattern)? {
                return Ok(Some((start, end)));
            }
        }
        Ok(None)
    }

    /// The captures of the latest match. With none, `whole` stands in if it is given.
    pub(super) fn captures(&self, whole: Option<(usize, usize)>) -> Result<Vec<Data>, Failure> {
        let whole =
            whole.filter(|_| self.captures.is_empty()).map(|(start, end)| (start, End::At(end)));
        let value = |&(start, end): &(usize, End)| match end {
            End::Open => Err("unfinished capture".into()),
            End::Position => Ok(Data::count(start + 1)),
            End::At(end) => {
                self.call.spend_on_value(end - start).map(|()| Data::text(&self.text[start..end]))
            }
        };
        self.captures.iter().chain(&whole).map(value).collect()
    }

    fn nested(&mut self, at: usize, pattern: &[u8]) -> Found {
        if self.depth == DEPTH_MAX {
            return Err("pattern too complex".into());
        }
        self.depth += 1;
        let found = self.run(at, pattern);
        self.depth -= 1;
        found
    }

    fn run(&mut self, mut at: usize, mut pattern: &[u8]) -> Found {
        loop {
            self.call.spend(1)?;
            let (next, rest) = match pattern {
                [] => return Ok(Some(at)),
                b"$" => return Ok((at == self.text.len()).then_some(at)),
                [b'(', b')', rest @ ..] => return self.open(at, End::Position, rest),
                [b'(', rest @ ..] => return self.open(at, End::Open, rest),
                [b')', rest @ ..] => return self.close(at, rest),
                [b'%', b'b', open, close, rest @ ..] => (self.balanced(at, *open, *close)?, rest),
                [b'%', b'b', ..] => return Err("unbalanced pattern".into()),
                [b'%', b'f', set @ ..] => self.frontier(at, set)?,
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.repeated(at, *digit)?, rest),
                _ => match split_item(pattern)? {
                    (item, [kind @ (b'*' | b'+' | b'-' | b'?'), rest @ ..]) => {
                        return self.repeat(at, (item, *kind), rest);
                    }
                    (item, rest) => (self.fits_at(at, item)?.then_some(at + 1), rest),
                },
            };
            let Some(next) = next else { return Ok(None) };
            (at, pattern) = (next, rest);
        }
    }

    fn fits_at(&self, at: usize, item: &[u8]) -> Result<bool, Failure> {
        self.call.spend(item.len())?;
        Ok(self.text.get(at).is_some_and(|&byte| fits(byte, item)))
    }

    fn repeat(&mut self, at: usize, (item, kind): (&[u8], u8), rest: &[u8]) -> Found {
        let mut end = at;
        if kind == b'-' {
            loop {
                match self.nested(end, rest)? {
                    None if self.fits_at(end, item)? => end += 1,
                    found => return Ok(found),
                }
            }
        }
        while (kind != b'?' || end == at) && self.fits_at(end, item)? {
            end += 1;
        }
        (at + usize::from(kind == b'+')..=end)
            .rev()
            .find_map(|end| self.nested(end, rest).transpose())
            .transpose()
    }

    fn open(&mut self, at: usize, end: End, rest: &[u8]) -> Found {
        if self.captures.len() == CAPTURES_MAX {
            return Err("too many captures".into());
        }
        self.captures.push((at, end));
        let found = self.nested(at, rest)?;
        self.captures.pop_if(|_| found.is_none());
        Ok(found)
    }

    fn close(&mut self, at: usize, rest: &[u8]) -> Found {
        let index = self
            .captures
            .iter()
            .rposition(|it| it.1 == End::Open)
            .ok_or("invalid pattern capture")?;
        self.captures[index].1 = End::At(at);
        let found = self.nested(at, rest)?;
        if found.is_none() {
            self.captures[index].1 = End::Open;
        }
        Ok(found)
    }

    fn balanced(&self, at: usize, open: u8, close: u8) -> Found {
        let Some(inside) = self.text[at..].strip_prefix(&[open]) else { return Ok(None) };
        let mut depth = 1;
        let len = inside.iter().position(|&byte| {
            depth += if byte == close { -1 } else { i32::from(byte == open) };
            depth == 0
        });
        self.call.spend(len.unwrap_or(inside.len()))?;
        Ok(len.map(|len| at + len + 2))
    }

    fn frontier<'p>(
        &self,
        at: usize,
        pattern: &'p [u8],
    ) -> Result<(Option<usize>, &'p [u8]), Failure> {
        if !pattern.starts_with(b"[") {
            return Err("missing '[' after '%f' in pattern".into());
        }
        let (set, rest) = split_item(pattern)?;
        self.call.spend(set.len())?;
        let [before, after] =
            [at.wrapping_sub(1), at].map(|at| fits(self.text.get(at).copied().unwrap_or(0), set));
        Ok(((!before && after).then_some(at), rest))
    }

    fn repeated(&self, at: usize, digit: u8) -> Found {
        match self.captures.get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(&(start, End::At(end))) => {
                self.call.spend((end - start) / 16)?;
                Ok(self.text[at..].starts_with(&self.text[start..end]).then_some(at + end - start))
            }
            Some((_, End::Position)) => Ok(None),
            _ => Err("invalid capture index".into()),
        }
    }
}
