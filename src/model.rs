//! The guard that is in service: loaded, tested, replaced, and withdrawn when it is broken.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use edic_guard::Guard;
use tokio::sync::{Mutex, Notify, watch};

use crate::telemetry::metrics;

/// How long a broken model rests before it is loaded again.
const RETRY: Duration = Duration::from_secs(2);

type Loader = Arc<dyn Fn() -> edic_guard::Result<Guard> + Send + Sync>;

#[derive(Clone, Default)]
pub struct State {
    guard: Option<Arc<Guard>>,
    broken: bool,
    stopping: bool,
}

impl State {
    /// Why the server should be sent no requests.
    pub fn unready(&self) -> Option<&'static str> {
        match self {
            Self { stopping: true, .. } => Some("the server is stopping"),
            Self { guard: None, .. } => Some("the model is loading"),
            Self { broken: true, .. } => Some("the model fails its self-test"),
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

    /// Waits for the first load. There is no guard while the one in service is broken.
    pub async fn guard(&self) -> Option<Arc<Guard>> {
        let mut state = self.state();
        let state = state.wait_for(|state| state.guard.is_some()).await.ok()?;
        state.guard.clone().filter(|_| !state.broken)
    }

    /// Loads and tests the bundle, and only then puts it in service. Requests in progress finish on the old one.
    pub async fn load(&self) -> Result<Arc<Guard>> {
        let (_turn, loader) = (self.loading.lock().await, self.loader.clone());
        let guard = Arc::new(tokio::task::spawn_blocking(move || loader()).await??);
        if self.self_test {
            guard.self_test().await?;
        }
        self.update(|state| {
            metrics::identity(state.guard.as_deref().map(Guard::info), guard.info());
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
    pub async fn recover_from_faults(&self) -> ! {
        loop {
            self.faults.notified().await;
            let Some(guard) = self.guard().await.filter(|_| self.self_test) else { continue };
            let Err(cause) = guard.self_test().await else { continue };
            tracing::error!("the model is out of service: {cause}");
            self.update(|state| state.broken = state.guard.as_ref().is_some_and(|now| Arc::ptr_eq(now, &guard)));
            while self.state.borrow().broken {
                tokio::time::sleep(RETRY).await;
                match self.load().await {
                    Ok(_) => tracing::info!("the model is in service again"),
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
