//! Plots every stage's figures against its steps.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::case::read_lines;
use crate::stage::{Figures, mean};

const STAGES: [&str; 7] = ["tagger", "screen", "policy-sft", "judge-sft", "judge-grpo", "policy-grpo", "ranker-dpo"];
const PANEL: (u32, u32) = (300, 200);
const COLUMNS: usize = 4;
/// Steps are averaged into at most this many points.
const POINTS: usize = 40;

/// Writes `curves.svg`, from the curves in `folder`.
pub fn draw(folder: &Path) -> Result<()> {
    let mut panels = Vec::new();
    for (stage, path) in STAGES.map(|stage| (stage, folder.join(format!("{stage}.curve.jsonl")))) {
        let curve: Vec<Figures> = if path.exists() { read_lines(&path, |_| Ok(()))? } else { continue };
        let mut series = BTreeMap::<_, Vec<_>>::new();
        for (step, figures) in (1..).zip(curve) {
            figures.into_iter().for_each(|(name, value)| series.entry(name).or_default().push((step, value)));
        }
        series.remove("tokens");
        panels.extend(series.into_iter().map(|(name, steps)| (format!("{stage}: {name}"), steps)));
    }
    let (rows, path) = (panels.len().div_ceil(COLUMNS).max(1), folder.join("curves.svg"));
    let area = SVGBackend::new(&path, (PANEL.0 * COLUMNS as u32, PANEL.1 * rows as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    for ((title, steps), panel) in panels.iter().zip(area.split_evenly((rows, COLUMNS))) {
        let point = |run: &[(u32, f64)]| (mean(run.iter().map(|one| one.0)), mean(run.iter().map(|one| one.1)));
        let points: Vec<_> = steps.chunks(steps.len().div_ceil(POINTS)).map(point).collect();
        let (low, high) = points.iter().fold((0f64, 0f64), |(low, high), &(_, y)| (low.min(y), high.max(y)));
        let mut chart = ChartBuilder::on(&panel)
            .caption(title, ("sans-serif", 15))
            .margin(8)
            .x_label_area_size(20)
            .y_label_area_size(44)
            .build_cartesian_2d(0.0..f64::from(steps[steps.len() - 1].0), low..1.05 * high + 1e-6)?;
        let whole = |step: &f64| format!("{step:.0}");
        chart.configure_mesh().max_light_lines(0).x_labels(5).y_labels(5).x_label_formatter(&whole).draw()?;
        chart.draw_series(LineSeries::new(points, RGBColor(0, 114, 178).stroke_width(2)))?;
    }
    Ok(area.present()?)
}
