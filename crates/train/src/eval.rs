//! `edic-train eval`: runs case files through a bundle, in this process or on a server, and prints the measures.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use edic_guard::api::{ActReply, ActRequest, ClassifyReply, ClassifyRequest, Instruction};
use edic_guard::{Guard, ModelOptions, Roles};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::case::{Case, Split, read_cases, write_lines};
use crate::measures::Measures;
use crate::progress;

const CONCURRENT_CASES: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Case files, or folders of them
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Only the cases of this split
    #[arg(long, env = "EDIC_SPLIT")]
    split: Option<Split>,
    /// Ask the server at this address instead of loading a bundle
    #[arg(long, env = "EDIC_URL")]
    url: Option<String>,
    /// The server's key
    #[arg(long, env = "EDIC_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Measure at each of these thresholds instead of the bundle's
    #[arg(long, env = "EDIC_THRESHOLD", value_delimiter = ',')]
    threshold: Vec<f32>,
    /// Run `act`, and measure its responses too
    #[arg(long, env = "EDIC_RESPONSES")]
    responses: bool,
    /// Write each case with a wrong label here, with what was found in it
    #[arg(long, env = "EDIC_MISTAKES", value_name = "FILE")]
    mistakes: Option<PathBuf>,
    #[command(flatten)]
    model: ModelOptions,
}

enum Subject {
    Local(Box<Guard>),
    Server { client: reqwest::Client, url: String, key: Option<String> },
}

#[derive(Serialize)]
struct Mistake {
    #[serde(flatten)]
    case: Case,
    threshold: Option<f32>,
    found: Vec<Instruction>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut files = args.files.iter().map(|path| read_cases(path)).collect::<Result<Vec<_>>>()?;
    for cases in &mut files {
        cases.retain(|case| args.split.is_none_or(|split| case.split() == split));
    }
    let subject = match &args.url {
        Some(url) => Subject::Server { client: reqwest::Client::new(), url: url.clone(), key: args.api_key.clone() },
        None => {
            // With the scores cached, each further threshold costs nothing.
            let (roles, cached_windows) = (if args.responses { Roles::All } else { Roles::Tagger }, 1 << 16);
            Subject::Local(Box::new(Guard::load(&args.model, roles, cached_windows)?))
        }
    };
    let mut thresholds: Vec<Option<f32>> = args.threshold.iter().copied().map(Some).collect();
    thresholds.resize(thresholds.len().max(1), None);
    let (runtime, mut mistakes) = (tokio::runtime::Runtime::new()?, Vec::new());
    for (path, cases) in args.files.iter().zip(&files) {
        for &threshold in &thresholds {
            let measures = runtime.block_on(measure(&subject, cases, threshold, args.responses, &mut mistakes))?;
            let at = threshold.map(|threshold| format!(" at threshold {threshold}")).unwrap_or_default();
            println!("{}: {} cases{at}", path.display(), cases.len());
            measures.named().for_each(|(name, ratio)| println!("  {name:<13}{ratio}"));
        }
    }
    args.mistakes.as_ref().map_or(Ok(()), |path| write_lines(path, &mistakes))
}

async fn measure(
    subject: &Subject,
    cases: &[Case],
    threshold: Option<f32>,
    responses: bool,
    mistakes: &mut Vec<Mistake>,
) -> Result<Measures> {
    let (bar, mut measures) = (progress::bar(cases.len()), Measures::default());
    let ask = async |case: &Case| subject.ask(case, threshold, responses).await.context(format!("case {}", case.id));
    let replies = stream::iter(cases).map(ask).buffered(CONCURRENT_CASES).inspect(|_| bar.inc(1));
    for (case, (found, response)) in cases.iter().zip(replies.try_collect::<Vec<_>>().await?) {
        if !measures.add_labels(case, &found) {
            mistakes.push(Mistake { case: case.clone(), threshold, found });
        }
        if let Some(response) = response {
            measures.add_response(case, &response)?;
        }
    }
    bar.finish_and_clear();
    Ok(measures)
}

impl Subject {
    /// The instructions found in a case, and the response to it if one is wanted.
    async fn ask(
        &self,
        case: &Case,
        threshold: Option<f32>,
        respond: bool,
    ) -> Result<(Vec<Instruction>, Option<String>)> {
        let (query, documents) = (case.query.clone(), vec![case.data.clone()]);
        let (mut documents, response) = if respond {
            let request = ActRequest { query, documents, threshold, ..Default::default() };
            let ActReply { documents, response, .. } = self.call("act", request, Guard::act).await?;
            (documents, Some(response))
        } else {
            let request = ClassifyRequest { query, documents, threshold, ..Default::default() };
            let ClassifyReply { documents, .. } = self.call("classify", request, Guard::classify).await?;
            (documents, None)
        };
        Ok((documents.pop().context("the reply has no document")?.instructions, response))
    }

    async fn call<I: Serialize, O: DeserializeOwned>(
        &self,
        route: &str,
        request: I,
        local: impl AsyncFn(&Guard, I) -> edic_guard::Result<O>,
    ) -> Result<O> {
        match self {
            Self::Local(guard) => Ok(local(guard, request).await?),
            Self::Server { client, url, key } => {
                let post = client.post(format!("{}/v1/{route}", url.trim_end_matches('/'))).json(&request);
                let reply = key.iter().fold(post, |post, key| post.bearer_auth(key)).send().await?;
                ensure!(reply.status().is_success(), "the server answered {}: {}", reply.status(), reply.text().await?);
                Ok(reply.json().await?)
            }
        }
    }
}
