"""A folder's config.json."""

from llamacy._support.settings import Settings
from llamacy.architectures import family_of_checkpoint
from llamacy.errors import UnsupportedError
from llamacy.formats.accounting import Ledger
from llamacy.formats.hf_folder import CONFIG, read_json
from llamacy.modeling.architecture import Architecture

_INERT = "|".join(
    (
        # Who saved the model, and how transformers runs it.
        r"_.*|architectures|auto_map|model_type|\w+_version|unsloth_\w+|transformers\.js_config",
        r"(torch_)?dtype|use_cache|cache_implementation|return_dict|output_\w+|torchscript",
        r"chunk_size_feed_forward|attn_implementation|is_encoder_decoder|is_llama_config",
        r"pretraining_tp|(num_)?logits_to_keep|task_specific_params|sentence_transformers",
        # Training.
        r"\w*(dropout|pdrop|initializer|aux_loss|jitter)\w*|init_method|gradient_checkpointing",
        # The tensors say whether there are biases, and the tokenizer's files name the tokens.
        r"(attention|mlp|use|conv|use_conv|mamba_conv|mamba_proj|lm_head)_bias",
        r"\w+_token_(id|index)|tokenizer_class|type_vocab_size",
        # Heads' labels, and the parts of a multimodal model that are left out.
        r"id2label|label2id|num_labels|problem_type|finetuning_task|sbert_ce_\w+",
        r"text_config|\w*(vision|image|audio|video|projector|spatial)\w*|downsample_factor",
        r"rope_(parameters|scaling)\.(mrope_\w+|attn_factor|\w+\.mrope_\w+)",
    )
)
# Old versions of transformers saved these in every config, at values that change nothing.
_OFF = {
    **dict.fromkeys(("add_cross_attention", "tie_encoder_decoder", "use_bfloat16"), False),
    **dict.fromkeys(("is_decoder", "tf_legacy_loss", "rope_interleaved"), False),
    "pruned_heads": {},
    # Those versions kept the settings of generation here too.
    "max_length": 20,
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
}


def read_config(ledger: Ledger) -> tuple[type[Architecture], Settings]:
    """Returns a folder's family, and the settings of its text model with the family's defaults."""
    given = Settings(read_json(ledger.folder / CONFIG, required=True))
    family = family_of_checkpoint(given)
    method = given.section("quantization_config").raw("quant_method")
    if "quantization_config" in given and (method, family.name) != ("mxfp4", "gpt-oss"):
        raise UnsupportedError(
            f"{ledger.folder} is already quantised; llamacy converts float weights, "
            "so take the model's BF16 or GGUF version"
        )
    own = {**given.values, **given.section("text_config").values}
    if given.raw("tie_word_embeddings") is True:
        own["tie_word_embeddings"] = True
    config = Settings(own, seen=given.seen).with_defaults(family.conversion.defaults)
    config.ignore_values(_OFF)
    inert = f"{_INERT}|quantization_config\\..*|{family.conversion.inert}"
    return family, ledger.track(CONFIG, config, inert)
