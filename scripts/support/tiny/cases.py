"""A tiny config for each family and for each of its variants. The sizes depend on a seed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal

Config = dict[str, Any]
VOCABULARY = 320


@dataclass
class Case:
    architecture: str
    config: Config
    # "resaved" keeps the config that transformers writes today, as fine-tunes do.
    # "fused" has one tensor for all experts, and "mxfp4" has gpt-oss's blocks.
    layout: Literal["published", "resaved", "fused", "mxfp4"] = "published"
    # What mlx-lm needs changed to compute the same model as transformers.
    for_mlx: Config = field(default_factory=dict)


CASES: dict[str, Callable[[Random], Case]] = {}


def case(make: Callable[[Random], Case]) -> Callable[[Random], Case]:
    CASES[make.__name__] = make
    return make


def draw(name: str, seed: int) -> Case:
    return CASES[name](Random(f"{name} {seed}"))


def decoder(r: Random, model_type: str, without: str = "", **fields: Any) -> Config:
    """The fields of every decoder, none at its default. `without` lists those to leave out."""
    config = {
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": r.choice([64, 128]),
        "intermediate_size": r.choice([128, 192]),
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": r.choice([1, 2]),
        "head_dim": r.choice([32, 64]),
        "rms_norm_eps": 1e-4,
        "rope_theta": r.choice([700.0, 3000.0]),
        "max_position_embeddings": 4096,
        "tie_word_embeddings": r.choice([True, False]),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    } | fields
    return {key: value for key, value in config.items() if key not in without.split()}


def window(r: Random) -> int:
    return r.randint(17, 30)


def yarn(**fields: Any) -> Config:
    return {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128} | fields


def wrapper(model_type: str, text: Config, vision: Config, **fields: Any) -> Config:
    tied = text.get("tie_word_embeddings", True)
    parts = {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}
    return {"model_type": model_type} | parts | fields


@case
def llama(r: Random) -> Case:
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = decoder(r, "llama", num_key_value_heads=2, rope_scaling=scaling)
    return Case("LlamaForCausalLM", config | {"tie_word_embeddings": True})


@case
def llama_biased(r: Random) -> Case:
    config = decoder(r, "llama", "head_dim num_key_value_heads", hidden_size=128)
    config |= {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
    config["rope_scaling"] = {"type": "linear", "factor": 4.0}
    return Case("LlamaForCausalLM", config, "resaved")


@case
def mistral(r: Random) -> Case:
    config = decoder(r, "mistral", sliding_window=window(r))
    return Case("MistralForCausalLM", config, for_mlx={"sliding_window": None})


@case
def qwen2(r: Random) -> Case:
    config = decoder(r, "qwen2", "head_dim", hidden_size=128, sliding_window=window(r))
    return Case("Qwen2ForCausalLM", config | {"use_sliding_window": False})


@case
def qwen3(r: Random) -> Case:
    return Case("Qwen3ForCausalLM", decoder(r, "qwen3", rope_scaling=yarn()))


@case
def qwen3_windowed(r: Random) -> Case:
    config = decoder(r, "qwen3", sliding_window=window(r), max_window_layers=1)
    config["use_sliding_window"] = True
    return Case("Qwen3ForCausalLM", config, for_mlx={"use_sliding_window": False})


def qwen_experts(r: Random) -> Config:
    counts = {"num_experts": r.choice([6, 8]), "num_experts_per_tok": r.choice([2, 3])}
    return counts | {"moe_intermediate_size": 64}


@case
def qwen3_moe(r: Random) -> Case:
    config = decoder(r, "qwen3_moe", **qwen_experts(r), num_hidden_layers=3)
    config |= {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [1]}
    return Case("Qwen3MoeForCausalLM", config)


def delta_net(r: Random) -> Config:
    return {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "head_dim": 64,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": r.choice([4, 6]),
        "linear_key_head_dim": r.choice([32, 64]),
        "linear_value_head_dim": r.choice([32, 64]),
    }


@case
def qwen3_next(r: Random) -> Case:
    config = decoder(r, "qwen3_next", **delta_net(r), **qwen_experts(r))
    config |= {"partial_rotary_factor": 0.25, "shared_expert_intermediate_size": 128}
    config |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    return Case("Qwen3NextForCausalLM", config)


def qwen3_5_decoder(r: Random, model_type: str, **fields: Any) -> Config:
    config = decoder(r, model_type, **delta_net(r), **fields)
    rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    rope |= {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    return config | {"rope_parameters": rope}


@case
def qwen3_5(r: Random) -> Case:
    config = qwen3_5_decoder(r, "qwen3_5_text")
    return Case("Qwen3_5ForCausalLM", config, "resaved")


@case
def qwen3_5_moe(r: Random) -> Case:
    text = qwen3_5_decoder(r, "qwen3_5_moe_text", **qwen_experts(r))
    text["shared_expert_intermediate_size"] = 128
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    vision |= {"patch_size": 4, "num_position_embeddings": 16}
    vision["out_hidden_size"] = text["hidden_size"]
    config = wrapper("qwen3_5_moe", text, vision)
    return Case("Qwen3_5MoeForConditionalGeneration", config, "fused")


@case
def gemma3(r: Random) -> Case:
    # mlx-lm rounds the root of the width to bfloat16, which leaves that of 64 exact.
    config = decoder(r, "gemma3_text", "tie_word_embeddings", hidden_size=64, num_hidden_layers=3)
    config |= {"sliding_window": window(r), "sliding_window_pattern": 2}
    config |= {"rope_local_base_freq": 200.0, "query_pre_attn_scalar": 48}
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return Case("Gemma3ForCausalLM", config)


@case
def gemma3_resaved(r: Random) -> Case:
    return replace(gemma3(r), layout="resaved")


@case
def gemma3_multimodal(r: Random) -> Case:
    """As published, the text model's config leaves out all that has its default."""
    text = {"model_type": "gemma3_text", "vocab_size": VOCABULARY, "hidden_size": 64}
    text |= {"intermediate_size": 64, "num_hidden_layers": 6, "sliding_window": window(r)}
    text |= {"head_dim": 32, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"model_type": "siglip_vision_model", "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vision_use_head": False}
    vision |= {"image_size": 8, "patch_size": 4}
    config = wrapper("gemma3", text, vision, mm_tokens_per_image=4, eos_token_id=[2])
    return Case("Gemma3ForConditionalGeneration", config, for_mlx={"vocab_size": VOCABULARY})


def gemma4_case(r: Random, **fields: Any) -> Case:
    text = decoder(r, "gemma4_text", head_dim=32, num_key_value_heads=2, num_hidden_layers=4)
    rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    text["rope_parameters"] = {
        "full_attention": rope | {"rope_theta": text.pop("rope_theta")},
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    }
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 64}
    text |= {"sliding_window": window(r), "final_logit_softcapping": 4.0}
    text |= {"tie_word_embeddings": True, "vocab_size_per_layer_input": VOCABULARY}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "patch_size": 4}
    vision["position_embedding_size"] = 64
    config = wrapper("gemma4", text | fields, vision, audio_config=None)
    return Case("Gemma4ForConditionalGeneration", config, for_mlx={"vocab_size": VOCABULARY})


@case
def gemma4(r: Random) -> Case:
    sharing = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    return gemma4_case(r, hidden_size_per_layer_input=64, **sharing)


@case
def gemma4_moe(r: Random) -> Case:
    fields = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    fields |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    fields |= {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
    return gemma4_case(r, moe_intermediate_size=64, **fields)


@case
def gemma4_resaved(r: Random) -> Case:
    return replace(gemma4_moe(r), layout="resaved")


@case
def gemma4_unified(r: Random) -> Case:
    text = gemma4_case(r, num_kv_shared_layers=0).config["text_config"]
    del text["vocab_size_per_layer_input"]
    text["model_type"] = "gemma4_unified_text"
    vision = {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 8, "output_proj_dims": 32}
    config = wrapper("gemma4_unified", text, vision, audio_config=None)
    for_mlx = {"vocab_size": VOCABULARY, "text_config": text | {"hidden_size_per_layer_input": 0}}
    return Case("Gemma4UnifiedForConditionalGeneration", config, for_mlx=for_mlx)


def latent_decoder(r: Random, model_type: str, **fields: Any) -> Config:
    latent = {"q_lora_rank": 64, "kv_lora_rank": r.choice([64, 128]), "qk_rope_head_dim": 32}
    latent |= {"qk_nope_head_dim": 64, "v_head_dim": r.choice([32, 64]), "num_key_value_heads": 4}
    experts = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_shared_experts": 2}
    experts |= {"moe_intermediate_size": 64, "first_k_dense_replace": 1, "moe_layer_freq": 1}
    config = decoder(r, model_type, "head_dim", rms_norm_eps=1e-6, tie_word_embeddings=False)
    return config | latent | experts | fields


def deepseek_yarn(strength: float) -> Config:
    return yarn(type="yarn", mscale=strength, mscale_all_dim=strength, beta_fast=32, beta_slow=1)


@case
def deepseek_v2(r: Random) -> Case:
    config = latent_decoder(r, "deepseek_v2", q_lora_rank=None, rope_scaling=deepseek_yarn(0.707))
    config |= {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    return Case("DeepseekV2ForCausalLM", config | {"routed_scaling_factor": 2.0})


@case
def deepseek_v3(r: Random) -> Case:
    config = latent_decoder(r, "deepseek_v3", rope_scaling=deepseek_yarn(1.0))
    config |= {"topk_method": "noaux_tc", "n_group": 4, "topk_group": 2, "norm_topk_prob": True}
    return Case("DeepseekV3ForCausalLM", config | {"routed_scaling_factor": 1.5})


@case
def glm4_moe_lite(r: Random) -> Case:
    config = latent_decoder(r, "glm4_moe_lite", n_group=1, topk_group=1, norm_topk_prob=True)
    return Case("Glm4MoeLiteForCausalLM", config | {"routed_scaling_factor": 1.8})


@case
def gpt_oss(r: Random) -> Case:
    config = decoder(r, "gpt_oss", sliding_window=window(r), tie_word_embeddings=False)
    config |= {"num_local_experts": 6, "num_experts_per_tok": 2}
    config["rope_scaling"] = yarn(truncate=False)
    return Case("GptOssForCausalLM", config, for_mlx={"rope_scaling": yarn(truncate=True)})


@case
def gpt_oss_mxfp4(r: Random) -> Case:
    return replace(gpt_oss(r), layout="mxfp4")


@case
def phi3(r: Random) -> Case:
    short, long = (sorted(round(r.uniform(1, top), 2) for _ in range(12)) for top in (2, 12))
    scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
    config = decoder(r, "phi3", "head_dim", hidden_size=128, sliding_window=window(r))
    config |= {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 256}
    # mlx-lm has no window here, and takes the long factors at every length.
    for_mlx = {"sliding_window": None, "rope_scaling": scaling | {"long_factor": short}}
    return Case("Phi3ForCausalLM", config | {"rope_scaling": scaling}, for_mlx=for_mlx)


@case
def lfm2(r: Random) -> Case:
    absent = "head_dim intermediate_size rms_norm_eps tie_word_embeddings"
    config = decoder(r, "lfm2", absent, hidden_size=128, block_dim=128, num_hidden_layers=3)
    config |= {"full_attn_idxs": [1], "norm_eps": 1e-4, "conv_L_cache": 3}
    config |= {"conv_bias": r.choice([True, False]), "block_ff_dim": 250, "block_multiple_of": 64}
    config |= {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0}
    return Case("Lfm2ForCausalLM", config)


@case
def lfm2_moe(r: Random) -> Case:
    config = decoder(r, "lfm2_moe", "head_dim rms_norm_eps", **qwen_experts(r), hidden_size=128)
    config |= {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
    config |= {"norm_eps": 1e-4, "conv_L_cache": 3, "conv_bias": False, "num_dense_layers": 1}
    config |= {"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.5}
    return Case("Lfm2MoeForCausalLM", config | {"tie_word_embeddings": True})


def by_layer_type(theta: float, **full: Any) -> Config:
    sliding = {"rope_type": "default", "rope_theta": 200.0}
    full |= {"rope_theta": theta, "partial_rotary_factor": 0.5}
    return {"full_attention": full, "sliding_attention": sliding}


@case
def lfm3(r: Random) -> Case:
    config = decoder(r, "lfm3", "rms_norm_eps", num_hidden_layers=3, sliding_window=window(r))
    config |= {"layer_types": ["conv", "full_attention", "sliding_attention"], "norm_eps": 1e-4}
    config["rope_parameters"] = by_layer_type(config.pop("rope_theta"), rope_type="proportional")
    return Case("Lfm3ForCausalLM", config | {"conv_L_cache": 7})


@case
def lfm3_plain(r: Random) -> Case:
    """Without its switches, and with the RoPE type that the published config names."""
    config: dict[str, Any] = lfm3(r).config
    config |= {"use_sandwich_norm": False, "use_attention_gate": False}
    config["rope_parameters"]["full_attention"]["rope_type"] = "default"
    return Case("Lfm3ForCausalLM", config)


@case
def laguna(r: Random) -> Case:
    config = decoder(r, "laguna", **qwen_experts(r), num_hidden_layers=3, sliding_window=window(r))
    config["rope_parameters"] = by_layer_type(config.pop("rope_theta"), **yarn(beta_fast=64.0))
    config |= {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
    config |= {"mlp_layer_types": ["dense", "sparse", "sparse"], "gating": "per-head"}
    config |= {"num_attention_heads_per_layer": [4, 6, 6], "moe_routed_scaling_factor": 2.5}
    config |= {"shared_expert_intermediate_size": 128, "moe_router_logit_softcapping": 3.0}
    return Case("LagunaForCausalLM", config)


@case
def mixtral(r: Random) -> Case:
    config = decoder(r, "mixtral", "head_dim", hidden_size=128, sliding_window=window(r))
    config |= {"num_local_experts": 6, "num_experts_per_tok": 2}
    return Case("MixtralForCausalLM", config, for_mlx={"sliding_window": None})


@case
def minimax_m2(r: Random) -> Case:
    config = decoder(r, "minimax_m2", num_local_experts=6, num_experts_per_tok=2, rotary_dim=16)
    return Case("MiniMaxM2ForCausalLM", config | {"shared_intermediate_size": 0})


@case
def glm4_moe(r: Random) -> Case:
    config = decoder(r, "glm4_moe", attention_bias=True, use_qk_norm=True, rope_scaling=None)
    config |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_shared_experts": 1}
    config |= {"moe_intermediate_size": 64, "first_k_dense_replace": 1, "norm_topk_prob": True}
    config |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
    config |= {"partial_rotary_factor": 0.5, "num_nextn_predict_layers": 0}
    return Case("Glm4MoeForCausalLM", config | {"tie_word_embeddings": False})


@case
def granite(r: Random) -> Case:
    config = decoder(r, "granite", "head_dim", hidden_size=128, attention_bias=False)
    config |= {"embedding_multiplier": 3.0, "attention_multiplier": 0.25, "mlp_bias": False}
    return Case("GraniteForCausalLM", config | {"residual_multiplier": 0.4, "logits_scaling": 1.5})


@case
def gemma2(r: Random) -> Case:
    config = decoder(r, "gemma2", "tie_word_embeddings", hidden_size=64, sliding_window=window(r))
    config |= {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
    config["query_pre_attn_scalar"] = 48
    # mlx-lm has no window here.
    return Case("Gemma2ForCausalLM", config, for_mlx={"sliding_window": 4096})


@case
def ministral3(r: Random) -> Case:
    config = decoder(r, "ministral3", max_position_embeddings=512)
    rope = yarn(original_max_position_embeddings=16, mscale=1.0, mscale_all_dim=1.0)
    rope |= {"rope_theta": config.pop("rope_theta"), "llama_4_scaling_beta": 0.1}
    return Case("Ministral3ForCausalLM", config | {"rope_parameters": rope})


@case
def mistral3(r: Random) -> Case:
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "head_dim": 32}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = wrapper("mistral3", ministral3(r).config, vision)
    return Case("Mistral3ForConditionalGeneration", config)


def mamba_sizes(r: Random) -> tuple[int, list[float]]:
    """A state's width, and limits to its time steps that some of them pass."""
    return r.choice([32, 48]), [0.2, 1.5]


@case
def nemotron_h(r: Random) -> Case:
    config = decoder(r, "nemotron_h", "rms_norm_eps", tie_word_embeddings=False)
    config |= {"hybrid_override_pattern": "ME*-ME", "num_hidden_layers": 6}
    config |= {"mamba_num_heads": 8, "mamba_head_dim": r.choice([16, 32]), "n_groups": 2}
    config["ssm_state_size"], config["time_step_limit"] = mamba_sizes(r)
    config |= {"conv_kernel": 4, "use_conv_bias": True, "layer_norm_epsilon": 1e-4}
    config |= dict.fromkeys(["attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"], False)
    config |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_shared_experts": 1}
    config |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128}
    config |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    return Case("NemotronHForCausalLM", config)


@case
def nemotron_h_latent(r: Random) -> Case:
    """With experts in a narrower space, as Nemotron 3 Super has, and with every bias."""
    config: Config = nemotron_h(r).config
    config |= {"hidden_size": 128, "moe_latent_size": 64, "n_group": 2}
    config |= dict.fromkeys(["mamba_proj_bias", "mlp_bias", "use_bias"], True)
    del config["time_step_limit"]
    return Case("NemotronHForCausalLM", config, "resaved")


@case
def granitemoehybrid(r: Random) -> Case:
    config: Config = granite(r).config
    config |= {"model_type": "granitemoehybrid", "num_hidden_layers": 3, "intermediate_size": 64}
    config |= {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}
    config |= {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_expand": 2, "mamba_n_groups": 1}
    config["mamba_d_state"], config["time_step_limit"] = mamba_sizes(r)
    config |= {"mamba_d_conv": 4, "mamba_conv_bias": True, "mamba_proj_bias": False}
    config |= {"num_local_experts": 6, "num_experts_per_tok": 2, "shared_intermediate_size": 128}
    return Case("GraniteMoeHybridForCausalLM", config)


@case
def granitemoehybrid_dense(r: Random) -> Case:
    config: Config = granitemoehybrid(r).config
    config |= {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 128}
    return Case("GraniteMoeHybridForCausalLM", config | {"position_embedding_type": "rope"})


def qwen4_decoder(r: Random, model_type: str, **fields: Any) -> Config:
    """Its indexer drops tokens past the 32nd. With so many heads, no two scores tie at zero."""
    config = qwen3_5_decoder(r, model_type, hc_count=r.choice([2, 4]), hc_lowrank=64, **fields)
    config |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    return config | {"indexer_budget": 32, "indexer_compress_ratio": 4}


@case
def qwen4(r: Random) -> Case:
    return Case("Qwen4ForCausalLM", qwen4_decoder(r, "qwen4_text"), "resaved")


def qwen4_mixture(r: Random, model_type: str, **fields: Any) -> Config:
    text = qwen4_decoder(r, f"{model_type}_text", **qwen_experts(r))
    text |= {"shared_expert_intermediate_size": 64, "output_gate_type": "sigmoid"} | fields
    vision = qwen3_5_moe(r).config["vision_config"] | {"out_hidden_size": text["hidden_size"]}
    return wrapper(model_type, text, vision)


@case
def qwen4_moe(r: Random) -> Case:
    config = qwen4_mixture(r, "qwen4_moe", indexer_compress_ratio=2)
    return Case("Qwen4MoeForConditionalGeneration", config, "fused")


@case
def qwen4_exp(r: Random) -> Case:
    ngrams: Config = {"ple_layer_ids": [1, 3], "ple_embed_dim": 256, "heads_per_ngram": 2}
    ngrams |= {"ngram_vocab_size_base": 100, "split_ngram_parts": 4}
    return Case("Qwen4ExpForConditionalGeneration", qwen4_mixture(r, "qwen4_exp", **ngrams))
