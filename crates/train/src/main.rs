//! `edic-train`: builds cases, trains a bundle and measures it.

mod bench;
mod case;
mod checkpoint;
mod curves;
mod estimate;
mod eval;
mod losses;
mod material;
mod measures;
mod optimizer;
mod progress;
mod recipe;
mod report;
mod responses;
mod reward;
mod run;
mod stage;
mod stages;
mod subject;
mod synth;
mod tagger;
mod teacher;

use clap::Parser;

use tagger::calibrate;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Builds cases, trains edic's models and measures them
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run every stage of a recipe, from data to a bundle. Run it again to resume
    Run(run::Args),
    /// Split the data, paste attacks into clean documents, and write the case files
    Cases(synth::Args),
    /// Have a teacher model write cases with responses, for the policy and the judge. Run it again to resume
    Synthesize(teacher::Args),
    /// Train the tagger and write a bundle. Run it again to resume
    Tagger(tagger::Args),
    /// Train the screen, the small encoder in front of the tagger
    Screen(tagger::Args),
    /// Fit a bundle's probabilities and presets to validation cases
    Calibrate(calibrate::Args),
    /// Write the page of results for a suite of case files
    Report(report::Args),
    /// Measure the labels on case files
    Eval(eval::labels::Args),
    /// Measure the responses to case files
    Responses(eval::responses::Args),
    /// Measure the judge on the responses in case files
    Judge(eval::judge::Args),
    /// Time a backbone's passes, or compare a device's results with the CPU's
    Bench(bench::Args),
}

fn main() -> anyhow::Result<()> {
    keep_freed_memory();
    match Command::parse() {
        Command::Run(args) => run::run(&args),
        Command::Cases(args) => synth::run(&args),
        Command::Tagger(args) => tagger::run(&args, tagger::train),
        Command::Screen(args) => tagger::run(&args, tagger::train_screen),
        Command::Calibrate(args) => calibrate::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Eval(args) => eval::labels::run(&args),
        Command::Responses(args) => eval::responses::run(&args),
        Command::Judge(args) => eval::judge::run(&args),
        Command::Synthesize(args) => teacher::run(&args),
        Command::Bench(args) => bench::run(&args),
    }
}

/// Each step frees gigabytes that the next needs again. Handing them back to the system costs a quarter of the time.
#[allow(unsafe_code)]
fn keep_freed_memory() {
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    // SAFETY: no other thread exists yet, and -1 is the option's documented value for "never".
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, -1) };
}
