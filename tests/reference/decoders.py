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
}
DECODERS = USUAL | {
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
