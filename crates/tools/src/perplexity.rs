//! Scores a text in consecutive windows.

use kiln::internal::Workload;
use kiln::{
    Error, Event, GenerateOptions, Host, LoadOptions, Progress, Prompt, Result, Speculation,
};

#[derive(Clone, Copy, Debug)]
pub struct Perplexity {
    pub perplexity: f64,
    /// Those that were predicted: all but the first of each window.
    pub tokens: usize,
    pub kv_bytes_per_token: u64,
}

/// `scored` gets the windows done and their total.
pub fn perplexity(
    name: &str,
    options: &LoadOptions,
    text: &str,
    window: usize,
    progress: &(dyn Fn(Progress) + Sync),
    scored: &dyn Fn(u64, u64),
) -> Result<Perplexity> {
    let mut options = options.clone();
    options.max_context.get_or_insert(window);
    options.speculation = Speculation::Off;
    let workload = Workload::uncached(1, 128);
    let model = Host::for_one_model(&options)?.load_for(name, &options, workload, progress)?;

    // A model that wants a start token gets one in each window.
    let (with_start, bare) = (model.tokenize("a", true)?, model.tokenize("a", false)?);
    let start: Vec<_> =
        with_start.into_iter().take_while(|token| bare.first() != Some(token)).collect();
    let tokens = model.tokenize(text, false)?;
    let windows = tokens.chunks(window.saturating_sub(start.len()).max(1));
    let mut scoring = GenerateOptions::default();
    (scoring.max_tokens, scoring.prompt_logprobs) = (Some(0), Some(0));
    let (mut surprise, mut count, total) = (0.0, 0, windows.len() as u64);
    for (done, window) in (0..).zip(windows) {
        scored(done, total);
        for update in
            model.complete(&[Prompt::Tokens([&start, window].concat())], None, &scoring)?
        {
            if let Event::PromptLogprobs(tokens) = update?.event {
                for logprob in tokens.iter().filter_map(|token| token.logprob) {
                    (surprise, count) = (surprise - f64::from(logprob), count + 1);
                }
            }
        }
    }
    if count == 0 {
        return Err(Error::Failed(
            "the text has fewer than two tokens, so nothing can be predicted".into(),
        ));
    }
    let kv_bytes_per_token = model.memory_plan().kv_bytes_per_token;
    Ok(Perplexity {
        perplexity: (surprise / count as f64).exp(),
        tokens: count,
        kv_bytes_per_token,
    })
}
