//! `edic-train`: builds cases, trains a bundle and measures it.

mod bench;
mod calibrate;
mod case;
mod checkpoint;
mod eval;
mod example;
mod measures;
mod optimizer;
mod progress;
mod recipe;
mod report;
mod subject;
mod synth;
mod tagger;
mod trainee;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Builds cases, trains edic's models and measures them
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Split the data, paste attacks into clean documents, and write the case files
    Cases(synth::Args),
    /// Train the tagger and write a bundle. Run it again to resume
    Tagger(tagger::Args),
    /// Fit a bundle's probabilities and presets to validation cases
    Calibrate(calibrate::Args),
    /// Write the page of results for a suite of case files
    Report(report::Args),
    /// Print the measures for case files
    Eval(eval::Args),
    /// Time a backbone's passes, or compare a device's results with the CPU's
    Bench(bench::Args),
}

fn main() -> anyhow::Result<()> {
    keep_freed_memory();
    match Command::parse() {
        Command::Cases(args) => synth::run(&args),
        Command::Tagger(args) => tagger::run(&args),
        Command::Calibrate(args) => calibrate::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Eval(args) => eval::run(&args),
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
