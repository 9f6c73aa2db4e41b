use plotters::prelude::*;
use serde::Serialize;

const SIZE: (u32, u32) = (760, 340);
const FONT: &str = "sans-serif";

/// They can be told apart with any colour vision.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
];

pub(crate) type Points = Vec<(f64, f64)>;

/// Lines over a logarithmic vertical axis.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Plot {
    pub(crate) title: String,
    pub(crate) x_label: &'static str,
    pub(crate) y_label: &'static str,
    pub(crate) lines: Vec<(String, Points)>,
    /// Where on the horizontal axis something happened, and what.
    pub(crate) marks: Vec<(f64, String)>,
}

impl Plot {
    pub(crate) fn new(title: &str, x_label: &'static str, y_label: &'static str) -> Self {
        Self { title: title.to_owned(), x_label, y_label, ..Self::default() }
    }

    pub(crate) fn add(
        &mut self,
        name: impl ToString,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) {
        let can_be_drawn = |(x, y): &(f64, f64)| x.is_finite() && y.is_finite() && *y > 0.0;
        self.lines.push((name.to_string(), points.into_iter().filter(can_be_drawn).collect()));
    }

    pub(super) fn svg(&self) -> anyhow::Result<String> {
        let points = || self.lines.iter().flat_map(|(_, points)| points.iter().copied());
        let bounds = |of: fn((f64, f64)) -> f64| {
            let (low, high) =
                (points().map(of).reduce(f64::min), points().map(of).reduce(f64::max));
            low.zip(high).unwrap_or((1.0, 1.0))
        };
        let ((left, right), (low, high)) = (bounds(|it| it.0), bounds(|it| it.1));
        let (bottom, top, mut svg) = (low / 1.5, high * 4.0, String::new());
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            area.fill(&WHITE)?;
            let mut builder = ChartBuilder::on(&area);
            builder
                .caption(&self.title, (FONT, 18))
                .margin(12)
                .x_label_area_size(38)
                .y_label_area_size(58);
            let mut chart =
                builder.build_cartesian_2d(left.min(0.0)..right, (bottom..top).log_scale())?;
            let plain = |number: &f64| ((number * 1e3).round() / 1e3).to_string();
            let mut mesh = chart.configure_mesh();
            mesh.max_light_lines(0).x_label_formatter(&plain).y_label_formatter(&plain);
            mesh.label_style((FONT, 14)).x_desc(self.x_label).y_desc(self.y_label).draw()?;
            for (x, name) in &self.marks {
                chart.draw_series([PathElement::new([(*x, bottom), (*x, top)], BLACK.mix(0.5))])?;
                chart.draw_series([Text::new(format!("\u{a0}{name}"), (*x, top), (FONT, 13))])?;
            }
            for ((name, points), colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
                let style = colour.stroke_width(2);
                let line = chart.draw_series(LineSeries::new(points.iter().copied(), style))?;
                line.label(name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
            }
            let mut legend = chart.configure_series_labels();
            legend.position(SeriesLabelPosition::MiddleRight).background_style(WHITE.mix(0.8));
            legend.label_font((FONT, 14)).draw()?;
        }
        Ok(svg)
    }
}
