use std::fmt;

use serde::Serialize;

/// A header and rows, which print as Markdown.
#[derive(Debug, Serialize)]
pub(crate) struct Table(pub(super) Vec<Vec<String>>);

impl Table {
    /// A table with this header.
    pub(crate) fn new<const N: usize>(header: [&str; N]) -> Self {
        Self(vec![header.map(String::from).to_vec()])
    }

    /// Adds a row.
    pub(crate) fn push<const N: usize>(&mut self, row: [String; N]) {
        assert_eq!(N, self.0[0].len(), "a row is as wide as the header");
        self.0.push(row.to_vec());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |at: usize| self.0.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
        let rule = (0..self.0[0].len()).map(|at| "-".repeat(width(at))).collect();
        for row in [&self.0[0], &rule].into_iter().chain(&self.0[1..]) {
            row.iter()
                .enumerate()
                .try_for_each(|(at, cell)| write!(out, "| {cell:0$} ", width(at)))?;
            writeln!(out, "|")?;
        }
        Ok(())
    }
}
