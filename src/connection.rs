//! Accepts connections, and closes each when it has been idle too long or the server stops.

use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

const FIRST_REQUEST: Duration = Duration::from_secs(1);

/// Runs until `stop` is set and every connection has closed. `tls` is asked for each connection.
pub async fn accept(
    mut listener: TcpListener,
    router: Router,
    tls: impl Fn() -> Option<TlsAcceptor>,
    idle: Duration,
    mut stop: watch::Receiver<bool>,
) {
    let open = watch::Sender::new(());
    loop {
        // axum's accept waits and tries again when the process is out of descriptors.
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            _ = stop.wait_for(|&stop| stop) => break,
        };
        // Small replies would otherwise wait for an acknowledgement.
        stream.set_nodelay(true).ok();
        let (router, tls, stop, place) = (router.clone(), tls(), stop.clone(), open.subscribe());
        tokio::spawn(async move {
            match tls {
                None => serve(stream, router, idle, stop).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(idle, tls.accept(stream)).await {
                        serve(stream, router, idle, stop).await;
                    }
                }
            }
            drop(place);
        });
    }
    drop(listener);
    open.closed().await;
}

/// Counts a request as in progress for as long as it lives.
struct Busy(watch::Sender<usize>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    idle: Duration,
    mut stop: watch::Receiver<bool>,
) {
    let (counter, mut in_progress) = watch::channel(0);
    let service = service_fn(|request| {
        counter.send_modify(|count| *count += 1);
        let (busy, reply) = (Busy(counter.clone()), router.clone().oneshot(request));
        async move { (reply.await, busy).0 }
    });
    let builder = Builder::new(TokioExecutor::new());
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    let mut first_request = counter.subscribe();
    let stopping = async {
        stop.wait_for(|&stop| stop).await.ok();
        // A new connection's first request is on its way, and its client would not send it again.
        timeout(FIRST_REQUEST, first_request.changed()).await.ok();
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        () = idle_for(idle, &mut in_progress) => {}
        () = stopping => {}
    }
    connection.as_mut().graceful_shutdown();
    // Half a request's head, a reply that nobody reads and a health watch never finish by themselves.
    tokio::select! {
        _ = connection => {}
        () = idle_for(idle, &mut in_progress) => {}
    }
}

async fn idle_for(idle: Duration, in_progress: &mut watch::Receiver<usize>) {
    while in_progress.wait_for(|&count| count == 0).await.is_ok() && timeout(idle, in_progress.changed()).await.is_ok()
    {
    }
}
