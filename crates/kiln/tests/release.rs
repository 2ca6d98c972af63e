//! A program written against release 0.1.0, which names each of its public items with its type.
//! It must go on compiling unchanged. What a later release adds goes into a file of its own.

#![allow(dead_code, reason = "most of it only has to compile")]

// With this in scope, `next` and `map` would be ambiguous on an iterator that is also a stream.
#[allow(unused_imports)]
use futures_util::StreamExt;
use kiln::{
    ChatOptions, Device, Error, Event, FinishReason, GenerateOptions, Generation, InvalidSampling,
    KvCache, Language, LoadOptions, MemoryPlan, Message, Model, ModelInfo, Occupancy, OutputFormat,
    Part, Progress, Prompt, PromptEnd, Result, Role, Sampling, ScoredToken, Segment, Speculation,
    SpeechEvent, Stats, Timestamps, Tool, ToolCall, ToolChoice, TranscribeOptions, Transcript,
    Transcription, Update, Usage, Word,
};
use serde_json::{Map, Value};
use std::fmt::{Debug, Display};
use std::fs::File;
use std::str::FromStr;
use std::sync::Arc;

#[test]
fn a_released_program_runs() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    kiln_models::fixtures::Fixture::named("qwen3").write(folder.path());
    let mut load = LoadOptions::default();
    (load.device, load.threads, load.max_sequences) = ("cpu".parse()?, Some(1), 2);
    let model = Model::load(folder.path().to_str().unwrap(), &load)?;
    let mut options = model.default_options();
    (options.sampling, options.max_tokens, options.ignore_end_tokens) =
        (Sampling::greedy(), Some(4), true);

    let mut reply = model.chat(&[Message::user("Hello")], &ChatOptions::default(), &options)?;
    assert!(matches!(reply.next().unwrap()?.event, Event::Started(_)));
    let events = reply.map(|update| Ok(update?.event)).collect::<Result<Vec<_>>>()?;
    let Some(Event::Finished(FinishReason::Length, usage)) = events.last() else {
        panic!("{events:?}")
    };
    assert_eq!((usage.output_tokens, model.stats().generated_tokens), (4, 4));

    load.max_memory = Some(1);
    for name in [folder.path().to_str().unwrap(), "no such model"] {
        assert!(matches!(Model::load(name, &load), Err(Error::Load(_))));
    }
    model.shut_down();
    assert!(matches!(model.health(), Err(Error::Stopped(_))));
    Ok(())
}

/// Each type has at least these traits.
macro_rules! have {
    ($bounds:tt: $($type:ty),+) => { $(have!(@one $bounds $type);)+ };
    (@one [$($bounds:tt)+] $type:ty) => {
        const _: () = {
            const fn check<T: $($bounds)+ + Send + Sync + Unpin + 'static>() {}
            check::<$type>();
        };
    };
}

have!([Clone + Debug]: LoadOptions, Model, ModelInfo, Progress, TranscribeOptions);
have!([Clone + Debug + PartialEq]: ChatOptions, Event, GenerateOptions, Message, OutputFormat, Sampling,
    ScoredToken, Segment, SpeechEvent, Tool, Transcript, Update, Word);
have!([Clone + Debug + Eq]: FinishReason, MemoryPlan, Part, Prompt, Speculation, ToolCall, ToolChoice);
have!([Copy + Debug + Eq]: Device, KvCache, Language, Occupancy, PromptEnd, Role, Stats, Timestamps, Usage);
have!([Default]: ChatOptions, Device, GenerateOptions, KvCache, LoadOptions, Occupancy, PromptEnd, Sampling,
    Segment, Speculation, Stats, Timestamps, ToolChoice, TranscribeOptions, Transcript, Usage);
have!([Clone + Eq + std::error::Error]: Error, InvalidSampling);
have!([Display]: KvCache, MemoryPlan);
have!([FromStr<Err = Error>]: Device, KvCache);
have!([Debug + Iterator<Item = Result<SpeechEvent>>]: Transcription);

fn functions() {
    type Reporter = dyn Fn(Progress) + Sync;
    type Format = Option<OutputFormat>;
    let _: fn(&str, &LoadOptions) -> Result<Model> = Model::load;
    let _: fn(&str, &LoadOptions, &Reporter) -> Result<Model> =
        |name, options, progress| Model::load_with_progress(name, options, progress);
    let _: fn(&Model) -> &ModelInfo = Model::info;
    let _: fn(&Model) -> &MemoryPlan = Model::memory_plan;
    let _: fn(&Model) -> Stats = Model::stats;
    let _: fn(&Model, &str, bool) -> Result<Vec<u32>> = Model::tokenize;
    let _: fn(&Model, &[u32]) -> Result<String> = Model::detokenize;
    let _: fn(&Model, u32) -> &[u8] = Model::token_bytes;
    let _: fn(&Model, u32) -> String = Model::token_text;
    let _: fn(&Model, &[Prompt], Format, &GenerateOptions) -> Result<Generation> = Model::complete;
    let _: fn(&Model, &[Message], &ChatOptions) -> Result<Vec<u32>> = Model::chat_tokens;
    let _: fn(&Model, File, &TranscribeOptions) -> Result<Transcription> = Model::transcribe;
    let _: fn(&MemoryPlan) -> Option<String> = MemoryPlan::shortfall;
    let _: fn(&Sampling) -> Result<(), InvalidSampling> = Sampling::validate;
    let _: fn(&Transcription) -> f64 = Transcription::seconds;
    let _: fn(Transcription) -> Result<Transcript> = Transcription::finish;
    let _: [fn(&Transcript) -> String; _] =
        [Transcript::text, Transcript::to_srt, Transcript::to_vtt, Transcript::to_json];
    let _: [fn(String) -> Message; _] = [Message::system, Message::user, Message::assistant];
    let _: fn(Role, Vec<Part>) -> Message = Message::new;
    let _: Message = Message::tool_result("id", "text").with_image(vec![0u8]);
    let _: (Tool, ToolCall) =
        (Tool::new("name", "", Value::Null), ToolCall::new("id", "name", "{}"));
}

fn tasks(mut generation: Generation, mut transcription: Transcription) {
    let _: Box<dyn Future<Output = ()> + Send> = Box::new(async move {
        let _: Option<Result<Update>> = generation.next_update().await;
        let _: Option<Result<SpeechEvent>> = transcription.next_event().await;
    });
}

fn variants(text: fn() -> String, usage: Usage, token: fn() -> ScoredToken) {
    use Event::*;
    let _ = [Device::Auto, Device::Gpu, Device::Cpu, Device::Reference];
    let _ = [Error::Load(text()), Error::Busy, Error::Failed(text()), Error::Stopped(text())];
    let _ = [Started(usage), PromptLogprobs(vec![token()]), Logprobs(token()), Thinking(text())];
    let _ = [Text(text()), ToolCallStart(text()), ToolCallArguments(text()), ToolCallEnd];
    let _ = [FinishReason::EndOfTurn, FinishReason::ToolCalls, FinishReason::StopString(text())];
    let _ = [
        OutputFormat::JsonObject,
        OutputFormat::JsonSchema(Value::Null),
        OutputFormat::Regex(text()),
        OutputFormat::Choice(vec![text()]),
        OutputFormat::Lark(text()),
    ];
    let _ = [Part::Text(text()), Part::Image(Arc::from([0u8]))];
    let _ = [Prompt::Text(text()), Prompt::Tokens(vec![0u32])];
    let _ = [PromptEnd::NewTurn, PromptEnd::Continue, PromptEnd::Closed];
    let _ = [Role::System, Role::Developer, Role::User, Role::Assistant, Role::Tool];
    let _ = [Speculation::Off, Speculation::Ngram, Speculation::Model(text())];
    let _ = [
        SpeechEvent::Segment(Segment::default()),
        SpeechEvent::Progress(0f64),
        SpeechEvent::Finished(Transcript::default()),
    ];
    let _ = [Timestamps::Coarse, Timestamps::Segments, Timestamps::Words];
    let _ = [ToolChoice::Auto, ToolChoice::None, ToolChoice::Required, ToolChoice::Named(text())];
}

fn variants_with_fields(error: Error, progress: Progress) {
    match error {
        Error::InvalidRequest { field, reason, .. } => {
            _ = (field as &'static str, reason as String)
        }
        Error::PromptTooLong { tokens, limit, .. } => _ = [tokens, limit, 0usize],
        _ => {}
    }
    match progress {
        Progress::Planned(plan) => memory_plan(plan),
        Progress::Downloading { done, total, .. }
        | Progress::Compiling { done, total, .. }
        | Progress::Reading { done, total, .. } => _ = [done, total, 0u64],
        _ => {}
    }
}

/// These two can be written out in full, so they can gain no field.
fn frozen(count: usize, total: u64) -> Stats {
    let pages = Occupancy { used: count, cached: count, total: count };
    Stats {
        running: count,
        waiting: count,
        pages,
        slots: pages,
        prompt_tokens: total,
        cached_tokens: total,
        generated_tokens: total,
        drafted_tokens: total,
        accepted_tokens: total,
        preemptions: total,
        steps: total,
        encoder_steps: total,
    }
}

fn load_options(it: LoadOptions) {
    let _: Device = it.device;
    let _: [Option<usize>; _] = [it.threads, it.max_context, it.prefill_tokens];
    let _: usize = it.max_sequences;
    let _: Option<u64> = it.max_memory;
    let _: u64 = it.reserved_memory;
    let _: fn(u64) -> u64 = it.reserved_under;
    let _: KvCache = it.kv_cache;
    let _: Speculation = it.speculation;
    let _: bool = it.text_only;
    let _: Vec<String> = it.disabled_kernels;
}

fn generate_options(it: GenerateOptions) {
    let _: Sampling = it.sampling;
    let _: Option<u64> = it.seed;
    let _: [usize; _] = [it.choices, it.min_tokens];
    let _: [Option<usize>; _] = [it.max_tokens, it.logprobs, it.prompt_logprobs];
    let _: Vec<String> = it.stop;
    let _: Vec<u32> = it.stop_tokens;
    let _: bool = it.ignore_end_tokens;
}

fn sampling(it: Sampling) {
    let _: Vec<(u32, f32)> = it.logit_bias;
    let _: Vec<u32> = it.dry_sequence_breaker_ids;
    let _: u32 = it.mirostat_mode;
    let _: bool = it.temperature_last;
    let _: [usize; _] = [it.dry_allowed_length, it.dry_range, it.no_repeat_ngram_size, it.top_k];
    let _: [f32; _] = [it.dry_multiplier, it.dry_base, it.repetition_penalty];
    let _: [f32; _] = [it.frequency_penalty, it.presence_penalty, it.temperature];
    let _: [f32; _] = [it.dynatemp_min, it.dynatemp_max, it.dynatemp_exponent];
    let _: [f32; _] = [it.nsigma, it.top_p, it.top_a, it.min_p, it.tfs, it.skew];
    let _: [f32; _] = [it.eta_cutoff, it.epsilon_cutoff, it.typical_p];
    let _: [f32; _] = [it.smoothing_factor, it.smoothing_curve, it.xtc_threshold];
    let _: [f32; _] = [it.xtc_probability, it.mirostat_tau, it.mirostat_eta];
}

fn invalid_sampling(it: InvalidSampling) {
    let _: &'static str = it.field;
    let _: String = it.expected.to_string();
}

fn chat_options(it: ChatOptions) {
    let _: Vec<Tool> = it.tools;
    let _: ToolChoice = it.tool_choice;
    let _: bool = it.single_tool_call;
    let _: Option<OutputFormat> = it.format;
    let _: Option<bool> = it.thinking;
    let _: Option<String> = it.reasoning_effort;
    let _: Option<usize> = it.thinking_budget;
    let _: Map<String, Value> = it.template_kwargs;
    let _: PromptEnd = it.prompt_end;
}

fn message(it: Message) {
    let _: Role = it.role;
    let _: Vec<Part> = it.parts;
    let _: [Option<String>; _] = [it.reasoning, it.tool_call_id, it.name];
    let _: Vec<ToolCall> = it.tool_calls;
}

fn tool(it: Tool) {
    let _: [String; _] = [it.name, it.description];
    let _: Value = it.parameters;
    let _: bool = it.strict;
}

fn tool_call(it: ToolCall) {
    let _: [String; _] = [it.id, it.name, it.arguments];
}

fn model_info(it: ModelInfo) {
    let _: [String; _] = [it.name, it.family, it.device];
    let _: [usize; _] = [it.context_length, it.vocabulary];
    let _: [bool; _] = [it.chats, it.takes_images, it.transcribes];
}

fn memory_plan(it: MemoryPlan) {
    let _: [u64; _] = [it.total_bytes, it.weight_bytes, it.cache_bytes, it.kv_bytes_per_token];
    let _: [usize; _] = [it.context_length, it.sequences];
}

fn update(it: Update) {
    let _: usize = it.choice;
    let _: Event = it.event;
}

fn usage(it: Usage) {
    let _: [usize; _] = [it.prompt_tokens, it.cached_tokens, it.output_tokens, it.thinking_tokens];
}

fn scored_token(it: ScoredToken) {
    let _: u32 = it.id;
    let _: Option<f32> = it.logprob;
    let _: Vec<(u32, f32)> = it.top;
}

fn transcribe_options(it: TranscribeOptions) {
    let _: [Option<String>; _] = [it.language, it.prompt];
    let _: bool = it.translate;
    let _: Timestamps = it.timestamps;
    let _: f32 = it.temperature;
    let _: Option<usize> = it.max_tokens;
}

fn transcript(it: Transcript) {
    let _: Vec<Segment> = it.segments;
    let _: Option<Language> = it.language;
    let _: bool = it.translated;
    let _: f64 = it.seconds;
    let _: Usage = it.usage;
}

fn segment(it: Segment) {
    let _: [f64; _] = [it.start, it.end, it.window_start];
    let _: String = it.text;
    let _: Vec<Word> = it.words;
    let _: Vec<ScoredToken> = it.tokens;
    let _: [f32; _] =
        [it.temperature, it.average_logprob, it.compression_ratio, it.no_speech_probability];
}

fn word(it: Word) {
    let _: [f64; _] = [it.start, it.end];
    let _: String = it.text;
}

fn language(it: Language) {
    let _: [&'static str; _] = [it.code, it.name];
}
