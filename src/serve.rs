//! `edic serve`: listens at once, so that probes answer, and is ready when the model has loaded.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::extract::Request;
use axum::http::header;
use axum::serve::ListenerExt;
use edic_guard::{Guard, Roles};
use tokio::net::TcpListener;
use tower::make::Shared;
use tower::steer::Steer;

use crate::config::Serve;
use crate::service::Service;
use crate::{grpc, http, telemetry};

/// How long open requests get after the signal to stop. A second signal ends the wait.
const DRAIN: Duration = Duration::from_secs(25);

pub fn run(options: Serve) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(options));
    // A download that is still going must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn serve(options: Serve) -> Result<()> {
    let listener =
        TcpListener::bind(&options.listen).await.with_context(|| format!("cannot listen on {}", options.listen))?;
    let address = listener.local_addr()?;
    let service = Arc::new(Service::new(&options));
    let routers = [http::router(service.clone(), telemetry::start_metrics()?), grpc::router(service.clone()).await?];
    let by_protocol = Steer::new(routers, |request: &Request, _: &[_]| {
        let content_type = request.headers().get(header::CONTENT_TYPE);
        usize::from(content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc")))
    });
    // Small replies would otherwise wait for an acknowledgement.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let server = axum::serve(listener, Shared::new(by_protocol)).with_graceful_shutdown(stop_signal()?);
    let stop = stop_signal()?;
    let give_up = async {
        stop.await;
        let again = stop_signal()?;
        tracing::info!("finishing the open requests, for {DRAIN:?} at most");
        // A health watch or a stalled client never finishes.
        tokio::time::timeout(DRAIN, again).await.ok();
        Ok(())
    };

    let load = async {
        let load = move || Guard::load(&options.model, Roles::All, options.cache_size);
        let guard = tokio::task::spawn_blocking(load).await??;
        let info = guard.info().clone();
        service.guard.set(guard).ok().context("the model was loaded twice")?;
        tracing::info!(model = %info.model, device = %info.device, kernel = %info.kernel, "ready on http://{address}");
        std::future::pending().await
    };
    tokio::select! {
        stopped = server => Ok(stopped?),
        stopped = give_up => stopped,
        failed = load => failed,
    }
}

#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
