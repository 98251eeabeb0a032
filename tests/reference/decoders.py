"""Settings of small transformers decoders, by name."""

WINDOW = {"sliding_window": 70}
QWEN_WINDOW = {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}
GEMMA = {**WINDOW, "query_pre_attn_scalar": 20, "final_logit_softcapping": 3.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.5, 4.0, 9.0],
    "partial_rotary_factor": 0.5,
}
PHI = {"model_type": "phi3", "head_dim": ..., "original_max_position_embeddings": 512}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 5.0, "residual_multiplier": 0.4}
GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
QWEN_35 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 5,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 40,
    "linear_value_head_dim": 40,
}
GEMMA_4 = {
    "model_type": "gemma4_text",
    **WINDOW,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "global_head_dim": 40,
    "vocab_size_per_layer_input": 211,
    "hidden_size_per_layer_input": 12,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 3.0,
}
GEMMA_4_LARGE = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
LFM_2 = {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "head_dim": ...,
    "block_multiple_of": 12,
}
GRANITE_4 = {
    "model_type": "granitemoehybrid",
    **GRANITE,
    "attention_multiplier": 0.3,
    "head_dim": ...,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 100,
    "mamba_n_heads": 4,
    "mamba_d_state": 12,
    "mamba_chunk_size": 32,
}
GRANITE_4_H = GRANITE_4 | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
NEMOTRON_H = {
    "model_type": "nemotron_h",
    "num_hidden_layers": ...,
    "hybrid_override_pattern": "M-*M-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 24,
    "n_groups": 2,
    "chunk_size": 32,
}
NEMOTRON_EXPERTS = {
    "hybrid_override_pattern": "ME*ME",
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "moe_shared_expert_intermediate_size": 52,
    "routed_scaling_factor": 2.5,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
MINISTRAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}

# llama.cpp's files can hold all that these say.
USUAL = {
    "mixtral": {"model_type": "mixtral", "num_local_experts": 5},
    "gpt2": {
        "model_type": "gpt2",
        "n_ctx": 512,
        "num_key_value_heads": ...,
        "head_dim": ...,
        "intermediate_size": ...,
    },
    "gptneox": {
        "model_type": "gpt_neox",
        "rope_parameters": {"rope_theta": 10000.0, "partial_rotary_factor": 0.5},
        "num_key_value_heads": ...,
        "head_dim": ...,
    },
    "qwen2": {"model_type": "qwen2", "head_dim": ...},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3moe": {"model_type": "qwen3_moe", **EXPERTS, "norm_topk_prob": True},
    "gemma2": {"model_type": "gemma2", **GEMMA, "attn_logit_softcapping": 2.0},
    "gemma3": {
        "model_type": "gemma3_text",
        **GEMMA,
        "num_hidden_layers": 7,
        "rope_parameters": GEMMA_3_ROPE,
    },
    "phi3": {**PHI, **WINDOW, "rope_parameters": LONG_ROPE, "max_position_embeddings": 4096},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5},
    "granite": {"model_type": "granite", **GRANITE, "attention_multiplier": 0.3, "head_dim": ...},
    "granite4": GRANITE_4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "granitehybrid": GRANITE_4_H,
    "granitehybrid experts": GRANITE_4_H
    | {"num_local_experts": 7, "num_experts_per_tok": 3, "shared_intermediate_size": 52},
    "qwen35": QWEN_35,
    "qwen35moe": QWEN_35
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 52},
    "gemma4": GEMMA_4,
    "gemma4 experts": GEMMA_4
    | GEMMA_4_LARGE
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 44},
    "gpt-oss": {
        "model_type": "gpt_oss",
        **WINDOW,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "rope_parameters": YARN | {"truncate": False},
    },
    "lfm2": LFM_2,
    "lfm2moe": LFM_2 | EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1},
    "lfm3": {"model_type": "lfm3", **WINDOW, "num_hidden_layers": 5},
    "nemotron_h": NEMOTRON_H,
    "nemotron_h_moe": NEMOTRON_H | NEMOTRON_EXPERTS,
    "mistral3": {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE},
    "olmo2": {"model_type": "olmo2", "head_dim": ...},
    "olmo3": {
        "model_type": "olmo3",
        **WINDOW,
        "head_dim": ...,
        "num_hidden_layers": 4,
        "rope_parameters": {
            "full_attention": YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 5000.0},
        },
    },
}
DECODERS = USUAL | {
    "qwen35 wide values": QWEN_35
    | {
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 72,
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "linear_attention"],
    },
    "gemma4 unified": GEMMA_4
    | GEMMA_4_LARGE
    | {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": ...},
    "granitehybrid groups": GRANITE_4_H
    | {
        "mamba_d_state": 20,
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
        "position_embedding_type": "rope",
    },
    "lfm2 biases": LFM_2 | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm2moe unbiased": USUAL["lfm2moe"]
    | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    "lfm3 plain": USUAL["lfm3"] | {"use_sandwich_norm": False, "use_attention_gate": False},
    "nemotron_h_moe latent": USUAL["nemotron_h_moe"]
    | {
        "moe_latent_size": 28,
        "mamba_num_heads": 6,
        "mamba_head_dim": 20,
        "hybrid_override_pattern": "M-*E",
    },
    "mistral window": {"model_type": "mistral", **WINDOW},
    "mistral pattern": {
        "model_type": "mistral",
        **WINDOW,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "mixtral window": USUAL["mixtral"] | WINDOW,
    "gpt2 inner": USUAL["gpt2"] | {"n_inner": 100},
    "gptneox sequential": USUAL["gptneox"]
    | {
        "use_parallel_residual": False,
        "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 1.0},
    },
    "qwen2 window": {"model_type": "qwen2", **QWEN_WINDOW},
    "qwen3 window": {"model_type": "qwen3", **QWEN_WINDOW, "attention_bias": True},
    "qwen3moe mixed": {
        "model_type": "qwen3_moe",
        **EXPERTS,
        **WINDOW,
        "use_sliding_window": True,
        "mlp_only_layers": [0],
    },
    "gemma2 uncapped": USUAL["gemma2"]
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "query_pre_attn_scalar": 9},
    "gemma3 pattern": {
        "model_type": "gemma3_text",
        **WINDOW,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "smollm3 window": {
        "model_type": "smollm3",
        **WINDOW,
        "use_sliding_window": True,
        "no_rope_layers": [0, 1],
    },
}
