"""The good files that the fuzzers damage. With transformers, there is one of each architecture."""

import importlib.util
import json
import struct

import gguf
import numpy as np

from llamacy.cli import main

from reference import families, tiny

TEXT = "The river, rising in the hills, runs 120 km to the sea. Café 日本 <s>\n"
# A darts-clone trie of 256 empty units and no replacements: it changes no character.
_CHARSMAP = struct.pack("<I", 1024) + bytes(1025)


def _tokenizers():
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    def trained(model, trainer, pre_tokenizer, normalizer=None, **options):
        tokenizer = Tokenizer(model)
        tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
        special = ["<s>", "<unk>", "</s>", "[UNK]", "[CLS]", "[SEP]"]
        settings = trainer(vocab_size=80, special_tokens=special, show_progress=False, **options)
        tokenizer.train_from_iterator([TEXT] * 3, settings)
        return tokenizer

    return [
        trained(
            models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel(add_prefix_space=False)
        ),
        trained(
            models.BPE(unk_token="<unk>", byte_fallback=True),
            trainers.BpeTrainer,
            pre_tokenizers.Metaspace(split=False),
        ),
        trained(
            models.WordPiece(),
            trainers.WordPieceTrainer,
            pre_tokenizers.BertPreTokenizer(),
            normalizers.BertNormalizer(),
        ),
        trained(
            models.Unigram(),
            trainers.UnigramTrainer,
            pre_tokenizers.Metaspace(),
            normalizers.Precompiled(_CHARSMAP),
            unk_token="<unk>",
        ),
    ]


def _write_folders(folder):
    from reference.checkpoints import save_random_model, transformers
    from reference.decoders import DECODERS
    from reference.encoders import ENCODER_SIZES, ENCODERS, T5S

    transformers.logging.disable_progress_bar()
    kinds = ({"kind": ""}, {"kind": "ForSequenceClassification"})
    encoders = [each | ENCODER_SIZES | kind for each in ENCODERS.values() for kind in kinds]
    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}}
    tokenizers = _tokenizers()
    for index, options in enumerate([*DECODERS.values(), yarn, *encoders, *T5S.values()]):
        source = save_random_model(folder / f"model-{index}.hf", **options)
        tokenizers[index % len(tokenizers)].save(str(source / "tokenizer.json"))
        (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
        if options.get("kind") == "":
            (source / "pool").mkdir()
            (source / "pool" / "config.json").write_text('{"pooling_mode": "mean"}')
            (source / "modules.json").write_text('[{"type": "Pooling", "path": "pool"}]')
        main(["convert", str(source), str(source.with_suffix(".gguf")), "-q", "f16"])


def write_peft(folder):
    from safetensors.numpy import save_file

    folder.mkdir()
    shapes = {"layers.0.self_attn.k_proj": (40, 72), "layers.1.mlp.up_proj": (100, 72)}
    tensors = {
        f"base_model.model.model.{name}.lora_{half}.weight": matrix
        for name, pair in tiny.lora_factors(shapes).items()
        for half, matrix in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 6, "r": 3, "bias": "none", "use_rslora": False}
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"alpha_pattern": {"k_proj": 2}})
    )


def write_all(folder):
    folder.mkdir(parents=True)
    tiny.write_llama(folder / "model-plain.gguf")
    window = {"attention__sliding_window": 3, "block_count": 2}
    families.write_family(folder / "model-windows.gguf", "gemma2", **window)
    families.write_family(folder / "model-experts.gguf", "qwen3moe")
    families.write_family(folder / "model-recurrent.gguf", "lfm3")
    tiny.write_t5(folder / "model-t5.gguf")
    tiny.write_bert(folder / "model-bert.gguf")
    for first in range(0, len(tiny.TYPES), 9):
        options = tiny.MIXED | {"types": tiny.TYPES[first : first + 9], "n_layer": 1}
        tiny.write_llama(folder / f"model-types-{first}.gguf", **options)
    shapes = {"blk.0.attn_k.weight": (40, 72), "output.weight": (261, 72)}
    embeddings = {"token_embd.weight": (tiny.floats("a", 261, 3), tiny.floats("b", 72, 3))}
    tiny.write_lora(folder / "lora.gguf", tiny.lora_factors(shapes) | embeddings)
    halves = gguf.quantize(tiny.floats("half", 72), gguf.GGMLQuantizationType.F16)
    directions = {"direction.0": np.ones(72, np.float32), "direction.1": halves}
    tiny.write(folder / "control.gguf", {"general.architecture": "controlvector"}, directions)
    write_peft(folder / "peft")
    if importlib.util.find_spec("transformers"):
        _write_folders(folder)
