use crate::{Config, Result};
use kiln_program::TokenId;

/// How the model's authors want it sampled. `None` leaves the choice to the caller.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// Those of config.json and of generation_config.json.
    pub end_tokens: Vec<TokenId>,
    /// 0 if sampling is switched off.
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

impl Generation {
    pub(crate) fn read(model: &Config, generation: &Config) -> Result<Self> {
        let mut end_tokens = Vec::new();
        for config in [generation, model, &model.section("text_config")?] {
            let ids: Vec<f64> = config.optional("eos_token_id")?.unwrap_or_default();
            // A negative id is how some configs say that there is none.
            for token in ids.into_iter().filter(|&id| id >= 0.0).map(|id| TokenId(id as u32)) {
                if !end_tokens.contains(&token) {
                    end_tokens.push(token);
                }
            }
        }
        let greedy = generation.optional("do_sample")? == Some(false);
        Ok(Self {
            end_tokens,
            temperature: if greedy { Some(0.0) } else { generation.optional("temperature")? },
            // -1 is a common spelling of no limit, which the cast turns into 0.
            top_k: generation.optional::<f64>("top_k")?.map(|top_k| top_k as usize),
            top_p: generation.optional("top_p")?,
            min_p: generation.optional("min_p")?,
            repetition_penalty: generation.optional("repetition_penalty")?,
            presence_penalty: generation.optional("presence_penalty")?,
            frequency_penalty: generation.optional("frequency_penalty")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joins_the_end_tokens_of_both_files() {
        let parse = |text| Config::parse("config.json".as_ref(), text).unwrap();
        let model = parse(r#"{"eos_token_id": 7, "text_config": {"eos_token_id": [1, -1]}}"#);
        let settings = parse(r#"{"eos_token_id": [9, 7], "do_sample": false, "temperature": 0.6}"#);
        let generation = Generation::read(&model, &settings).unwrap();
        assert_eq!(generation.end_tokens, [9, 7, 1].map(TokenId));
        assert_eq!((generation.temperature, generation.top_p), (Some(0.0), None));
    }
}
