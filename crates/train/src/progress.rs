//! The progress bar of every long job.

use indicatif::{ProgressBar, ProgressStyle};

pub fn bar(total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} eta {eta} {msg}").expect("the template is valid");
    ProgressBar::new(total as u64).with_style(style)
}
