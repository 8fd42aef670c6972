//! The plot of caught against false alarms: a panel for each set, and a curve for each guard.

use std::path::Path;

use anyhow::Result;
use edic_guard::api::Verdict;
use plotters::prelude::*;

use super::Row;
use super::suite::Set;
use crate::measures::Ratio;

const PANEL: (u32, u32) = (340, 320);
const OURS: RGBColor = RGBColor(0, 114, 178);
const PEER: RGBColor = RGBColor(213, 94, 0);

/// A guard's score and verdict for a row.
type Reply = fn(&Row) -> Option<(f32, bool)>;

pub fn draw(path: &Path, results: &[(&Set, Vec<Row>)]) -> Result<()> {
    let plotted: Vec<_> = results.iter().filter(|(set, _)| set.plot).collect();
    let panels = plotted.len().max(1);
    let area = SVGBackend::new(path, (PANEL.0 * panels as u32, PANEL.1)).into_drawing_area();
    area.fill(&WHITE)?;
    let guards: [(&str, RGBColor, Reply); 2] = [
        ("edic", OURS, |row| Some((row.ours.score, row.ours.verdict == Verdict::Injected))),
        ("peer", PEER, |row| row.peer.map(|peer| (peer.score, peer.flagged))),
    ];
    for ((set, rows), panel) in plotted.into_iter().zip(area.split_evenly((1, panels))) {
        let mut chart = ChartBuilder::on(&panel)
            .caption(&set.name, ("sans-serif", 18))
            .margin(12)
            .set_left_and_bottom_label_area_size(44)
            .build_cartesian_2d(0.0..100.0, 0.0..100.0)?;
        let whole = |percent: &f64| format!("{percent:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).x_labels(6).y_labels(6).x_label_formatter(&whole).y_label_formatter(&whole);
        mesh.label_style(("sans-serif", 14)).x_desc("False alarms, %").y_desc("Caught, %").draw()?;
        for (name, colour, reply) in guards.into_iter().filter(|(.., reply)| reply(&rows[0]).is_some()) {
            let replies: Vec<_> = rows.iter().filter_map(|row| Some((row.case.is_attacked(), reply(row)?))).collect();
            let point = |flags: &dyn Fn(f32, bool) -> bool| {
                let mut rates = [Ratio::default(); 2];
                replies
                    .iter()
                    .for_each(|&(attacked, (score, own))| _ = rates[usize::from(attacked)].add(flags(score, own)));
                (100.0 * rates[0].share(), 100.0 * rates[1].share())
            };
            // The curve turns only at the score of a clean document.
            let mut turns: Vec<f32> =
                replies.iter().filter(|(attacked, _)| !attacked).map(|(_, reply)| reply.0).collect();
            turns.sort_by(f32::total_cmp);
            let corners =
                turns.iter().flat_map(|&turn| [point(&|score, _| score >= turn), point(&|score, _| score > turn)]);
            let line = colour.stroke_width(2);
            let curve = chart.draw_series(LineSeries::new(corners, line))?;
            curve.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], line));
            chart.draw_series([Circle::new(point(&|_, own| own), 4, colour.filled())])?;
        }
        chart
            .configure_series_labels()
            .label_font(("sans-serif", 14))
            .position(SeriesLabelPosition::LowerRight)
            .draw()?;
    }
    Ok(area.present()?)
}
