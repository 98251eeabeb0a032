"""Small transformers models with random weights, norms and biases. They need the `oracle` extra."""

import json

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 211,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def save_random_model(folder, model_type="llama", dtype=None, kind="ForCausalLM", **options):
    """An option of `...` leaves that size to the architecture."""
    torch.manual_seed(0)
    settings = {key: value for key, value in (SIZES | options).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, f"AutoModel{kind}").from_config(config)
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (0.15 if parameter.ndim > 1 else 0.7)
    for name, buffer in model.named_buffers():
        if name in model.state_dict() and buffer.is_floating_point():
            buffer.data = 1 + torch.randn_like(buffer) * 0.2
    model.to(dtype or torch.float32).save_pretrained(folder)
    return folder


def change_config(folder, **changes):
    """A value of `...` removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))


def their_model(folder, kind="ForCausalLM"):
    loader = getattr(transformers, f"AutoModel{kind}")
    return loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


def as_batch(tokens):
    return torch.tensor(list(map(int, tokens)))[None]


def their_logits(folder, tokens):
    return their_model(folder)(as_batch(tokens)).logits[0].numpy()
