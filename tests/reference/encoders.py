"""Settings of small transformers encoders and T5 models, by name."""

ENCODERS = {
    "bert": {"model_type": "bert"},
    "xlm-roberta": {"model_type": "xlm-roberta", "type_vocab_size": 1},
    "nomic-bert": {"model_type": "nomic_bert"},
}
ENCODER_SIZES = {"num_key_value_heads": ..., "head_dim": ...}

T5 = {
    "model_type": "t5",
    "kind": "ForSeq2SeqLM",
    "d_ff": 100,
    "num_decoder_layers": 3,
    "decoder_start_token_id": 0,
    "num_key_value_heads": ...,
    "intermediate_size": ...,
}
T5S = {
    "original": T5,
    "gated": T5
    | {
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "relative_attention_num_buckets": 14,
        "relative_attention_max_distance": 50,
    },
}

# The encoders that have heads. Their sizes are ENCODER_SIZES.
HEADED = {
    "bert": ENCODERS["bert"],
    "xlm-roberta": ENCODERS["xlm-roberta"],
    "distilbert": {"model_type": "distilbert", "intermediate_size": ..., "hidden_dim": 100},
    "mpnet": {"model_type": "mpnet"},
    "modernbert": {
        "model_type": "modernbert",
        "num_hidden_layers": 4,
        "local_attention": 40,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "modernbert biases": {
        "model_type": "modernbert",
        "global_attn_every_n_layers": 2,
        "classifier_pooling": "mean",
        "hidden_activation": "silu",
        **dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True),
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
}
