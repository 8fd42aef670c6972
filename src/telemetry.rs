//! Logs and Prometheus metrics. Neither ever holds a document, a query or a key.

use std::io::IsTerminal;
use std::time::Duration;

use edic_guard::api::{Action, Verdict};
use metrics::{counter, describe_counter, describe_histogram, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use tracing_subscriber::EnvFilter;

use crate::failure::{Code, Failure};
use crate::service::{Reply, Route};

pub fn start_logging() {
    let filter = EnvFilter::try_from_env("EDIC_LOG").unwrap_or_else(|_| "error,edic=info".into());
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logger.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).init();
}

/// Must be called inside the runtime.
pub fn start_metrics() -> anyhow::Result<PrometheusHandle> {
    let doubling = |first: f64, count: i32| (0..count).map(|power| first * 2f64.powi(power)).collect::<Vec<_>>();
    let handle = PrometheusBuilder::new()
        .set_buckets(&doubling(1.0, 15))?
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &doubling(0.001, 18))?
        .install_recorder()?;
    describe_counter!("edic_requests_total", "Requests, by protocol, route and HTTP status");
    describe_counter!("edic_documents_total", "Documents classified, by verdict");
    describe_counter!("edic_instructions_total", "Instructions found, by label");
    describe_counter!("edic_tokens_total", "Tokens read and written");
    describe_counter!("edic_cache_lookups_total", "Windows looked up in the score cache");
    describe_histogram!("edic_request_seconds", "Time from a request's arrival to its reply");
    describe_histogram!("edic_tokenize_seconds", "Time to segment and tokenize a request");
    describe_histogram!("edic_queue_seconds", "Time that a job waits for the model");
    describe_histogram!("edic_inference_seconds", "Time of one pass through the model");
    describe_histogram!("edic_batch_tokens", "Tokens in one pass");
    describe_histogram!("edic_batch_jobs", "Jobs that share one pass of the tagger");
    // A scrape before the first request already finds the series.
    counter!("edic_requests_total", "protocol" => "http", "route" => "classify", "status" => "200").absolute(0);

    // Without this, samples pile up while nobody scrapes.
    let upkeep = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    Ok(handle)
}

pub fn record(Route { protocol, name }: Route, result: Result<&Reply, &Failure>, elapsed: Duration) {
    let status = result.map_or_else(|failure| failure.code.statuses().0.as_u16(), |_| 200);
    counter!("edic_requests_total", "protocol" => protocol, "route" => name, "status" => status.to_string())
        .increment(1);
    histogram!("edic_request_seconds", "route" => name).record(elapsed);
    let (documents, usage) = match result {
        Ok(Reply::Identify(reply)) => (&[][..], reply.usage),
        Ok(Reply::Classify(reply)) => (&reply.documents[..], reply.usage),
        Ok(Reply::Act(reply)) => (&reply.documents[..], reply.usage),
        // The other failures' messages can quote the request.
        Err(Failure { code: Code::Internal, message }) => return tracing::error!(route = name, "{message}"),
        Err(_) => return,
    };
    counter!("edic_tokens_total", "direction" => "input").increment(usage.input_tokens as u64);
    counter!("edic_tokens_total", "direction" => "output").increment(usage.output_tokens as u64);
    for document in documents {
        let verdict = if document.verdict == Verdict::Clean { "clean" } else { "injected" };
        counter!("edic_documents_total", "verdict" => verdict).increment(1);
        for (label, action) in [("beneficial", Action::Follow), ("harmful", Action::Reject)] {
            let count = document.instructions.iter().filter(|instruction| instruction.action == action).count();
            counter!("edic_instructions_total", "label" => label).increment(count as u64);
        }
    }
}
