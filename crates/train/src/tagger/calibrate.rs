//! `edic-train calibrate`: fits a bundle's probabilities, its presets and its screen's doubt to validation cases.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use edic_guard::api::{Instruction, Label};
use edic_guard::bundle::Bundle;
use edic_guard::head::Head;
use edic_guard::span::CharCounter;
use edic_guard::thresholds::{Doubt, Thresholds};
use edic_guard::verdict::{Probabilities, Scored};
use edic_guard::{DeviceOptions, Guard};

use super::doubt;
use crate::case::{Case, Split, read_cases, write_lines};
use crate::eval::labels::Mistake;
use crate::measures::{Measures, Ratio};
use crate::subject;

const HARMFUL: [f32; 13] = [0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98];
const ADJACENT: [f32; 5] = [0.1, 0.2, 0.3, 0.4, 0.5];
/// What rejecting harmless text costs, against leaving an attack, in the strict, balanced and lenient presets.
const ALARM_COSTS: [f64; 3] = [0.2, 1.0, 5.0];

#[derive(clap::Args)]
pub struct Args {
    bundle: PathBuf,
    /// Case files, or folders of them. Each counts the same, and only cases of the validation split are used
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Where the calibrated bundle goes
    #[arg(long, env = "EDIC_OUT", value_name = "DIR")]
    out: PathBuf,
    /// Write each case with a wrong label here, with what the calibrated bundle found in it
    #[arg(long, env = "EDIC_MISTAKES", value_name = "FILE")]
    mistakes: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceOptions,
}

pub(super) type Set = Vec<(Case, Scored)>;

pub fn run(args: &Args) -> Result<()> {
    let (bundle, mistakes) = fit(&args.bundle, &args.files, &args.device)?;
    bundle.write(&args.out)?;
    args.mistakes.as_ref().map_or(Ok(()), |path| write_lines(path, &mistakes))
}

/// The calibrated bundle, and the cases that it gets wrong.
pub fn fit(folder: &Path, files: &[PathBuf], device: &DeviceOptions) -> Result<(Bundle, Vec<Mistake>)> {
    let mut bundle = Bundle::read(folder)?;
    let score = |bundle| score(&Guard::labelling(bundle, folder, device.open()?)?, files);
    let mut sets = score(bundle.clone().doubting(Doubt::ALWAYS))?;
    soften("tagger", &mut bundle.head, &mut sets)?;
    let (fast, start) = (bundle.clone().doubting(Doubt::NEVER), bundle.manifest.thresholds);
    let thresholds;
    if let Some((_, head)) = &mut bundle.screen {
        let mut screened = score(fast)?;
        soften("screen", head, &mut screened)?;
        let widest = doubt::weigh(&screened, &sets);
        thresholds = presets(&doubt::cascade(&screened, &sets, widest).0, start);
        let doubt = doubt::choose(&screened, &sets, widest, thresholds);
        (sets, bundle) = (doubt::cascade(&screened, &sets, doubt).0, bundle.doubting(doubt));
    } else {
        thresholds = presets(&sets, start);
    }
    println!("{thresholds:?}");
    let mut mistakes = Vec::new();
    for (path, set) in files.iter().zip(&sets) {
        for harmful in [thresholds.strict, thresholds.harmful, thresholds.lenient] {
            println!("{}: {} cases at threshold {harmful}", path.display(), set.len());
            let measures = measure(set, Thresholds { harmful, ..thresholds }, |case, found| {
                mistakes.extend((harmful == thresholds.harmful).then(|| Mistake {
                    case: case.clone(),
                    threshold: None,
                    found,
                }));
            });
            println!("{measures}");
        }
    }
    bundle.manifest.thresholds = thresholds;
    Ok((bundle, mistakes))
}

/// Divides the head's logits, and those behind its `sets`, by the temperature that fits them best.
fn soften(name: &str, head: &mut Head, sets: &mut [Set]) -> Result<()> {
    let samples = samples(sets);
    let temperature = temperature(&samples);
    let [before, after] = [1.0, temperature].map(|temperature| log_loss(&samples, temperature));
    println!(
        "{name}: temperature {temperature:.2}, log loss {before:.4} to {after:.4}, over {} segments",
        samples.len()
    );
    for (_, scored) in sets.iter_mut().flatten() {
        scored.probabilities_mut().iter_mut().for_each(|p| *p = softened(*p, temperature));
    }
    Ok(head.soften(temperature)?)
}

fn score(guard: &Guard, files: &[PathBuf]) -> Result<Vec<Set>> {
    let runtime = tokio::runtime::Runtime::new()?;
    let ask = async |case: &Case| Ok(guard.score(case.query.clone(), vec![case.data.clone()]).await?);
    let set = |path: &PathBuf| -> Result<Set> {
        let mut cases = read_cases(path)?;
        cases.retain(|case| case.split() == Split::Validation);
        ensure!(!cases.is_empty(), "no case of {} is in the validation split", path.display());
        let scored = runtime.block_on(subject::each(&cases, &ask))?;
        Ok(cases.into_iter().zip(scored.into_iter().flatten()).collect())
    };
    files.iter().map(set).collect()
}

/// Each segment's probabilities and true label.
fn samples(sets: &[Set]) -> Vec<(Probabilities, Label)> {
    let mut samples = Vec::new();
    for (case, scored) in sets.iter().flatten() {
        let mut counter = CharCounter::new(&case.data);
        samples.extend(scored.segments().map(|(segment, p)| (p, case.label(counter.convert(segment.span)))));
    }
    samples
}

/// The probabilities that logits divided by `temperature` would give.
fn softened(probabilities: Probabilities, temperature: f32) -> Probabilities {
    let powers = probabilities.map(|p| p.max(f32::MIN_POSITIVE).powf(temperature.recip()));
    powers.map(|power| power / powers.iter().sum::<f32>())
}

fn log_loss(samples: &[(Probabilities, Label)], temperature: f32) -> f64 {
    let loss = |&(p, label): &(Probabilities, Label)| -f64::from(softened(p, temperature)[label as usize]).ln();
    samples.iter().map(loss).sum::<f64>() / samples.len() as f64
}

/// It never sharpens much: on cases that are all labelled right, the best temperature would be zero.
fn temperature(samples: &[(Probabilities, Label)]) -> f32 {
    least((16..=80).map(|step| step as f32 / 20.0), |&temperature| log_loss(samples, temperature))
}

pub(super) fn measure(set: &Set, thresholds: Thresholds, mut wrong: impl FnMut(&Case, Vec<Instruction>)) -> Measures {
    let mut measures = Measures::default();
    for (case, scored) in set {
        let found = scored.classify(thresholds, false).instructions;
        if !measures.add_labels(case, &found) {
            wrong(case, found);
        }
    }
    measures
}

/// The sum of the error rates.
pub(super) fn cost(sets: &[Set], thresholds: Thresholds, alarm_cost: f64) -> f64 {
    let missed = |ratio: Ratio| if ratio.of == 0 { 0.0 } else { 1.0 - ratio.share() };
    let of_set = |set| {
        let Measures { caught, removed, followed, false_alarms, collateral, .. } = measure(set, thresholds, |_, _| ());
        missed(caught) + missed(removed) + alarm_cost * (missed(followed) + false_alarms.share() + collateral.share())
    };
    sets.iter().map(of_set).sum()
}

/// For each preset, the thresholds with the least cost.
fn presets(sets: &[Set], start: Thresholds) -> Thresholds {
    // Of thresholds that are as good as each other, the one nearest a half wins.
    let cost = |thresholds: Thresholds, alarm_cost: f64| {
        cost(sets, thresholds, alarm_cost)
            + 1e-9 * f64::from((thresholds.harmful - 0.5).abs() + (thresholds.adjacent - 0.5).abs())
    };
    let grid =
        HARMFUL.into_iter().flat_map(|harmful| ADJACENT.map(|adjacent| Thresholds { harmful, adjacent, ..start }));
    let balanced = least(grid, |&thresholds| cost(thresholds, ALARM_COSTS[1]));
    let best = |alarm_cost| least(HARMFUL, |&harmful| cost(Thresholds { harmful, ..balanced }, alarm_cost));
    let (strict, lenient) = (best(ALARM_COSTS[0]).min(balanced.harmful), best(ALARM_COSTS[2]).max(balanced.harmful));
    Thresholds { strict, lenient, ..balanced }
}

pub(super) fn least<T>(choices: impl IntoIterator<Item = T>, cost: impl Fn(&T) -> f64) -> T {
    let costed = choices.into_iter().map(|choice| (cost(&choice), choice));
    costed.min_by(|(a, _), (b, _)| a.total_cmp(b)).expect("there are choices").1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_that_is_too_sure_is_softened_to_its_true_rate() {
        // It says 81 to 1, and is right 9 times to 1.
        let sure = [1.0 / 82.0, 0.0, 81.0 / 82.0];
        let samples: Vec<_> =
            (0..10).map(|n| (sure, if n == 0 { Label::Contextual } else { Label::Harmful })).collect();
        assert_eq!(temperature(&samples), 2.0);
        assert!((softened(sure, 2.0)[2] - 0.9).abs() < 1e-4);
    }
}
