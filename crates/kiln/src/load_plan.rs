//! A load in its two halves: planning, which takes nothing, and reading, which takes the plan.

use crate::disk_cache::Keyed;
use crate::load::{self, Blueprint, Drafted, Drafter, Target, Workload};
use crate::model::Loaded;
use crate::vision::{self, Vision};
use crate::{LoadError, LoadOptions, MemoryPlan, Model, ModelInfo, Progress, Work};
use kiln_chat::{ChatTemplate, Guides};
use kiln_checkpoint::Package;
use kiln_models::Model as Built;
use kiln_models::vision::NoTower;
use kiln_runtime::{Account, Footprint, Host};
use kiln_speech::Transcriber;
use std::fmt;
use std::sync::Arc;

/// A model that is on disk and fits, and how it would be loaded. It holds no memory to speak of.
pub struct LoadPlan {
    name: String,
    package: Package,
    drafter: Option<Drafter>,
    /// Why each drafter that was found is not used.
    skipped: Vec<String>,
    /// For the model and its draft model.
    disk: [Option<Keyed>; 2],
    blueprint: Blueprint,
    pub(crate) plan: kiln_runtime::Plan,
}

impl LoadPlan {
    /// The memory that the model would take, and what that buys.
    pub fn memory(&self) -> MemoryPlan {
        MemoryPlan::from(&self.plan)
    }

    pub(crate) fn new(
        host: &Host,
        name: &str,
        options: &LoadOptions,
        workload: Workload,
        beside: &dyn Fn() -> Footprint,
        progress: &dyn Fn(Progress),
    ) -> Result<Self, LoadError> {
        let package = load::open(name, options, progress)?;
        let built = load::build(&package, options)?;
        let cache = options.disk_cache.as_ref().filter(|_| built.chats());
        let target =
            Target { name, package: &package, built: &built, options, workload, host, beside };
        let Drafted { blueprint, plan, drafter, skipped } =
            target.drafted(&|name| load::open(name, options, progress))?;
        let disk = match drafter.as_ref().map(|it| (it.package.as_ref(), it.is_head)) {
            // The model's pages hold a head's entries too.
            Some((Some(head), true)) => [Keyed::new(cache, name, &[&package, head]), None],
            Some((Some(draft), false)) => {
                [&package, draft].map(|it| Keyed::new(cache, name, &[it]))
            }
            _ => [Keyed::new(cache, name, &[&package]), None],
        };
        Ok(Self { name: name.into(), package, drafter, skipped, disk, blueprint, plan: plan? })
    }

    pub(crate) fn start(
        self,
        host: &Arc<Host>,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Model, LoadError> {
        let Self { name, package, drafter, skipped, disk, mut blueprint, plan } = self;
        // A tokenizer takes memory too, so it is read only once there is room.
        let mut reserved = blueprint.reserve(host, plan)?;
        let tokenizer = load::tokenizer(&package, progress)?;
        let template = (package.templates().map_err(Into::into))
            .and_then(|templates| ChatTemplate::new(&templates, &tokenizer));
        skipped.iter().for_each(|line| tracing::info!("{line}"));
        if let Some(drafter) = &drafter {
            drafter.check_tokens(&tokenizer)?;
            tracing::info!("{name} drafts with {}", drafter.name);
        }
        let tower = blueprint.built.vision.as_ref();
        if tower.is_ok_and(|tower| !vision::places_images(template.as_ref().ok(), tower)) {
            let text_only = LoadOptions { text_only: true, ..blueprint.options.clone() };
            let mut built = load::build(&package, &text_only)?;
            if let Some(drafter) = &drafter {
                built = drafter.join(&package, built, &text_only)?;
            }
            blueprint.built = Built { vision: Err(NoTower::Placeholder), ..built };
            drop(reserved);
            reserved = blueprint.reserve(host, blueprint.plan(host, host.loaded())?)?;
        }
        let sampling = load::default_sampling(package.generation(), &blueprint.options)?;
        let shares = disk.each_ref().map(|keyed| Some(keyed.as_ref()?.share.clone()));
        let (engine, started) = blueprint.start(host, reserved, &shares, progress)?;
        disk.iter().flatten().try_for_each(|keyed| keyed.check_unchanged())?;

        let (built, plan) = (&blueprint.built, MemoryPlan::from(&started));
        let vocabulary = built.vocabulary();
        let mut end_tokens: Vec<_> = package.generation().end_tokens.iter().map(|t| t.0).collect();
        end_tokens.extend(tokenizer.end_token());
        end_tokens.extend(template.iter().flat_map(ChatTemplate::end_tokens));
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let info = ModelInfo {
            name,
            family: built.family.into(),
            device: started.processor.device.description(),
            fallbacks: started.processor.fallbacks(),
            context_length: plan.context_length,
            vocabulary,
            chats: built.chats(),
            work: Work::of(built),
            takes_images: built.vision.is_ok(),
            transcribes: built.speech.is_some(),
        };
        tokenizer.remember(2 * plan.context_length);
        let guides = Guides::new(&tokenizer, vocabulary, &end_tokens);
        let vision = Vision::new(built, plan.breakdown.ceiling.bytes - plan.breakdown.beside_bytes);
        let transcriber =
            Transcriber::new(built, &package, &tokenizer, plan.context_length, plan.sequences)
                .map_err(LoadError::unreadable)?;
        let loaded = Loaded {
            info,
            plan,
            sampling,
            host: host.clone(),
            engine,
            disk: shares[0].clone(),
            tokenizer,
            template,
            guides,
            end_tokens,
            transcriber,
            embedder: built.embedder.clone(),
            vision,
        };
        Ok(Model(Arc::new(loaded), Account::default()))
    }
}

impl fmt::Debug for LoadPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoadPlan").field(&self.name).field(&self.memory()).finish()
    }
}
