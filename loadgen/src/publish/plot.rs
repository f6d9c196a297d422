//! The two latency plots, as SVG. A colour is a series, and the kind of line says what is shown.

use std::error::Error;
use std::io;
use std::ops::Range;

use hdrhistogram::Histogram;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use ringkv_client::printable;

use super::grouped;
use crate::report::Latencies;

const SIZE: (u32, u32) = (920, 460);
const LEGEND_WIDTH: u32 = 220;
const LEGEND_TOP: i32 = 52;
const LEGEND_STEP: i32 = 20;
const FONT: &str = "sans-serif";
/// Okabe and Ito's, which those who are colour-blind can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const GREY: RGBColor = RGBColor(110, 110, 110);
const GRID: RGBColor = RGBColor(225, 225, 225);
const POINTS_PER_NINE: u32 = 20;
/// A percentile is drawn only as far as so many requests lie beyond it.
const REQUESTS_BEYOND_MIN: f64 = 2.0;

type Drawn = Result<(), Box<dyn Error>>;
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// With latency in microseconds.
type Point = (f64, f64);

pub(super) struct Series<'a> {
    pub(super) name: &'a str,
    pub(super) steps: Vec<&'a Latencies>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stroke {
    Solid,
    Dashed,
    Thin,
}

struct Line {
    colour: RGBColor,
    stroke: Stroke,
    points: Vec<Point>,
}

struct Plot<'a> {
    title: &'a str,
    series: &'a [Series<'a>],
    strokes: &'a [(Stroke, &'a str)],
    lines: Vec<Line>,
    x_title: &'a str,
    x_label: fn(&f64) -> String,
    has_markers: bool,
}

/// Each nine of a percentile takes the same width, so that the tail can be seen.
pub(super) fn by_percentile(title: Option<&str>, series: &[Series<'_>]) -> io::Result<String> {
    let curve = |histogram: &Histogram<u64>| {
        (0..)
            .map(|at| 10f64.powf(f64::from(at) / f64::from(POINTS_PER_NINE)))
            .take_while(|one_in| one_in * REQUESTS_BEYOND_MIN <= histogram.len() as f64)
            .map(|one_in| (one_in, micros(histogram, 1.0 - 1.0 / one_in)))
            .collect()
    };
    let mut lines = Vec::new();
    for (series, &colour) in series.iter().zip(COLOURS.iter().cycle()) {
        for step in &series.steps {
            lines.push(Line { colour, stroke: Stroke::Solid, points: curve(&step.all) });
            let outside = step.outside_freezes.as_ref().map(curve);
            lines.extend(outside.map(|points| Line { colour, stroke: Stroke::Dashed, points }));
        }
    }
    let plot = Plot {
        title: title.unwrap_or("Latency by percentile"),
        series,
        strokes: &[(Stroke::Solid, "all requests"), (Stroke::Dashed, "outside freezes")],
        lines,
        x_title: "percentile",
        x_label: |one_in| {
            let decimals = (one_in.log10().ceil() as usize).saturating_sub(2);
            format!("{:.decimals$}%", 100.0 - 100.0 / one_in)
        },
        has_markers: false,
    };
    let nines = plot.points().map(|(x, _)| x.log10().ceil()).fold(2.0, f64::max);
    plot.render((1.0..10f64.powf(nines)).log_scale())
}

/// A closed loop is left out where there are open ones, since it does not count time in a queue.
pub(super) fn by_load(title: Option<&str>, series: &[Series<'_>]) -> io::Result<String> {
    let mut lines = Vec::new();
    for (series, &colour) in series.iter().zip(COLOURS.iter().cycle()) {
        let mut steps = series.steps.clone();
        if steps.iter().any(|step| step.rate.is_some()) {
            steps.retain(|step| step.rate.is_some());
        }
        steps.sort_by_key(|step| step.rate);
        for (stroke, quantile) in
            [(Stroke::Solid, 0.99), (Stroke::Dashed, 0.99), (Stroke::Thin, 0.5)]
        {
            let point = |step: &&Latencies| {
                let outside = step.outside_freezes.as_ref();
                let histogram = if stroke == Stroke::Dashed { outside? } else { &step.all };
                (!histogram.is_empty()).then(|| (step.served(), micros(histogram, quantile)))
            };
            lines.push(Line { colour, stroke, points: steps.iter().filter_map(point).collect() });
        }
    }
    let plot = Plot {
        title: title.unwrap_or("Latency by load"),
        series,
        strokes: &[
            (Stroke::Solid, "p99"),
            (Stroke::Dashed, "p99 outside freezes"),
            (Stroke::Thin, "p50"),
        ],
        lines,
        x_title: "requests served a second",
        x_label: |&rate| grouped(rate),
        has_markers: true,
    };
    let served_max = plot.points().map(|(x, _)| x).fold(10.0, f64::max);
    plot.render(0.0..served_max * 1.05)
}

impl Plot<'_> {
    fn points(&self) -> impl Iterator<Item = Point> {
        self.lines.iter().flat_map(|line| line.points.iter().copied())
    }

    /// Whole powers of ten.
    fn latency_range(&self) -> Range<f64> {
        let powers = || self.points().map(|(_, micros)| micros.log10());
        let low = powers().reduce(f64::min).unwrap_or(1.0).floor();
        10f64.powf(low)..10f64.powf(powers().fold(low + 1.0, f64::max).ceil())
    }

    fn render<X>(&self, x: X) -> io::Result<String>
    where
        X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let mut svg = String::new();
        self.draw(&SVGBackend::with_string(&mut svg, SIZE).into_drawing_area(), x)
            .map_err(|error| io::Error::other(format!("cannot draw a plot: {error}")))?;
        Ok(svg)
    }

    fn draw<X>(&self, area: &Area<'_>, x: X) -> Drawn
    where
        X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        area.fill(&WHITE)?;
        area.draw(&Text::new(xml_safe(self.title), (96, 16), (FONT, 21)))?;
        let (left, right) = area.split_horizontally(SIZE.0 - LEGEND_WIDTH);
        let mut chart = ChartBuilder::on(&left)
            .margin_top(LEGEND_TOP - 6)
            .margin_left(12)
            .margin_right(36)
            .x_label_area_size(52)
            .y_label_area_size(84)
            .build_cartesian_2d(x, self.latency_range().log_scale())?;
        chart
            .configure_mesh()
            .x_labels(8)
            .y_labels(8)
            .x_label_formatter(&self.x_label)
            .y_label_formatter(&latency_label)
            .x_desc(self.x_title)
            .y_desc("latency")
            .label_style((FONT, 16))
            .bold_line_style(GRID)
            .light_line_style(GRID.mix(0.35))
            .x_max_light_lines(0)
            .draw()?;
        for line in &self.lines {
            let pixels: Vec<_> = line.points.iter().map(|it| chart.backend_coord(it)).collect();
            if self.has_markers && line.stroke != Stroke::Dashed {
                let radius = line.stroke.width() + 1;
                for &pixel in &pixels {
                    area.draw(&Circle::new(pixel, radius, line.colour.filled()))?;
                }
            }
            line.stroke.draw(area, pixels, line.colour)?;
        }
        self.draw_legend(&right)?;
        Ok(area.present()?)
    }

    /// It stands beside the plot, where it can hide no line.
    fn draw_legend(&self, area: &Area<'_>) -> Drawn {
        let is_used =
            |stroke| self.lines.iter().any(|it| it.stroke == stroke && !it.points.is_empty());
        let series = self.series.iter().zip(COLOURS.iter().cycle());
        let series = series.map(|(series, &colour)| Some((series.name, Stroke::Solid, colour)));
        let strokes = self.strokes.iter().filter(|&&(stroke, _)| is_used(stroke));
        let strokes = strokes.map(|&(stroke, name)| Some((name, stroke, GREY)));
        for (row, entry) in (0..).zip(series.chain([None]).chain(strokes)) {
            let (Some((name, stroke, colour)), y) = (entry, LEGEND_TOP + row * LEGEND_STEP) else {
                continue;
            };
            stroke.draw(area, vec![(0, y + 5), (30, y + 5)], colour)?;
            area.draw(&Text::new(xml_safe(name), (38, y), (FONT, 16)))?;
        }
        Ok(())
    }
}

impl Stroke {
    fn width(self) -> u32 {
        if self == Self::Thin { 1 } else { 2 }
    }

    fn draw(self, area: &Area<'_>, pixels: Vec<(i32, i32)>, colour: RGBColor) -> Drawn {
        let style = colour.stroke_width(self.width());
        Ok(match self {
            Self::Solid | Self::Thin => area.draw(&PathElement::new(pixels, style)),
            Self::Dashed => {
                area.draw(&plotters::element::DashedPathElement::new(pixels, 5, 4, style))
            }
        }?)
    }
}

fn micros(histogram: &Histogram<u64>, quantile: f64) -> f64 {
    (histogram.value_at_quantile(quantile) as f64 / 1e3).max(1.0)
}

fn latency_label(micros: &f64) -> String {
    match micros.round() {
        ..1e3 => format!("{micros:.0} µs"),
        ..1e6 => format!("{:.0} ms", micros / 1e3),
        _ => format!("{:.0} s", micros / 1e6),
    }
}

/// plotters escapes markup, but not the characters that XML forbids.
fn xml_safe(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
