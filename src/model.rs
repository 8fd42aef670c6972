//! The guard that is in service: loaded, tested, replaced, and withdrawn when it is broken.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use edic_guard::{Guard, Info};
use tokio::sync::{Mutex, Notify, watch};

use crate::telemetry::metrics;

/// How long a broken model rests before it is loaded again.
const RETRY: Duration = Duration::from_secs(2);
const ATTEMPTS: usize = 10;

type Loader = Arc<dyn Fn() -> edic_guard::Result<Guard> + Send + Sync>;

#[derive(Clone, Default)]
pub struct State {
    guard: Option<Arc<Guard>>,
    /// The last one that was in service.
    last: Option<Info>,
    broken: bool,
    stopping: bool,
}

impl State {
    /// Why the server should be sent no requests.
    pub fn unready(&self) -> Option<&'static str> {
        match self {
            Self { stopping: true, .. } => Some("the server is stopping"),
            Self { broken: true, .. } => Some("the model fails its self-test"),
            Self { guard: None, .. } => Some("the model is loading"),
            _ => None,
        }
    }
}

pub struct Model {
    loader: Loader,
    self_test: bool,
    state: watch::Sender<State>,
    /// Held while a bundle loads, so that no more than two are in memory.
    loading: Mutex<()>,
    faults: Notify,
}

impl Model {
    pub fn new(loader: Loader, self_test: bool) -> Self {
        Self { loader, self_test, state: Default::default(), loading: Mutex::new(()), faults: Notify::new() }
    }

    pub fn state(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// Waits for the first load. There is no guard while a broken one is being replaced.
    pub async fn guard(&self) -> Option<Arc<Guard>> {
        let mut state = self.state();
        state.wait_for(|state| state.guard.is_some() || state.broken).await.ok()?.guard.clone()
    }

    /// Loads and tests the bundle, and only then puts it in service. Requests in progress finish on the old one.
    pub async fn load(&self) -> Result<Arc<Guard>> {
        let (_turn, loader) = (self.loading.lock().await, self.loader.clone());
        let guard = Arc::new(tokio::task::spawn_blocking(move || loader()).await??);
        if self.self_test {
            guard.self_test().await?;
        }
        self.update(|state| {
            metrics::identity(state.last.replace(guard.info().clone()).as_ref(), guard.info());
            (state.guard, state.broken) = (Some(guard.clone()), false);
        });
        Ok(guard)
    }

    pub fn stop(&self) {
        self.update(|state| state.stopping = true);
    }

    pub fn report_fault(&self) {
        self.faults.notify_one();
    }

    /// After each fault, tests the model. If that fails too, it is out of service until it loads again.
    ///
    /// Returns only when it will not load, since some faults of a device last as long as the process.
    pub async fn recover_from_faults(&self) -> Result<()> {
        loop {
            self.faults.notified().await;
            let Some(guard) = self.guard().await.filter(|_| self.self_test) else { continue };
            let Err(cause) = guard.self_test().await else { continue };
            tracing::error!("the model is out of service: {cause}");
            // Dropping it leaves memory for the next.
            self.update(move |state| {
                state.broken = state.guard.take_if(|now| Arc::ptr_eq(now, &guard)).is_some();
            });
            for attempt in (1..).take_while(|_| self.state.borrow().broken) {
                tokio::time::sleep(RETRY).await;
                match self.load().await {
                    Ok(_) => tracing::info!("the model is in service again"),
                    Err(cause) if attempt == ATTEMPTS => return Err(cause.context("the model did not load again")),
                    Err(cause) => tracing::error!("the model did not load again: {cause:#}"),
                }
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            metrics::readiness(state.unready().is_none());
        });
    }
}

#[cfg(test)]
mod tests;
