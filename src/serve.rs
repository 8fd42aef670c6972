//! `edic serve`: listens at once, so that probes answer, and is ready when the model has passed its self-test.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::Request;
use axum::middleware::from_fn_with_state;
use edic_guard::{Guard, Roles};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tower::{ServiceExt, service_fn};

use crate::access::Credentials;
use crate::config::Serve;
use crate::litellm::Guardrail;
use crate::model::Model;
use crate::service::Service;
use crate::telemetry::{logs, metrics, requests};
use crate::{connection, grpc, http};

pub fn run(options: Serve) -> Result<()> {
    let _logs = logs::start()?;
    let spans = requests::provider(options.otlp_endpoint.as_deref())?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(options, requests::tracer(&spans)));
    // A download that is still going must not hold up the exit.
    runtime.shutdown_background();
    spans.shutdown().ok();
    result
}

async fn serve(options: Serve, tracer: requests::Tracer) -> Result<()> {
    let Serve { listen, metrics_listen, monitor, cache_size, no_self_test, model, capacity, access, .. } = options;
    let (mut stops, hangups) = (Stops::new()?, (signal(SignalKind::hangup())?, signal(SignalKind::hangup())?));
    let (credentials, listener) = (Credentials::read(&access)?, bind(&listen).await?);
    let address = listener.local_addr()?;
    ensure!(
        address.ip().to_canonical().is_loopback() || credentials.needs_key() || access.allow_unauthenticated,
        "{address} is beyond loopback: give --api-key or --api-key-file, or else --allow-unauthenticated"
    );
    let url = format!("{}://{address}", if credentials.tls.is_some() { "https" } else { "http" });

    let (handle, (closing, closed)) = (metrics::start()?, watch::channel(false));
    let (trigger, responder) = (!options.no_trigger, options.responder.endpoint()?);
    let loader = move || {
        let guard = Guard::load(&model, Roles::All, cache_size)?.monitoring(monitor).triggering(trigger);
        return_freed_memory();
        responder.clone().into_iter().try_fold(guard, Guard::responding_by)
    };
    let service = Arc::new(Service::new(Model::new(Arc::new(loader), !no_self_test), credentials, capacity));
    if let Some(address) = &metrics_listen {
        let (listener, router) = (bind(address).await?, http::operations(service.clone(), handle.clone(), false));
        tracing::info!("metrics on http://{}", listener.local_addr()?);
        tokio::spawn(connection::accept(listener, router, || None, capacity.idle_timeout, closed.clone()));
    }
    let routers = [
        http::router(service.clone(), handle, Guardrail::new(&options.litellm)?),
        grpc::router(service.clone()).await?,
    ];
    let by_protocol = move |request: Request| routers[usize::from(grpc::is_grpc(&request))].clone().oneshot(request);
    let router =
        Router::new().fallback_service(service_fn(by_protocol)).layer(from_fn_with_state(tracer, requests::observe));
    let tls = || service.credentials.borrow().tls.clone();

    let read_credentials = async || Credentials::read(&access).map(|new| drop(service.credentials.send_replace(new)));
    let keep_loaded = async {
        let info = service.model.load().await?.info().clone();
        tracing::info!(model = %info.model, device = %info.device, kernel = %info.kernel, "ready on {url}");
        tokio::select! {
            failed = service.model.recover_from_faults() => failed,
            () = reload_on(hangups.0, "bundle", async || service.model.load().await.map(drop)) => Ok(()),
        }
    };
    let drain = async {
        stops.next().await;
        service.model.stop();
        tracing::info!("finishing the open requests");
        let wait = async {
            tokio::time::sleep(capacity.drain_delay).await;
            closing.send_replace(true);
            tokio::time::sleep(capacity.drain_timeout).await;
        };
        tokio::select! { () = wait => {}, () = stops.next() => {} }
        tracing::warn!(requests = service.admission.in_progress(), "stopping with connections still open");
    };
    tokio::select! {
        () = connection::accept(listener, router, tls, capacity.idle_timeout, closed) => Ok(()),
        () = drain => Ok(()),
        () = reload_on(hangups.1, "credentials", read_credentials) => Ok(()),
        failed = keep_loaded => failed,
    }
}

/// Loading frees a fifth as much as it keeps, and the allocator would hold on to that.
#[allow(unsafe_code)]
fn return_freed_memory() {
    // SAFETY: it touches no memory that is in use, and any thread may call it.
    unsafe { libmimalloc_sys::mi_collect(true) };
}

async fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// Each part has its own listener, so that a slow or bad bundle cannot keep a revoked key alive.
async fn reload_on(mut hangups: Signal, part: &'static str, reload: impl AsyncFn() -> Result<()>) {
    while hangups.recv().await.is_some() {
        let result = reload().await;
        metrics::reload(part, result.is_ok());
        match result {
            Ok(()) => tracing::info!("reloaded the {part}"),
            Err(cause) => tracing::error!("kept the old {part}: {cause:#}"),
        }
    }
}

struct Stops([Signal; 2]);

impl Stops {
    fn new() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}
