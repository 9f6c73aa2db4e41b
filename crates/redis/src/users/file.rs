//! ACL files, which have a line `user NAME RULE...` for each user.

use std::collections::BTreeSet;

use super::{Passwords, User, UserRules};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The rules that make each user what the file says, whatever it was before. An error names its line.
pub fn read_acl_file(text: &[u8]) -> Result<Vec<UserRules>, String> {
    let (mut users, mut names) = (Vec::new(), BTreeSet::new());
    let lines = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).split(|&byte| byte == b'\n');
    for (number, line) in (1..).zip(lines) {
        let at_line = |why: String| format!("line {number}: {why}");
        let words = Vec::from_iter(line.split(u8::is_ascii_whitespace).filter(|it| !it.is_empty()));
        let user = match &words[..] {
            [] | [[b'#', ..], ..] => continue,
            [b"user", name, ..] if !names.insert(*name) => {
                return Err(at_line(format!("user {} is there twice", name.escape_ascii())));
            }
            [b"user", name, rules @ ..] => {
                UserRules::new(name, &[&[&b"reset"[..]], rules].concat()).map_err(at_line)?
            }
            _ => return Err(at_line("it should start with `user` and a name".into())),
        };
        let mut made = User::blank(String::new());
        made.apply_rules(&user.rules).map_err(at_line)?;
        // Such a line is most likely from a list that hides passwords, and would lock its user out.
        if made.is_enabled
            && made.passwords == Passwords::default()
            && !words[2..].iter().any(|word| word.eq_ignore_ascii_case(b"resetpass"))
        {
            return Err(at_line(
                "the user is on and has no password; give it one, or say nopass, resetpass or off"
                    .into(),
            ));
        }
        users.push(user);
    }
    Ok(users)
}
