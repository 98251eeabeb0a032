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
