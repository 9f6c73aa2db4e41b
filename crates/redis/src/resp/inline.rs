//! Commands as people type them: words, with shell-like quotes.

/// `None` if a quote is left open, or runs into the next word.
pub(super) fn split(line: &[u8]) -> Option<Vec<Vec<u8>>> {
    let (mut words, mut rest) = (Vec::new(), line.trim_ascii_start());
    while !rest.is_empty() {
        let mut word = Vec::new();
        while let [byte, after @ ..] = rest
            && !byte.is_ascii_whitespace()
        {
            rest = after;
            if let quote @ (b'"' | b'\'') = *byte {
                rest = take_quoted(after, quote, &mut word)?;
                if rest.first().is_some_and(|next| !next.is_ascii_whitespace()) {
                    return None;
                }
            } else {
                word.push(*byte);
            }
        }
        words.push(word);
        rest = rest.trim_ascii_start();
    }
    Some(words)
}

/// Returns what follows the closing quote.
fn take_quoted<'a>(mut rest: &'a [u8], quote: u8, word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16);
    loop {
        let byte;
        (byte, rest) = match (quote, rest) {
            (b'"', [b'\\', b'x', high, low, after @ ..]) if hex(high).and(hex(low)).is_some() => {
                ((hex(high)? * 16 + hex(low)?) as u8, after)
            }
            (b'"', [b'\\', escaped, after @ ..]) => (unescape(*escaped), after),
            (b'\'', [b'\\', b'\'', after @ ..]) => (b'\'', after),
            (_, [end, after @ ..]) if *end == quote => return Some(after),
            (_, [byte, after @ ..]) => (*byte, after),
            (_, []) => return None,
        };
        word.push(byte);
    }
}

fn unescape(letter: u8) -> u8 {
    match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}
