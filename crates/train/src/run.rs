//! `edic-train run`: every stage of a recipe, from data to a bundle. Run it again to resume.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use edic_engine::Engine;
use edic_guard::DeviceOptions;
use edic_guard::bundle::{Bundle, Part, SpeakerRole};
use edic_guard::judge::Calibration;
use edic_model::{Backbone, Decoder, Lora};

use crate::material::Material;
use crate::recipe::{Adapter, Recipe, Responses};
use crate::stage::Stage;
use crate::stages::{Workshop, judge, policy, ranker, sft};
use crate::{curves, estimate, synth, tagger};

#[derive(Clone, Copy, PartialEq, PartialOrd, clap::ValueEnum)]
enum Name {
    Tagger,
    PolicySft,
    JudgeSft,
    JudgeGrpo,
    PolicyGrpo,
    RankerDpo,
}

#[derive(clap::Args)]
pub struct Args {
    recipe: PathBuf,
    /// The folder of public data, which the recipe calls $PUBLIC
    #[arg(long, env = "EDIC_PUBLIC", value_name = "DIR")]
    public: Option<PathBuf>,
    /// Start from this bundle's weights, and keep the roles that the recipe does not train. Without a [tagger]
    /// table, the default is the built-in bundle
    #[arg(long, env = "EDIC_FROM", value_name = "DIR")]
    from: Option<PathBuf>,
    /// Keep the tagger of --from, or the built-in one, even if the recipe has a [tagger] table
    #[arg(long, env = "EDIC_KEEP_TAGGER")]
    keep_tagger: bool,
    /// Where the checkpoints, the curves and the bundle go
    #[arg(long, env = "EDIC_OUT", value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Stop after this stage, leaving the bundle so far
    #[arg(long, env = "EDIC_UNTIL", value_name = "STAGE", default_value = "ranker-dpo")]
    until: Name,
    /// Print the tokens and the memory that the recipe needs, and load no weights
    #[arg(long, env = "EDIC_DRY_RUN")]
    dry_run: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let recipe = Recipe::read(&args.recipe)?;
    let has_tagger = recipe.tagger.is_some() || args.keep_tagger;
    ensure!(has_tagger || recipe.screen.is_none(), "a [screen] with no [tagger] is trained by `edic-train screen`");
    // The cases are read first, so that a bad one is found before hours of training.
    let read = |responses| Material::read(&recipe, responses, args.public.as_deref());
    let material = recipe.responses.as_ref().map(read).transpose()?;
    let Some(out) = args.out.as_deref().filter(|_| !args.dry_run) else {
        return estimate::print(&recipe, material.as_ref());
    };

    let from = args.from.as_deref().map(Bundle::read).transpose()?;
    let mut bundle = if recipe.tagger.is_some() && !args.keep_tagger {
        let cases = out.join("cases");
        synth::write(&recipe, args.public.as_deref(), &cases)?;
        let job = tagger::Job { cases: &cases.join("train.jsonl"), replay: None, out, stop_after: None };
        let mut bundle = tagger::train(&recipe, from, &job, &args.device)?;
        if recipe.screen.is_some() {
            let job = tagger::Job { cases: &cases.join("train-screen.jsonl"), ..job };
            bundle = tagger::train_screen(&recipe, Some(bundle), &job, &args.device)?;
        }
        bundle.write(&out.join("tagger"))?;
        let sets = ["written", "pasted", "clean"].map(|set| cases.join(format!("validation-{set}.jsonl")));
        tagger::calibrate::fit(&out.join("tagger"), &sets, &args.device)?.0
    } else {
        from.map_or_else(Bundle::embedded, Ok)?
    };
    bundle.manifest.name.clone_from(&recipe.name);

    if let Some((responses, material)) = recipe.responses.as_ref().zip(material).filter(|_| args.until > Name::Tagger) {
        let (seed, checkpoint_steps) = (recipe.seed, responses.checkpoint_steps);
        let stage = Stage { name: "", out, seed, checkpoint_steps, stop_after: None };
        Speakers::open(args, (&recipe, responses), stage, &material, &mut bundle)?.train(args.until)?;
    }
    bundle.write(&out.join("bundle"))?;
    curves::draw(out)?;
    println!("wrote {}", out.join("bundle").display());
    Ok(())
}

/// The policy, the judge and the ranker in training.
struct Speakers<'a> {
    recipe: &'a Recipe,
    material: &'a Material,
    shop: Workshop<'a>,
    role: SpeakerRole,
    bundle: &'a mut Bundle,
}

impl<'a> Speakers<'a> {
    fn open(
        args: &Args,
        (recipe, responses): (&'a Recipe, &Responses),
        stage: Stage<'a>,
        material: &'a Material,
        bundle: &'a mut Bundle,
    ) -> Result<Self> {
        let (name, &Responses { recording, pass_tokens, .. }) = (recipe.speakers_backbone(), responses);
        let backbone = Backbone::named(&name.id, &name.revision);
        let decoder = Arc::new(Decoder::load(backbone.config()?, backbone.weights()?, args.device.open()?, None)?);
        let backbone_crc32 = Some(decoder.checksum(decoder.depth())?);
        let (engine, runtime) =
            (Engine::start(decoder.clone())?, tokio::runtime::Builder::new_current_thread().build()?);
        let tokenizer = material.tokenizer.clone();
        let shop = Workshop { decoder, tokenizer, engine, runtime, recording, pass_tokens, stage };
        let role = SpeakerRole { backbone: name.clone(), backbone_crc32, calibration: None };
        Ok(Self { recipe, material, shop, role, bundle })
    }

    fn train(&mut self, until: Name) -> Result<()> {
        let (recipe, material) = (self.recipe, self.material);
        // An adapter that the recipe needs and does not make is missed now, not after the stages before it.
        let (policy, judge) = (recipe.policy.as_ref(), recipe.judge.as_ref());
        if judge.map_or(policy.is_some_and(|policy| policy.grpo.is_some()), |judge| judge.adapter.is_none()) {
            self.trained(Part::Judge)?;
        }
        if policy.map_or(recipe.ranker.is_some(), |policy| policy.adapter.is_none()) {
            self.trained(Part::Policy)?;
        }
        if let Some(settings) = &recipe.policy {
            let start = self.start(Part::Policy, &settings.adapter)?;
            let trained = sft::train(&self.shop, "policy-sft", &start, &material.policy_examples, &settings.sft)?;
            self.keep("policy-sft", Part::Policy, trained, None)?;
        }
        if let Some(settings) = recipe.judge.as_ref().filter(|_| until >= Name::JudgeSft) {
            let mut trained = self.start(Part::Judge, &settings.adapter)?;
            if let Some(sft) = &settings.sft {
                trained = sft::train(&self.shop, "judge-sft", &trained, &material.judge_examples, sft)?;
            }
            if let Some(grpo) = settings.grpo.as_ref().filter(|_| until >= Name::JudgeGrpo) {
                self.keep("judge-sft", Part::Judge, trained.clone(), None)?;
                trained = judge::reinforce(&self.shop, &trained, &material.judge_trials, grpo)?;
            }
            let calibration = judge::calibrate(&self.shop, &trained, &material.held_out_trials)?;
            self.keep("judge", Part::Judge, trained, Some(calibration))?;
        }
        let reinforcement = recipe.policy.as_ref().and_then(|policy| Some((policy.grpo.as_ref()?, policy.reward)));
        if let Some(settings) = reinforcement.filter(|_| until >= Name::PolicyGrpo) {
            let (start, judge) = (self.trained(Part::Policy)?, self.trained(Part::Judge)?);
            let trained = policy::reinforce(&self.shop, &start, &judge, &material.policy_cases, settings)?;
            self.keep("policy-grpo", Part::Policy, trained, None)?;
        }
        if let Some(settings) = recipe.ranker.as_ref().filter(|_| until >= Name::RankerDpo) {
            let trained = ranker::train(&self.shop, &self.trained(Part::Policy)?, &material.pairs, settings)?;
            self.bundle.set(Part::Ranker, self.role.clone(), trained);
        }
        Ok(())
    }

    /// The bundle's adapter, if it was made for this backbone.
    fn trained(&self, part: Part) -> Result<Lora> {
        let mut roles = self.bundle.manifest.speakers();
        let fits = roles.any(|(other, role)| other == part && role.backbone_crc32 == self.role.backbone_crc32);
        let (name, id) = (part.name(), &self.role.backbone.id);
        let lora = self.bundle.adapters.get(&part).filter(|_| fits);
        let mut lora = lora.with_context(|| format!("there is no {name} for {id}: give [{name}] an adapter"))?.clone();
        for tensor in lora.tensors.values_mut() {
            *tensor = tensor.to_device(self.shop.decoder.ops().device())?;
        }
        Ok(lora)
    }

    /// The bundle's adapter if the recipe tunes it, or else a new one.
    fn start(&self, part: Part, settings: &Option<Adapter>) -> Result<Lora> {
        let Some(settings) = settings else { return self.trained(part) };
        let (decoder, rng) = (&self.shop.decoder, &mut self.recipe.rng(part.name()));
        let config = settings.config(&self.role.backbone.id, decoder.depth())?;
        Ok(Lora::new(config, decoder.config(), decoder.ops().device(), rng)?)
    }

    /// Puts an adapter in the bundle, and writes the bundle as it stands after `stage`.
    fn keep(&mut self, stage: &str, part: Part, lora: Lora, calibration: Option<Calibration>) -> Result<()> {
        self.bundle.set(part, SpeakerRole { calibration, ..self.role.clone() }, lora);
        Ok(self.bundle.write(&self.shop.stage.out.join(stage))?)
    }
}
