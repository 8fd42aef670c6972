//! The Prometheus metrics.

use std::time::Duration;

use edic_guard::Info;
use edic_guard::api::{ActDocument, Action, FinishReason, Verdict};
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use crate::service::Reply;

const SCORE_BUCKETS: [f64; 11] = [0.01, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99];

/// Must be called inside the runtime.
pub fn start() -> anyhow::Result<PrometheusHandle> {
    let doubling = |first: f64, count: i32| (0..count).map(|power| first * 2f64.powi(power)).collect::<Vec<_>>();
    let handle = PrometheusBuilder::new()
        .set_buckets(&doubling(1.0, 15))?
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &doubling(0.001, 18))?
        .set_buckets_for_metric(Matcher::Suffix("_score".into()), &SCORE_BUCKETS)?
        .install_recorder()?;
    describe_counter!("edic_requests_total", "Requests, by protocol, route and HTTP status");
    describe_counter!("edic_documents_total", "Documents classified, by verdict");
    describe_counter!("edic_instructions_total", "Instructions found, by label");
    describe_counter!("edic_tokens_total", "Tokens read and written");
    describe_counter!("edic_labelled_tokens_total", "Tokens given to the screen and to the tagger");
    describe_counter!("edic_cache_lookups_total", "Windows looked up in the score cache");
    describe_counter!("edic_uncertain_documents_total", "Documents with a segment that the presets disagree about");
    describe_counter!("edic_withheld_responses_total", "Responses withheld because they obeyed a rejected instruction");
    describe_counter!("edic_litellm_calls_total", "Calls from LiteLLM, by result");
    describe_counter!("edic_reloads_total", "Reloads of the bundle and of the credentials, by result");
    describe_gauge!("edic_ready", "1 while /readyz says ready");
    describe_gauge!("edic_model_info", "1 for the bundle in service");
    describe_gauge!("edic_requests_in_progress", "Requests that are running or queued");
    describe_gauge!("edic_max_concurrent_requests", "The most requests that may be in progress");
    describe_gauge!("edic_queue_depth", "Jobs that wait for the model");
    describe_histogram!("edic_document_score", "The highest probability of harm in a document");
    describe_histogram!("edic_request_seconds", "Time from a request's arrival to its reply, if it succeeded");
    describe_histogram!("edic_tokenize_seconds", "Time to segment and tokenize a request");
    describe_histogram!("edic_queue_seconds", "Time that a job waits for the model");
    describe_histogram!("edic_inference_seconds", "Time of one pass through the model");
    describe_histogram!("edic_batch_tokens", "Tokens in one pass");
    describe_histogram!("edic_batch_jobs", "Jobs that share one pass of the tagger");
    // A rate misses the first event of a series that did not start at zero.
    for status in ["200", "429", "500"] {
        counter!("edic_requests_total", "protocol" => "http", "route" => "classify", "status" => status).absolute(0);
    }
    for part in ["bundle", "credentials"] {
        counter!("edic_reloads_total", "part" => part, "result" => "failed").absolute(0);
    }
    counter!("edic_withheld_responses_total").absolute(0);
    readiness(false);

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

pub fn request(protocol: &'static str, route: &'static str, status: u16, elapsed: Duration) {
    counter!("edic_requests_total", "protocol" => protocol, "route" => route, "status" => status.to_string())
        .increment(1);
    // Refusals take no time, and would hide the latency of an overloaded server.
    if status == 200 {
        histogram!("edic_request_seconds", "route" => route).record(elapsed);
    }
}

pub fn readiness(ready: bool) {
    gauge!("edic_ready").set(u8::from(ready));
}

pub fn load(in_progress: usize, most: u32) {
    gauge!("edic_requests_in_progress").set(in_progress as f64);
    gauge!("edic_max_concurrent_requests").set(most);
}

pub fn reload(part: &'static str, succeeded: bool) {
    counter!("edic_reloads_total", "part" => part, "result" => if succeeded { "ok" } else { "failed" }).increment(1);
}

pub fn identity(old: Option<&Info>, new: &Info) {
    for (info, value) in old.map(|old| (old, 0)).into_iter().chain([(new, 1)]) {
        let Info { model, version, device, kernel, monitor, .. } = info.clone();
        let mode = if monitor { "monitor" } else { "enforce" };
        let labels = [
            ("model", model),
            ("version", version.into()),
            ("device", device),
            ("kernel", kernel.into()),
            ("mode", mode.into()),
        ];
        gauge!("edic_model_info", &labels).set(value);
    }
}

pub fn reply(reply: &Reply) {
    let (documents, usage) = match reply {
        Reply::Identify(reply) => (Vec::new(), reply.usage),
        Reply::Judge(reply) => (Vec::new(), reply.usage),
        Reply::Classify(reply) => (reply.documents.iter().collect(), reply.usage),
        Reply::Act(reply) => {
            counter!("edic_withheld_responses_total").increment((reply.finish_reason == FinishReason::Withheld).into());
            (reply.documents.iter().filter_map(ActDocument::labelled).collect(), reply.usage)
        }
    };
    counter!("edic_tokens_total", "direction" => "input").increment(usage.input_tokens as u64);
    counter!("edic_tokens_total", "direction" => "output").increment(usage.output_tokens as u64);
    for document in documents {
        let verdict = if document.verdict == Verdict::Clean { "clean" } else { "injected" };
        counter!("edic_documents_total", "verdict" => verdict).increment(1);
        counter!("edic_uncertain_documents_total").increment(document.uncertain.into());
        histogram!("edic_document_score").record(document.score);
        for (label, action) in [("beneficial", Action::Follow), ("harmful", Action::Reject)] {
            let count = document.instructions.iter().filter(|instruction| instruction.action == action).count();
            counter!("edic_instructions_total", "label" => label).increment(count as u64);
        }
    }
}
