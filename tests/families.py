"""A tiny random model of any causal family in transformers, with each kind of layer that its default config has."""

import copy
import dataclasses

import torch
import transformers

from tests import tiny

LAYERS = 4
REACH = 16
"""Of every window, chunk and sparse index: more than the probe's examples have, and less than the tests' have."""
MOST_PARAMETERS = 20_000_000

# The value for each of these settings that the default config has. With few index heads, a top-k would have ties.
_SIZES = {
    320: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len",
    64: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff
        intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        feed_forward_size mamba_d_ssm encoder_hash_byte_group_vocab ngram_vocab_size_base audio_vocab_size
        shape_vocab_size pronunciation_vocab_size codebook_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim lru_width hidden_size_global backbone_hidden_size ple_embed_dim shape_embed_dim
        pronunciation_embed_dim input_size embed_dim out_hidden_size output_proj_dims base_channels
        index_n_heads indexer_n_heads""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank o_lora_rank
        router_hidden_size index_head_dim indexer_head_dim mamba_d_head mamba_head_dim num_centroids""",
    8: """head_dim d_head dim_head kv_channels attention_head_size swa_head_dim global_head_dim v_head_dim
        qk_nope_head_dim qk_rope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim state_size
        mamba_d_state ssm_state_size hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank loop_gate_rank
        chunk_size mamba_chunk_size make_ngram_vocab_size_divisible_by""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads num_kv_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads rotary_dim time_step_rank mamba_dt_rank split_ngram_parts""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token
        moe_k moe_topk zero_expert_num index_num_heads o_groups heads_per_ngram depth
        attn_layer_period layer_group_size""",
    1: "n_group topk_group n_groups num_expert_group first_k_dense_replace attn_layer_offset",
    0: "num_kv_shared_layers",
}
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers num_decoder_layers
    num_encoder_layers"""
_REACHES = """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size local_attention
    keep_window_size index_topk indexer_budget log_scaling_n_floor rel_extent local_attention_window_len"""
_SIZES = {
    name: size for size, names in [*_SIZES.items(), (LAYERS, _DEPTHS), (REACH, _REACHES)] for name in names.split()
}
_HYBRID = ["linear_attention", "hybrid"] * 2
_ASSISTANT = {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 4}
_LATENT = [
    "num_attention_heads",
    "num_key_value_heads",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "v_head_dim",
]
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
# What a family's default config leaves unset, or ties to other settings.
_OWN = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": REACH},
    },
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32, "downsample_hidden_size": 8},
    "dots3_note_text": {f"swa_{name}": 8 for name in _LATENT} | {"swa_head_dim": 16},
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
    "gemma4_assistant": _ASSISTANT,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kolibri1_1": {"head_dim": 16, "index_compression": 4, "index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "mamba2": {"head_dim": 16},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 2,
        "index_block_size": 8,
        "index_topk_blocks": 2,
    },
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": REACH},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID, "attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"layers_block_type": _HYBRID},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **settings):
    config_class, own = transformers.CONFIG_MAPPING[family], _OWN.get(family, {})
    default = config_class(**own) if own is _ASSISTANT else config_class()  # Its defaults fail its own checks.
    return _shrunk(default, own | settings)


def _shrunk(default, own):
    config_class = type(default)
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {}
    for name, value in vars(default).items():
        if name not in fields:
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, _OWN.get(value.model_type, {}) | own.get(name, {})).to_dict()
        elif name in _SIZES and isinstance(value, int | list):
            settings[name] = _SIZES[name]
        elif name in ("layer_types", "mlp_layer_types") and value:
            kinds = list(dict.fromkeys(value))
            settings[name] = [*(kinds * LAYERS)[: LAYERS - 1], value[-1]]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            settings[name] = 0.0
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id") and value is not None:
            settings[name] = 0 if name == "pad_token_id" else 2
        elif name == "initializer_range":
            settings[name] = 0.1  # At the usual 0.02, attention is so even that a wrong mask hardly shows.
    if "qk_rope_head_dim" in settings:  # Latent attention has no grouped heads.
        settings |= {"num_key_value_heads": 4}
    if "is_decoder" in fields and not default.is_encoder_decoder:
        settings["is_decoder"] = True
    nested = {name for name, value in vars(default).items() if isinstance(value, transformers.PreTrainedConfig)}
    return config_class(**settings | {name: value for name, value in own.items() if name not in nested})


def make_family(family, **settings):
    """As such models are published: with their image and audio towers, if they have any."""
    config = tiny_config(family, **settings)
    has_towers = config.sub_configs and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"its tiny config still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.any():  # A gate that starts shut would hide what is behind it.
            weight.data.normal_(std=0.1)
    return model


def save_family(folder, family, **settings):
    make_family(family, **settings).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder
