//! A model's tokens, as grammars see them.

use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use crate::Tokenizer;
use crate::tokenizer::Marker;

pub(crate) struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The model's count, which may differ from the tokenizer's.
    pub size: usize,
    pub end_tokens: Vec<u32>,
    /// The tokens that a grammar has to name, since no text matches them. Longest first.
    markers: Vec<Marker>,
    tags: Vec<Marker>,
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Vocabulary {
    /// An added tag that is neither special nor a reply's, such as Gemma's `<table>`, is text.
    pub fn new(
        tokenizer: &Tokenizer,
        size: usize,
        end_tokens: &[u32],
        is_reply_tag: fn(&str) -> bool,
    ) -> Self {
        let end_tokens = end_tokens.iter().copied().filter(|&id| (id as usize) < size).collect();
        let markers = (tokenizer.markers().iter())
            .filter(|marker| (marker.id as usize) < size)
            .filter(|marker| tokenizer.is_special(marker.id) || is_reply_tag(&marker.text));
        let (markers, factory): (Vec<_>, _) = (markers.cloned().collect(), OnceLock::new());
        let tags = markers.iter().filter(|it| !tokenizer.is_special(it.id)).cloned().collect();
        Self { tokenizer: tokenizer.clone(), size, end_tokens, markers, tags, factory }
    }

    /// The token past the model's last, which stands for all of its thinking.
    pub fn thought_token(&self) -> u32 {
        self.size as u32
    }

    /// The marker that `text` starts with, if the model can produce it.
    pub fn leading_marker(&self, text: &[u8]) -> Option<&Marker> {
        let markers =
            if matches!(text.first(), Some(b'<' | b'[')) { &self.markers[..] } else { &[] };
        markers.iter().find(|marker| text.starts_with(marker.text.as_bytes()))
    }

    /// The markers that are not special, which a model also writes as a part of any text.
    pub fn tags(&self) -> impl Iterator<Item = &Marker> {
        self.tags.iter()
    }

    /// Builds the trie on first use.
    pub fn factory(&self) -> Result<&ParserFactory, String> {
        self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(String::clone)
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let &first_end = self.end_tokens.first().ok_or("this model has no end token")?;
        // A leading 0xFF, which UTF-8 never has, marks the tokens that no text can match.
        let control = |text: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], text].concat();
        let mut words: Vec<Vec<u8>> = (0..self.thought_token())
            .map(|id| self.tokenizer.token_bytes(id))
            .map(|bytes| {
                if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) { &[] } else { bytes }.to_vec()
            })
            .collect();
        for id in self.markers.iter().map(|marker| marker.id).chain(self.end_tokens.iter().copied())
        {
            words[id as usize] = control(self.tokenizer.token_bytes(id));
        }
        words.push(control(b"<thought>"));

        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words);
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}
