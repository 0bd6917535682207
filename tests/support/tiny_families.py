"""Builds a tiny model of any of transformers' types, by shrinking that type's default config."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from helpers import DEVICE
from tiny_models import VOCABULARY

# These are no causal LM types in transformers' table, but their language towers are.
MULTIMODAL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "mistral3")
MODEL_TYPES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL})
LAYERS = 4
_MOST_PARAMETERS = 30_000_000

# For each small size, the names under which configs have it. Equal widths let models share kernels.
_NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input
        encoder_hash_byte_group_vocab""",
    128: "ngram_vocab_size_base",
    96: """intermediate_size decoder_ffn_dim encoder_ffn_dim ffn_dim ffn_hidden_size dim_ff dff
        d_inner intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embed_dim embedding_size lru_width
        word_embed_proj_dim out_hidden_size attention_hidden_size hidden_size_global output_channels
        input_embedding_size output_embedding_size q_lora_rank kv_lora_rank o_lora_rank
        hidden_size_per_layer_input router_hidden_size ple_embed_dim hc_lowrank""",
    32: "qk_head_dim",
    16: """head_dim d_head dim_head attention_head_size kv_channels v_head_dim qk_rope_head_dim
        qk_nope_head_dim global_head_dim swa_head_dim index_head_dim linear_head_dim rotary_dim
        linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size""",
    8: "sliding_window attention_chunk_size attention_window_size sliding_window_size window_size",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth
        num_decoder_layers num_encoder_layers num_blocks num_layers_per_stack""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads num_experts_per_tok moe_topk
        moe_k num_experts_per_token linear_num_key_heads zero_expert_num conf_num_hidden_layers""",
    1: "n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups",
}
_FOURS = """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
    encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads index_n_heads
    swa_num_attention_heads linear_num_value_heads linear_num_heads num_experts n_routed_experts
    num_local_experts moe_num_experts"""
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_SIZES |= dict.fromkeys(_FOURS.split(), 4)

_LATENT_ATTENTION = {"num_key_value_heads": 4}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_ZAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128}
_GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "per_layer_config": {index: {"head_dim": 32} for index in (1, 3)},
}
# What shrinking alone leaves inconsistent, by the type of a config or of one inside it.
_SPECIAL = {
    "bamba": {**_MAMBA_2, "attn_layer_indices": [1, 3]},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "falcon_h1": {**_MAMBA_2, "mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": _GEMMA_4 | {"num_kv_shared_layers": 2},
    "gemma4_unified_text": _GEMMA_4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA_2, **_HYBRID},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"moe_layers": [1, 3]},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    # Reformer seeds its dropout from the system, so even stock would not repeat itself.
    "reformer": {
        "axial_pos_embds": False,
        "hash_seed": 0,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {**_ZAMBA, "attention_head_dim": 32},
    "zamba2": {**_ZAMBA, "attention_head_dim": 32, "mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}


def _one_of_each(items):
    """A list for LAYERS layers, with each kind of layer that `items` has, and the same last one."""
    kinds = [item for position, item in enumerate(items) if item not in items[:position]]
    return [*(kinds * LAYERS)[: LAYERS - 1], items[-1]]


def _shrunk(settings):
    depth = next((settings[name] for name in _NAMES_BY_SIZE[LAYERS].split() if name in settings), 0)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {LAYERS - 1: {"head_dim": 32}}
        elif isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) == depth:
            value = [_SIZES[name]] * LAYERS if name in _SIZES else _one_of_each(value)
        elif type(value) is int and name in _SIZES and value > 0:
            value = _SIZES[name]
        elif name in ("pad_token_id", "bos_token_id", "decoder_start_token_id") and value:
            value = 1
        elif name in ("eos_token_id", "forced_eos_token_id"):
            value = None
        elif name in ("head_dim", "num_key_value_heads") and value is None:
            value = _SIZES[name]
        small[name] = value
    if "kv_lora_rank" in small:
        small |= _LATENT_ATTENTION
    if "is_decoder" in small:
        small["is_decoder"] = True
    return small | _SPECIAL.get(settings.get("model_type"), {})


def _with_narrow_multimodal_rope(config):
    """These models divide a head's angles into three sections, for time, height and width."""
    text = config.get_text_config()
    parameters = getattr(text, "rope_parameters", None)
    if "vl" in config.model_type and parameters and "rope_theta" in parameters:
        parameters["mrope_section"] = [2, 3, 3]
    return config


def tiny_model_of(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    config = _with_narrow_multimodal_rope(type(default).from_dict(_shrunk(default.to_dict())))
    auto = transformers.AutoModelForCausalLM
    if model_type in MULTIMODAL:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in auto.from_config(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"the shrunk config still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # Weights start constant or tiny, which would hide their misuse.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.3 if parameter.dim() == 1 else 0.05)
    return model.to(DEVICE)
