//! SVG charts: panels side by side, of bars or of lines. Whiskers show the range of the runs.

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::figure::{Figure, decimals};

const WIDTH: u32 = 960;
const FONT: &str = "sans-serif";
/// Okabe and Ito's palette, which most colour-blind readers can tell apart.
const COLORS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
const PEER: RGBColor = RGBColor(170, 170, 170);
const GRID: RGBColor = RGBColor(230, 230, 230);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub struct Bars {
    pub title: String,
    pub bars: Vec<(String, Figure)>,
}

pub struct Lines {
    pub title: String,
    pub lines: Vec<(String, Vec<(f64, Figure)>)>,
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub name: &'static str,
    pub is_logarithmic: bool,
}

fn svg(
    height: u32,
    grid: (usize, usize),
    draw: impl FnOnce(Vec<Area>) -> Result<()>,
) -> Result<String> {
    let mut text = String::new();
    {
        let root = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
        root.fill(&WHITE)?;
        draw(root.split_evenly(grid))?;
        root.present()?;
    }
    Ok(text)
}

/// Two panels to a line. FarKV's bars are coloured.
pub fn bars(unit: &str, panels: &[Bars]) -> Result<String> {
    let most_bars = panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0) as u32;
    let rows = panels.len().div_ceil(2).max(1);
    svg((90 + 26 * most_bars) * rows as u32, (rows, 2), |areas| {
        for (area, Bars { title, bars }) in areas.iter().zip(panels) {
            let most = bars.iter().map(|bar| bar.1.spread()[2]).fold(1e-9, f64::max);
            let mut chart = ChartBuilder::on(area)
                .caption(title, (FONT, 18))
                .margin(8)
                .margin_left(110)
                .x_label_area_size(40)
                .build_cartesian_2d(0.0..most * 1.18, bars.len() as f64..0.0)?;
            (chart.configure_mesh().disable_y_mesh().max_light_lines(0).bold_line_style(GRID))
                .x_labels(6)
                .x_label_formatter(&|&x| short(x))
                .x_desc(unit)
                .label_style((FONT, 15))
                .draw()?;
            let text = |side| TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center));
            for ((name, figure), top) in bars.iter().zip((0..).map(f64::from)) {
                let ([least, median, most], middle) = (figure.spread(), top + 0.5);
                let color = if name.starts_with("FarKV") || name.contains("replica") {
                    COLORS[0]
                } else {
                    PEER
                };
                let plot = chart.plotting_area();
                plot.draw(&Rectangle::new(
                    [(0.0, top + 0.15), (median, top + 0.85)],
                    color.filled(),
                ))?;
                plot.draw(&PathElement::new([(least, middle), (most, middle)], BLACK))?;
                let (x, y) = chart.backend_coord(&(0.0, middle));
                let (left, upper) = area.get_base_pixel();
                area.draw_text(name, &text(HPos::Right), (x - left - 6, y - upper))?;
                let (end, value) = (chart.backend_coord(&(most, middle)).0, short(median));
                area.draw_text(&value, &text(HPos::Left), (end - left + 5, y - upper))?;
            }
        }
        Ok(())
    })
}

pub fn lines(x: Axis, y: Axis, panels: &[Lines]) -> Result<String> {
    svg(380, (1, panels.len().max(1)), |areas| {
        for (area, Lines { title, lines }) in areas.iter().zip(panels) {
            let points = || lines.iter().flat_map(|line| &line.1);
            let xs = x.span(points().map(|point| point.0), 1.05);
            // With room for the legend.
            let ys = y.span(points().flat_map(|point| point.1.spread()), 1.3);
            let mut chart = ChartBuilder::on(area)
                .caption(title, (FONT, 18))
                .margin(12)
                .margin_right(36)
                .x_label_area_size(42)
                .y_label_area_size(68)
                .build_cartesian_2d(xs.clone(), ys.clone())?;
            (chart.configure_mesh().max_light_lines(0).bold_line_style(GRID))
                .x_labels(x.ticks(&xs))
                .y_labels(y.ticks(&ys))
                .x_label_formatter(&|&place| x.label(place))
                .y_label_formatter(&|&place| y.label(place))
                .x_desc(x.name)
                .y_desc(y.name)
                .label_style((FONT, 15))
                .draw()?;
            for ((name, points), color) in lines.iter().zip(COLORS) {
                let spreads =
                    points.iter().map(|(at, it)| (x.place(*at), it.spread().map(|v| y.place(v))));
                let (medians, style) =
                    (spreads.clone().map(|(x, y)| (x, y[1])), color.stroke_width(2));
                chart
                    .draw_series(LineSeries::new(medians.clone(), style))?
                    .label(name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
                chart.draw_series(medians.map(|point| Circle::new(point, 3, color.filled())))?;
                chart.draw_series(
                    spreads.map(|(x, y)| PathElement::new([(x, y[0]), (x, y[2])], color)),
                )?;
            }
            let rises = lines.iter().any(|(_, points)| match &points[..] {
                [first, .., last] => last.1.spread()[1] > 2.0 * first.1.spread()[1],
                _ => false,
            });
            let corner = if rises {
                SeriesLabelPosition::UpperLeft
            } else {
                SeriesLabelPosition::UpperRight
            };
            (chart.configure_series_labels().position(corner))
                .label_font((FONT, 15))
                .background_style(WHITE.mix(0.8))
                .draw()?;
        }
        Ok(())
    })
}

impl Axis {
    fn place(self, value: f64) -> f64 {
        if self.is_logarithmic { value.max(1e-9).log10() } else { value }
    }

    /// From zero, or over whole powers of ten.
    fn span(self, values: impl Iterator<Item = f64>, room: f64) -> std::ops::Range<f64> {
        let places = values.map(|value| (self.place(value), self.place(value)));
        let (least, most) = places.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        match self.is_logarithmic {
            true => least.floor()..(most + (room - 1.0) * 2.0).ceil(),
            false => 0.0..most.max(1e-9) * room,
        }
    }

    fn ticks(self, span: &std::ops::Range<f64>) -> usize {
        if self.is_logarithmic { (span.end - span.start) as usize + 1 } else { 7 }
    }

    fn label(self, place: f64) -> String {
        short(if self.is_logarithmic { 10f64.powf(place) } else { place })
    }
}

/// Three significant digits, without trailing zeros.
fn short(number: f64) -> String {
    let text = format!("{number:.*}", decimals(number));
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}
