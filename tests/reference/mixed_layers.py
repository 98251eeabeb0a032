"""The settings and shapes of small models whose layers are of several kinds, for `families`."""

N_EMBD, N_FF, N_HEAD, N_KV, HEAD_SIZE, N_EXPERTS = 96, 64, 4, 2, 24, 5
EXPERTS = {"expert_count": N_EXPERTS, "expert_used_count": 3, "expert_feed_forward_length": N_FF}
WINDOW = {"attention.sliding_window": 70}
# Four heads of 40 values, which is one whole panel and a part of one, over two key heads of 20.
SSM = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 20,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 160,
}


def norms(*names):
    return {f"{name}.weight": (N_EMBD,) for name in names}


def attention(size=HEAD_SIZE, n_q=N_HEAD, head_norms=True):
    shapes = {
        "attn_q.weight": (n_q * size, N_EMBD),
        "attn_k.weight": (N_KV * size, N_EMBD),
        "attn_v.weight": (N_KV * size, N_EMBD),
        "attn_output.weight": (N_EMBD, N_HEAD * size),
    }
    return shapes | {f"attn_{x}_norm.weight": (size,) for x in "qk" if head_norms}


def ffn(suffix="", parts=("gate", "up", "down")):
    stack = (N_EXPERTS,) * (suffix == "_exps")
    shapes = {
        f"ffn_{part}{suffix}.weight": stack + ((N_EMBD, N_FF) if part == "down" else (N_FF, N_EMBD))
        for part in parts
    }
    return shapes | ({"ffn_gate_inp.weight": (N_EXPERTS, N_EMBD)} if stack else {})


PLAIN_ATTENTION = attention(head_norms=False)
_STATE_SPACE = {"ssm_conv1d.weight": (240, 4), "ssm_dt.bias": (4,), "ssm_out.weight": (N_EMBD, 160)}
DELTA_NET = _STATE_SPACE | {
    "attn_qkv.weight": (240, N_EMBD),
    "attn_gate.weight": (160, N_EMBD),
    "ssm_alpha.weight": (4, N_EMBD),
    "ssm_beta.weight": (4, N_EMBD),
    "ssm_a": (4,),
    "ssm_norm.weight": (40,),
}
MAMBA = _STATE_SPACE | {
    "ssm_in.weight": (404, N_EMBD),
    "ssm_conv1d.bias": (240,),
    "ssm_a": (4, 1),
    "ssm_d": (4, 1),
    "ssm_norm.weight": (2, 80),
}
SHORT_CONV = {
    "shortconv.in_proj.weight": (3 * N_EMBD, N_EMBD),
    "shortconv.conv.weight": (N_EMBD, 3),
    "shortconv.out_proj.weight": (N_EMBD, N_EMBD),
}
PRE_NORMS, POST_NORMS = (
    norms("attn_norm", "ffn_norm"),
    norms("post_attention_norm", "post_ffw_norm"),
)
ROUTER_BIAS = {"exp_probs_b.bias": (N_EXPERTS,)}
FINAL = norms("output_norm")
UNGATED = ("up", "down")


def qwen35(settings, feed_forward):
    common = norms("attn_norm", "post_attention_norm") | feed_forward
    mixers = DELTA_NET, attention(n_q=2 * N_HEAD), DELTA_NET
    settings |= SSM | {"full_attention_interval": 2, "rope.dimension_count": 6}
    return settings, [common | mixer for mixer in mixers], FINAL


def gemma4(settings, extra):
    per_layer = {
        "inp_gate.weight": (32, N_EMBD),
        "proj.weight": (N_EMBD, 32),
        "post_norm.weight": (N_EMBD,),
        "layer_output_scale.weight": (1,),
    }
    common = PRE_NORMS | POST_NORMS | ffn() | per_layer | extra
    settings |= WINDOW | {
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.shared_kv_layers": 2,
        "attention.key_length": 40,
        "attention.key_length_swa": HEAD_SIZE,
        "embedding_length_per_layer_input": 32,
        "final_logit_softcapping": 3.0,
    }
    outer = {
        "rope_freqs.weight": (20,),
        "per_layer_token_embd.weight": (261, 128),
        "per_layer_model_proj.weight": (128, N_EMBD),
        "per_layer_proj_norm.weight": (32,),
    }
    return settings, [common | attention(size) for size in (HEAD_SIZE, 40) * 2], FINAL | outer


def lfm(settings, extra, outer):
    settings |= {"shortconv.l_cache": 3, "attention.head_count_kv": [0, N_KV, 0]}
    return (
        settings,
        [PRE_NORMS | extra | mixer for mixer in (SHORT_CONV, attention(), SHORT_CONV)],
        outer,
    )


def nemotron_h(settings, feed_forward):
    settings |= SSM | {
        "attention.head_count_kv": [0, 0, N_KV, 0],
        "feed_forward_length": [0, N_FF, 0, 0],
    }
    parts = MAMBA, feed_forward, PLAIN_ATTENTION, MAMBA
    return settings, [norms("attn_norm") | part for part in parts], FINAL


def lfm3():
    settings, layers, outer = lfm({"rope.freq_base_swa": 300.0}, ffn() | POST_NORMS, FINAL)
    layers[1]["attn_gate.weight"] = (N_HEAD, N_EMBD)
    return (
        settings | WINDOW | {"attention.sliding_window_pattern": [False, True, False]},
        layers,
        outer,
    )


_SHARED = {"expert_shared_feed_forward_length": N_FF}
_GEMMA_EXPERTS = {
    **norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"),
    **ffn("_exps", ["down"]),
    "ffn_gate_up_exps.weight": (N_EXPERTS, 2 * N_FF, N_EMBD),
    "ffn_gate_inp.scale": (N_EMBD,),
    "ffn_down_exps.scale": (N_EXPERTS,),
}
_GPT_OSS = {
    **norms("attn_norm", "post_attention_norm"),
    **PLAIN_ATTENTION,
    **ffn("_exps"),
    **{f"ffn_{part}_exps.bias": (N_EXPERTS, N_FF) for part in ("gate", "up")},
    "ffn_down_exps.bias": (N_EXPERTS, N_EMBD),
    "ffn_gate_inp.bias": (N_EXPERTS,),
    "attn_sinks.weight": (N_HEAD,),
}
_OLMO = {"attn_q_norm.weight": (N_EMBD,), "attn_k_norm.weight": (N_KV * HEAD_SIZE,)}

# By name, which starts with the architecture: its own settings, each layer's shapes, and the rest.
MODELS = {
    "qwen35": qwen35({}, ffn()),
    "qwen35moe": qwen35(
        EXPERTS | _SHARED, ffn("_exps") | ffn("_shexp") | norms("ffn_gate_inp_shexp")
    ),
    "gemma4": gemma4({}, {}),
    "gemma4 experts": gemma4({**EXPERTS}, _GEMMA_EXPERTS),
    "gpt-oss": (EXPERTS | WINDOW, [_GPT_OSS] * 2, FINAL),
    "lfm2": lfm({}, ffn(), norms("token_embd_norm")),
    "lfm2moe": lfm(
        EXPERTS | {"expert_gating_func": 2}, ffn("_exps") | ROUTER_BIAS, norms("token_embd_norm")
    ),
    "lfm3": lfm3(),
    "granitehybrid": (
        SSM
        | EXPERTS
        | _SHARED
        | {
            "attention.head_count_kv": [0, N_KV, 0],
            "rope.scaling.finetuned": False,
            "residual_scale": 0.4,
            "logit_scale": 5.0,
        },
        [
            PRE_NORMS | ffn("_exps") | ffn("_shexp") | each
            for each in (MAMBA, PLAIN_ATTENTION, MAMBA)
        ],
        FINAL,
    ),
    "nemotron_h": nemotron_h({}, ffn("", UNGATED)),
    "nemotron_h_moe": nemotron_h(
        EXPERTS | _SHARED | {"expert_weights_scale": 2.5},
        ffn("_exps", UNGATED) | ffn("_shexp", UNGATED) | ROUTER_BIAS,
    ),
    "mistral3": (
        {"attention.temperature_scale": 0.3, "rope.scaling.original_context_length": 40},
        [PRE_NORMS | PLAIN_ATTENTION | ffn()] * 2,
        FINAL,
    ),
    "olmo2": (WINDOW, [POST_NORMS | PLAIN_ATTENTION | _OLMO | ffn()] * 4, FINAL),
}
# One of each kind of recurrence: a delta net, a Mamba-2 and a convolution.
RECURRENT = ("qwen35", "nemotron_h", "lfm3")
