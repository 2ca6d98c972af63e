//! A model in Ollama's store: a manifest whose layers name blobs.

use crate::error::AtPath;
use crate::{Config, Error, Result};
use serde::Deserialize;
use std::path::{Path, PathBuf};

/// Real ones take about a kilobyte.
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
pub(crate) struct Manifest {
    layers: Vec<Layer>,
    #[serde(skip)]
    blobs: PathBuf,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

impl Manifest {
    /// `None` unless the file lies at `manifests/HOST/OWNER/NAME/TAG`.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let manifests = path.ancestors().nth(4).filter(|folder| folder.ends_with("manifests"));
        let Some(manifests) = manifests else { return Ok(None) };
        if path.metadata().at(path)?.len() > MAX_MANIFEST_BYTES {
            return Ok(None);
        }
        let manifest: Self = serde_json::from_slice(&std::fs::read(path).at(path)?)
            .map_err(|cause| Error::file(path, format!("is no manifest of Ollama's: {cause}")))?;
        Ok(Some(Self { blobs: manifests.with_file_name("blobs"), ..manifest }))
    }

    /// The blob of a kind, such as `model` or `projector`.
    pub fn blob(&self, kind: &str) -> Option<PathBuf> {
        let layer =
            self.layers.iter().find(|layer| layer.media_type.rsplit('.').next() == Some(kind))?;
        Some(self.blobs.join(layer.digest.replace([':', '/'], "-")))
    }
}

/// Refuses the files that Ollama's own converter wrote, which llama.cpp cannot read either.
pub(super) fn refuse_own_layout<'a>(
    fields: &Config,
    mut tensors: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let architecture: String = fields.get("general.architecture")?;
    let is_own_key = |key: &&String| {
        let own = [".vision.", ".rope.global.", ".rope.local.", ".ssm.v_head_reordered"];
        own.iter().any(|part| key.starts_with(&format!("{architecture}{part}")))
    };
    let sign = if ["gptoss", "glm4moelite"].contains(&&*architecture) {
        format!("the architecture `{architecture}`")
    } else if let Some(key) = fields.fields().keys().find(is_own_key) {
        format!("the key `{key}`")
    } else if let Some(name) =
        tensors.find(|name| name.starts_with("v.") || name.starts_with("mtp."))
    {
        format!("the tensor `{name}`")
    } else if architecture == "gemma4" && fields.only("tokenizer.ggml.model", "gemma4").is_err() {
        "another tokenizer than Gemma 4's".into()
    } else {
        return Ok(());
    };
    let problem = format!(
        "is in Ollama's own layout (it has {sign}), which differs from llama.cpp's; \
         get this model as GGUF from Hugging Face"
    );
    Err(Error::file(fields.file(), problem))
}
