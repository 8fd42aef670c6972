//! Runs the processing of long texts off the async threads.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::sync::Semaphore;

use crate::{Error, Result};

/// Less text than this takes less time than waking another thread does.
const SMALL_BYTES: usize = 4 << 10;
const LARGE_BYTES: usize = 64 << 10;

/// Large texts take turns, which bounds their memory and leaves cores for the small ones.
static LARGE_TURNS: Semaphore = Semaphore::const_new(2);

/// Runs `work`, which handles `bytes` of text.
pub async fn process<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    if bytes < SMALL_BYTES {
        return catch_unwind(AssertUnwindSafe(work)).map_err(|_| Error::Task)?;
    }
    let turn = if bytes > LARGE_BYTES { LARGE_TURNS.acquire().await.ok() } else { None };
    // The turn moves into the task, which goes on even if the caller leaves.
    tokio::task::spawn_blocking(move || (work(), turn).0).await.map_err(|_| Error::Task)?
}

pub fn text_bytes(query: &Option<String>, documents: &[String]) -> usize {
    documents.iter().chain(query).map(String::len).sum()
}
