//! Finds what drafts for a model, and builds it.

use super::{Blueprint, Result, Workload, build, tokenizer};
use crate::{LoadError, LoadOptions, Speculation};
use kiln_chat::Tokenizer;
use kiln_checkpoint::Package;
use kiln_models::Model as Built;
use kiln_models::drafters::{Kind, MtpHead, open_on_disk, published_for};
use kiln_program::Pool;
use kiln_runtime::{Drafting, Footprint, Host, Plan};

/// A drafter that nobody asked for may shorten the context down to this.
const USEFUL_CONTEXT: usize = 32768;

/// A drafter that has weights.
pub(crate) struct Drafter {
    /// As a user would know it.
    pub name: String,
    /// `None` if it is inside the model's own checkpoint.
    pub package: Option<Package>,
    /// Whether it is part of the model's network, and no model of its own.
    pub is_head: bool,
}

/// A model with whatever drafts for it, and its plan.
pub(crate) struct Drafted {
    pub blueprint: Blueprint,
    pub plan: Result<Plan>,
    pub drafter: Option<Drafter>,
    /// A sentence for each drafter that [`Speculation::Auto`] passed over.
    pub skipped: Vec<String>,
}

/// A model that is built without a drafter, and where it is to run.
pub(crate) struct Target<'a> {
    pub name: &'a str,
    pub package: &'a Package,
    pub built: &'a Built,
    pub options: &'a LoadOptions,
    pub workload: Workload,
    pub host: &'a Host,
    /// Asked after any download, during which models may come and go.
    pub beside: &'a dyn Fn() -> Footprint,
}

impl Target<'_> {
    /// `open` gets a drafter that the options name.
    pub fn drafted(&self, open: &dyn Fn(&str) -> Result<Package>) -> Result<Drafted> {
        let pools = &self.built.network.pools;
        let reads_source = pools.iter().any(|pool| matches!(pool, Pool::Source { .. }));
        let alone = |drafting| self.planned(self.built.clone(), drafting, None);
        match &self.options.speculation {
            _ if self.built.embedder.is_some() => Ok(alone(Drafting::Off)),
            Speculation::Off => Ok(alone(Drafting::Off)),
            Speculation::Ngram | Speculation::Auto if reads_source => Ok(alone(Drafting::Off)),
            Speculation::Ngram => Ok(alone(Drafting::Ngram)),
            Speculation::Auto => Ok(self.best_on_disk(alone(Drafting::Ngram))),
            Speculation::Mtp => {
                let lacks = || LoadError::InvalidOption("it has none".into());
                let head = self.own_head().and_then(|head| self.with_head(head.ok_or_else(lacks)?));
                head.map_err(|cause| cannot_draft(&self.head_name(), cause))
            }
            Speculation::Model(name) => {
                let drafted = open(name).and_then(|package| self.with_named(name, package));
                drafted.map_err(|cause| cannot_draft(name, cause))
            }
        }
    }

    fn with_named(&self, name: &str, package: Package) -> Result<Drafted> {
        let (name, is_head) = (name.into(), Kind::of(package.config()).is_some());
        if is_head {
            return self.with_head(Drafter { name, package: Some(package), is_head });
        }
        let draft = build(&package, &LoadOptions { text_only: true, ..LoadOptions::default() })?;
        let drafter = Drafter { name, package: Some(package), is_head };
        Ok(self.planned(self.built.clone(), Drafting::Model(draft.network), Some(drafter)))
    }

    fn best_on_disk(&self, plain: Drafted) -> Drafted {
        let Ok(plain_plan) = &plain.plan else { return plain };
        let useful = self.options.max_context.unwrap_or(USEFUL_CONTEXT);
        let fitting = |drafter| {
            let drafted = self.with_head(drafter)?;
            match &drafted.plan {
                Ok(plan) if plan.limits.context >= useful.min(plain_plan.limits.context) => {
                    Ok(drafted)
                }
                Ok(_) | Err(LoadError::DoesNotFit { .. }) => {
                    Err(LoadError::InvalidOption("there is too little memory for it".into()))
                }
                Err(cause) => Err(cause.clone()),
            }
        };
        let published = published_for(self.name, self.package.config()).into_iter().map(|name| {
            let package = open_on_disk(&kiln_models::hub(), &name).transpose().map_err(Into::into);
            let drafter = |it| Drafter { name: name.clone(), package: Some(it), is_head: true };
            (package.map(|package| package.map(drafter)), name.clone())
        });
        let mut skipped = Vec::new();
        for (found, name) in [(self.own_head(), self.head_name())].into_iter().chain(published) {
            match found.and_then(|drafter| drafter.map(fitting).transpose()) {
                Ok(Some(drafted)) => return drafted,
                Ok(None) => {}
                Err(cause) => skipped.push(format!("not drafting with {name}: {cause}")),
            }
        }
        Drafted { skipped, ..plain }
    }

    fn own_head(&self) -> Result<Option<Drafter>> {
        let package = match MtpHead::of(self.package)? {
            MtpHead::Inside => None,
            MtpHead::Beside(side_file) => Some(*side_file),
            MtpHead::Dropped(key) => {
                return Err(LoadError::InvalidOption(format!(
                    "`{key}` announces it, but its tensors are not in the weight files"
                )));
            }
            MtpHead::None => return Ok(None),
        };
        Ok(Some(Drafter { name: "its MTP head".into(), package, is_head: true }))
    }

    fn head_name(&self) -> String {
        format!("the MTP head of {}", self.name)
    }

    fn with_head(&self, drafter: Drafter) -> Result<Drafted> {
        let built = drafter.join(self.package, self.built.clone(), self.options)?;
        let with_lookup = self.options.speculation == Speculation::Auto;
        Ok(self.planned(built, Drafting::Head { with_lookup }, Some(drafter)))
    }

    fn planned(&self, built: Built, drafting: Drafting, drafter: Option<Drafter>) -> Drafted {
        let (options, workload) = (self.options.clone(), self.workload);
        let blueprint = Blueprint { built, drafting, options, workload };
        let plan = blueprint.plan(self.host, (self.beside)());
        Drafted { blueprint, plan, drafter, skipped: Vec::new() }
    }
}

impl Drafter {
    /// The model, which was built from that package, with this as its head if it is one.
    pub fn join(&self, package: &Package, built: Built, options: &LoadOptions) -> Result<Built> {
        if !self.is_head {
            return Ok(built);
        }
        let (max_context, text_only) = (options.max_context, built.vision.is_err());
        let options = kiln_models::Options { max_context, text_only };
        let holder = self.package.as_ref().unwrap_or(package);
        let joined = kiln_models::build_with_drafter(package, &options, holder)?;
        Ok(Built { vision: built.vision.and(joined.vision), ..joined })
    }

    /// Refuses a draft model whose tokens are not the model's.
    pub fn check_tokens(&self, own: &Tokenizer) -> Result<()> {
        let Some(package) = self.package.as_ref().filter(|_| !self.is_head) else { return Ok(()) };
        let theirs =
            tokenizer(package, &|_| {}).map_err(|cause| cannot_draft(&self.name, cause))?;
        let mut tokens = 0..own.vocab_size().max(theirs.vocab_size()) as u32;
        if tokens.any(|token| theirs.token_bytes(token) != own.token_bytes(token)) {
            let cause =
                "its vocabulary is not the model's; choose a smaller model of the same family";
            return Err(cannot_draft(&self.name, cause));
        }
        Ok(())
    }
}

fn cannot_draft(name: &str, cause: impl std::fmt::Display) -> LoadError {
    LoadError::InvalidOption(format!("cannot draft with {name}: {cause}"))
}
