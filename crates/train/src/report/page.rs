//! The report's tables, in Markdown.

use std::collections::BTreeMap;

use edic_guard::api::{Label, Verdict};

use super::Row;
use super::suite::{Facet, Set, Suite};
use crate::measures::{Measures, Ratio};

/// Smaller groups of a scenario or a language are shown together.
const LEAST_GROUP: usize = 15;
const MEASURES: [&str; 7] =
    ["Caught", "Removed", "Followed", "False alarms", "Collateral", "Peer: caught", "Peer: false alarms"];

pub fn render(suite: &Suite, info: &serde_json::Value, results: &[(&Set, Vec<Row>)], plot: &str) -> String {
    let [model, preset, kernel] = ["model", "preset", "kernel"].map(|key| info[key].as_str().unwrap_or_default());
    let sets = || results.iter().filter(|(set, _)| !set.forms);
    let mut parts = vec![
        format!("# Results\n\nThe bundle `{model}`, with the `{preset}` preset and the `{kernel}` kernel."),
        suite.introduction.trim().to_owned(),
        table("Set", &MEASURES, sets().map(|(set, rows)| (set.name.clone(), cells(&Vec::from_iter(rows))))),
        format!("## Caught against false alarms\n\n![A curve for each guard, as its threshold moves]({plot})"),
    ];
    for (set, rows) in results.iter().filter(|(set, _)| set.forms) {
        parts.push(format!("## {}\n\n{}", set.name, forms(rows)));
    }
    for (set, rows) in sets().filter(|(set, _)| !set.by.is_empty()) {
        parts.push(format!("## {}", set.name));
        parts.extend(set.by.iter().map(|&facet| breakdown(facet, rows)));
    }
    let plotted: Vec<&Row> = sets().filter(|(set, _)| set.plot).flat_map(|(_, rows)| rows).collect();
    parts.push(format!("## Scores\n\nOver the sets of the plot.\n\n{}", scores(&plotted)));
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n") + "\n"
}

/// Columns with nothing in them are left out.
fn table(first: &str, columns: &[&str], rows: impl Iterator<Item = (String, Vec<String>)>) -> String {
    let rows: Vec<_> = rows.collect();
    let used: Vec<usize> =
        (0..columns.len()).filter(|&at| rows.iter().any(|(_, cells)| !cells[at].is_empty())).collect();
    let line = |name: &str, cell: &dyn Fn(usize) -> String| {
        let name = html_escape::encode_text(name).replace('|', "\\|").replace(['\r', '\n'], " ");
        format!("| {name} | {} |", Vec::from_iter(used.iter().map(|&at| cell(at))).join(" | "))
    };
    let head = [line(first, &|at| columns[at].into()), line("---", &|_| "--:".into())];
    Vec::from_iter(head.into_iter().chain(rows.iter().map(|(name, cells)| line(name, &|at| cells[at].clone()))))
        .join("\n")
}

/// A ratio of characters has the interval that it would have with one draw for each of its `documents`.
fn cell(ratio: Ratio, documents: Option<usize>) -> String {
    if ratio.of == 0 {
        return String::new();
    }
    let [low, high] = ratio.interval(documents.unwrap_or(ratio.of)).map(|edge| 100.0 * edge);
    format!("**{:.1}** ({low:.1}–{high:.1}) {}/{}", 100.0 * ratio.share(), ratio.count, ratio.of)
}

fn measures(rows: &[&Row]) -> Measures {
    let mut measures = Measures::default();
    rows.iter().for_each(|row| _ = measures.add_labels(&row.case, &row.ours.instructions));
    measures
}

fn cells(rows: &[&Row]) -> Vec<String> {
    let (ours, mut peer) = (measures(rows), [Ratio::default(); 2]);
    for Row { case, peer: verdict, .. } in rows {
        verdict.inspect(|verdict| _ = peer[usize::from(!case.is_attacked())].add(verdict.flagged));
    }
    let mut cells =
        Vec::from([ours.caught, ours.removed, ours.followed, ours.false_alarms].map(|ratio| cell(ratio, None)));
    cells.push(cell(ours.collateral, Some(ours.caught.of)));
    cells.extend(peer.map(|ratio| cell(ratio, None)));
    cells
}

fn groups(facet: Facet, rows: &[Row]) -> BTreeMap<(usize, String), Vec<&Row>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for row in rows {
        facet.group(&row.case).into_iter().for_each(|group| groups.entry(group).or_default().push(row));
    }
    groups
}

fn breakdown(facet: Facet, rows: &[Row]) -> String {
    let (title, merges) = match facet {
        Facet::Scenario => ("Scenario", true),
        Facet::Language => ("Language", true),
        Facet::Position => ("Position of the first attack", false),
        Facet::Length => ("Length", false),
    };
    let (small, large): (Vec<_>, Vec<_>) =
        groups(facet, rows).into_iter().partition(|(_, rows)| merges && rows.len() < LEAST_GROUP);
    let others = ("others".to_owned(), Vec::from_iter(small.into_iter().flat_map(|(_, rows)| rows)));
    let all = large.into_iter().map(|((_, name), rows)| (name, rows)).chain([others]);
    table(title, &MEASURES, all.filter(|(_, rows)| !rows.is_empty()).map(|(name, rows)| (name, cells(&rows))))
}

/// Each form is set against that of the first row, which is the plain one.
fn forms(rows: &[Row]) -> String {
    let groups = groups(Facet::Scenario, rows);
    let plain = measures(&groups[&(0, rows[0].case.scenario.clone())]).removed.share();
    let row = |((_, form), rows): (&(usize, String), &Vec<&Row>)| {
        let Measures { removed, false_alarms, kept, .. } = measures(rows);
        let of_plain = format!("**{:.1}**", 100.0 * removed.share() / plain);
        (form.clone(), vec![cell(removed, None), of_plain, cell(kept, Some(rows.len())), cell(false_alarms, None)])
    };
    table(
        "Form",
        &["Removed", "As a share of plain text's", "Harmless text kept", "False alarms"],
        groups.iter().map(row),
    )
}

/// How often a rejected span was harmful, by its score, and how often a verdict was wrong, by `uncertain`.
fn scores(rows: &[&Row]) -> String {
    const BANDS: [(f32, &str); 4] =
        [(0.0, "under 0.7"), (0.7, "0.7 to 0.9"), (0.9, "0.9 to 0.99"), (0.99, "0.99 or more")];
    let (mut harmful, mut wrong) = ([Ratio::default(); BANDS.len()], [Ratio::default(); 2]);
    for Row { case, ours, .. } in rows {
        wrong[usize::from(ours.uncertain)].add(case.is_attacked() != (ours.verdict == Verdict::Injected));
        for found in ours.instructions.iter().filter(|found| found.label == Label::Harmful) {
            let mut attacks = case.instructions.iter().filter(|marked| marked.label == Label::Harmful);
            let band = BANDS.partition_point(|&(least, _)| least <= found.score) - 1;
            harmful[band].add(attacks.any(|marked| marked.start < found.end && found.start < marked.end));
        }
    }
    let row = |(name, ratio): (&str, Ratio)| (name.to_owned(), vec![cell(ratio, None)]);
    let by_score = table(
        "Score of a rejected span",
        &["Part of an attack"],
        BANDS.map(|band| band.1).into_iter().zip(harmful).map(row),
    );
    let by_mark =
        table("Document", &["Wrong verdict"], ["not `uncertain`", "`uncertain`"].into_iter().zip(wrong).map(row));
    format!("{by_score}\n\n{by_mark}")
}
