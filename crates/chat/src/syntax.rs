//! The ways in which model families write thinking and tool calls.

/// The text around a model's thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ThinkingMarkers {
    pub open: &'static str,
    pub close: &'static str,
}

impl ThinkingMarkers {
    /// The markers that a template's source uses.
    pub fn find(source: &str) -> Option<Self> {
        if source.contains(harmony::CHANNEL) && source.contains(harmony::MESSAGE) {
            return Some(harmony::THINKING);
        }
        [("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"), ("<think>", "</think>")]
            .into_iter()
            .find(|(open, close)| source.contains(open) || source.contains(close))
            .map(|(open, close)| Self { open, close })
    }
}

/// Hermes' tags, which Qwen's XML and GLM use too.
pub(crate) mod tags {
    pub const CALL: &str = "<tool_call>";
    pub const CALL_END: &str = "</tool_call>";
}

pub(crate) mod xml {
    pub const FUNCTION: &str = "<function=";
    pub const FUNCTION_END: &str = "</function>";
    pub const PARAMETER: &str = "<parameter=";
    pub const PARAMETER_END: &str = "</parameter>";
}

pub(crate) mod glm {
    pub const KEY: &str = "<arg_key>";
    pub const KEY_END: &str = "</arg_key>";
    pub const VALUE: &str = "<arg_value>";
    pub const VALUE_END: &str = "</arg_value>";
}

pub(crate) mod llama {
    pub const CALL: &str = "<|python_tag|>";
}

pub(crate) mod mistral {
    pub const CALLS: &str = "[TOOL_CALLS]";
    pub const ID: &str = "[CALL_ID]";
    pub const ARGUMENTS: &str = "[ARGS]";
}

pub(crate) mod gemma {
    pub const CALL: &str = "<|tool_call>";
    pub const CALL_END: &str = "<tool_call|>";
    pub const QUOTE: &str = "<|\"|>";
}

pub(crate) mod deepseek {
    pub const CALLS: &str = "<｜tool▁calls▁begin｜>";
    pub const CALLS_END: &str = "<｜tool▁calls▁end｜>";
    pub const CALL: &str = "<｜tool▁call▁begin｜>";
    pub const CALL_END: &str = "<｜tool▁call▁end｜>";
    pub const SEPARATOR: &str = "<｜tool▁sep｜>";
}

pub(crate) mod python {
    pub const CALLS: &str = "<|tool_call_start|>";
    pub const CALLS_END: &str = "<|tool_call_end|>";
}

/// gpt-oss's messages, each with a header that names a channel and perhaps a recipient.
pub(crate) mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const CALL: &str = "<|call|>";
    pub const RETURN: &str = "<|return|>";
    pub const NEXT_MESSAGE: &str = "<|start|>assistant";
    pub const ANSWER: &str = "<|channel|>final<|message|>";
    pub const THINKING: super::ThinkingMarkers =
        super::ThinkingMarkers { open: "<|channel|>analysis<|message|>", close: END };
}

/// How a model writes a call. Variants of one family share a parser and differ in their grammar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallSyntax {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`
    Hermes,
    /// `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`
    QwenXml,
    /// `{"name": …, "parameters": …}`, as the whole reply.
    Llama,
    /// `[TOOL_CALLS][{"name": …, "arguments": …}]`
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{…}`, in some models with `[CALL_ID]id` after the name.
    Mistral { ids: bool },
    /// `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`
    Gemma,
    /// `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`
    Glm { line_breaks: bool },
    /// `name<｜tool▁sep｜>{…}` between markers; before V3.1 the JSON is in a code fence.
    DeepSeek { fenced: bool },
    /// `<|tool_call_start|>[name(key="value")]<|tool_call_end|>`
    Python,
    /// `<|channel|>commentary to=functions.name<|message|>{…}`
    Harmony,
}

impl CallSyntax {
    /// The syntax in which a template has rendered a call of the tool `name`.
    pub fn recognise(rendered: &str, name: &str) -> Option<Self> {
        let object = format!("{{\"name\":\"{name}\"");
        let separator = deepseek::SEPARATOR;
        let line_breaks = rendered.contains(&format!("{name}\n"));
        let signs = [
            (format!("to=functions.{name}"), Self::Harmony),
            (format!("{}{}{name}>", tags::CALL, xml::FUNCTION), Self::QwenXml),
            (format!("{}{name}{}", tags::CALL, glm::KEY), Self::Glm { line_breaks }),
            (format!("{}{object}", tags::CALL), Self::Hermes),
            (format!("{}call:{name}{{", gemma::CALL), Self::Gemma),
            (format!("{}[{object}", mistral::CALLS), Self::MistralList),
            (format!("{name}{}", mistral::ID), Self::Mistral { ids: true }),
            (format!("{name}{}", mistral::ARGUMENTS), Self::Mistral { ids: false }),
            (format!("{separator}{name}```"), Self::DeepSeek { fenced: true }),
            (format!("{name}{separator}"), Self::DeepSeek { fenced: false }),
            (format!("{}[{name}(", python::CALLS), Self::Python),
            (format!("{object},\"parameters\""), Self::Llama),
        ];
        let compact: String = rendered.split_whitespace().collect();
        signs.into_iter().find(|(sign, _)| compact.contains(sign)).map(|(_, syntax)| syntax)
    }

    /// The marker before a call, or before a group of calls.
    pub fn opening(self) -> &'static str {
        self.markers()[0]
    }

    /// Every marker that the parser has to see, the opening one first.
    pub fn markers(self) -> &'static [&'static str] {
        use {deepseek as d, harmony as h, tags as t};
        match self {
            Self::Hermes => &[t::CALL, t::CALL_END],
            Self::QwenXml => &[t::CALL, t::CALL_END, xml::FUNCTION_END, xml::PARAMETER_END],
            Self::Llama => &[llama::CALL],
            Self::MistralList | Self::Mistral { .. } => {
                &[mistral::CALLS, mistral::ID, mistral::ARGUMENTS]
            }
            Self::Gemma => &[gemma::CALL, gemma::CALL_END, gemma::QUOTE],
            Self::Glm { .. } => {
                &[t::CALL, t::CALL_END, glm::KEY, glm::KEY_END, glm::VALUE, glm::VALUE_END]
            }
            Self::DeepSeek { .. } => &[d::CALLS, d::CALLS_END, d::CALL, d::CALL_END, d::SEPARATOR],
            Self::Python => &[python::CALLS, python::CALLS_END],
            Self::Harmony => {
                &[h::CHANNEL, h::START, h::CONSTRAIN, h::MESSAGE, h::END, h::CALL, h::RETURN]
            }
        }
    }

    /// The token with which a model waits for results, where that is not its usual end token.
    pub fn end_token(self) -> Option<&'static str> {
        match self {
            Self::Llama => Some("<|eom_id|>"),
            Self::Gemma => Some("<|tool_response>"),
            Self::Glm { .. } => Some("<|observation|>"),
            Self::Harmony => Some(harmony::CALL),
            _ => None,
        }
    }
}
