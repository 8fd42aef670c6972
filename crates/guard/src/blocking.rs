//! Runs text processing off the async threads.

use tokio::sync::Semaphore;

use crate::Result;

const LARGE_BYTES: usize = 64 << 10;

/// Large texts take turns, which bounds their memory and leaves cores for the small ones.
static LARGE_TURNS: Semaphore = Semaphore::const_new(2);

/// Runs `work`, which handles `bytes` of text.
pub async fn process<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let turn = if bytes > LARGE_BYTES { LARGE_TURNS.acquire().await.ok() } else { None };
    // The turn moves into the task, which goes on even if the caller leaves.
    tokio::task::spawn_blocking(move || (work(), turn).0).await?
}

pub fn text_bytes(query: &Option<String>, documents: &[String]) -> usize {
    documents.iter().chain(query).map(String::len).sum()
}
