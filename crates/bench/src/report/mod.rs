//! What experiments found, as text, JSON, HTML and SVG.

mod plot;
mod table;

use std::fmt::{self, Write};

use serde::Serialize;

pub(crate) use self::plot::{Plot, Points};
pub(crate) use self::table::Table;

const STYLE: &str = "body { font: 15px sans-serif; max-width: 60em; margin: 2em auto } \
    table { border-collapse: collapse; margin: 1em 0 } td, th { border: 1px solid #ccc; padding: .3em .7em }";

/// One experiment's result. It prints as Markdown.
#[derive(Debug, Serialize)]
pub struct Outcome {
    title: &'static str,
    simulated: bool,
    table: Table,
    plots: Vec<Plot>,
}

impl Outcome {
    pub(crate) fn real(title: &'static str, table: Table) -> Self {
        Self { title, simulated: false, table, plots: Vec::new() }
    }

    pub(crate) fn simulated(title: &'static str, table: Table) -> Self {
        Self { simulated: true, ..Self::real(title, table) }
    }

    pub(crate) fn and_plot(mut self, plot: Plot) -> Self {
        self.plots.push(plot);
        self
    }

    fn heading(&self) -> String {
        format!("{} ({})", self.title, if self.simulated { "simulated" } else { "real processes" })
    }

    /// Each of its plots, as SVG.
    pub fn svgs(&self) -> anyhow::Result<Vec<String>> {
        self.plots.iter().map(Plot::svg).collect()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "## {}\n\n{}", self.heading(), self.table)
    }
}

/// The outcomes of one run.
#[derive(Debug, Default, Serialize)]
pub struct Report(pub Vec<Outcome>);

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

impl Report {
    /// The tables, and the points of the plots.
    pub fn json(&self) -> String {
        serde_json::to_string(self).expect("a report is plain data")
    }

    /// One page that needs no other file.
    pub fn html(&self) -> anyhow::Result<String> {
        let mut page = format!(
            "<!doctype html><meta charset=utf-8><title>Hedgerow</title><style>{STYLE}</style>"
        );
        for outcome in &self.0 {
            write!(page, "\n<h2>{}</h2>", escape(&outcome.heading()))?;
            page += "<table>";
            for (row, tag) in
                outcome.table.0.iter().zip(["th"].into_iter().chain(std::iter::repeat("td")))
            {
                page += "\n<tr>";
                row.iter().try_for_each(|cell| write!(page, "<{tag}>{}</{tag}>", escape(cell)))?;
            }
            page += "</table>";
            page.extend(outcome.svgs()?);
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_and_a_plot_survives_points_that_cannot_be_drawn() {
        let mut plot = Plot::new("<script>", "x", "y");
        plot.add("<b>", [(0.0, f64::INFINITY), (1.0, 0.0), (2.0, 3.0)]);
        plot.marks.push((1.0, "<i>".into()));
        let outcome = Outcome::simulated("Title", Table::new(["<script>"])).and_plot(plot);
        let report = Report(vec![outcome.and_plot(Plot::default())]);
        let page = report.html().unwrap();
        assert!(page.contains("Title (simulated)") && page.matches("<svg").count() == 2);
        assert!(["<script>", "<b>", "<i>"].iter().all(|markup| !page.contains(markup)));
        assert!(report.json().contains("[[2.0,3.0]]"));
    }
}
