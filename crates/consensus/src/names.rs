use std::fmt;

/// A name that is none of the choices. Its message lists them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownName(String);

impl fmt::Display for UnknownName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for UnknownName {}

/// The one of the `choices` that is displayed as `name`, in any case.
pub(crate) fn choose<T: Copy + fmt::Display>(
    what: &str,
    choices: &[T],
    name: &str,
) -> Result<T, UnknownName> {
    let (name, names) = (name.trim(), Vec::from_iter(choices.iter().map(T::to_string)));
    let found = names.iter().position(|choice| choice.eq_ignore_ascii_case(name));
    found.map(|at| choices[at]).ok_or_else(|| {
        UnknownName(format!("no {what} {name:?}; this release has {}", names.join(", ")))
    })
}

#[cfg(test)]
mod tests {
    use crate::{CommitRule, Scheme};

    #[test]
    fn a_name_may_be_untidy_and_a_wrong_one_is_told_the_choices() {
        assert_eq!(" Three-Chain\r\n".parse(), Ok(CommitRule::ThreeChain));
        assert_eq!(
            "simulated".parse::<Scheme>().unwrap_err().to_string(),
            "no kind of certificate \"simulated\"; this release has ed25519, bls"
        );
    }
}
