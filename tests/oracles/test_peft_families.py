"""PEFT's adapters on experts and recurrent layers, on small random models."""

import numpy as np
import pytest

from llamacy import Batch, Context, LoRA, Model, Sampling, generate

from fuzz.requests import bits, random_lora
from reference import families
from reference.checkpoints import as_batch, save_random_model, their_model, torch
from reference.decoders import DECODERS
from support import all_logits, assert_close, assert_same_bits, some_tokens

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = some_tokens(90, 211)
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"]
# Each is a model, the modules to adapt, and the parameters.
CASES = {
    "delta net": ("qwen35", DELTA_NET, []),
    "both stacks": ("qwen35moe", ["shared_expert.up_proj", "shared_expert_gate"], BOTH),
    "one stack and the router": ("qwen3moe", [], ["experts.down_proj", "mlp.gate.weight"]),
    "mixtral": ("mixtral", ["k_proj"], BOTH[::-1]),
    "interleaved": ("gpt-oss", ["v_proj"], BOTH),
    "scaled experts": ("gemma4 experts", ["k_proj", "per_layer_input_gate", "router.proj"], BOTH),
    "shared keys": ("gemma4", ["q_proj", "v_proj", "down_proj", "per_layer_projection"], []),
    "ungated": ("nemotron_h_moe", ["in_proj"], ["experts.up_proj", "experts.down_proj"]),
    "joined gate": ("granite4", ["input_linear", "output_linear", "q_proj"], []),
    "shared expert": ("granitehybrid experts", ["in_proj", "shared_mlp.input_linear"], BOTH),
    "convolution": ("lfm2moe", ["in_proj", "out_proj"], BOTH[:1]),
}


def save_adapter(model, folder, modules, parameters):
    config = peft.LoraConfig(
        r=3, lora_alpha=6, target_modules=modules, target_parameters=parameters or None
    )
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("case", CASES)
def test_peft_adapters(tmp_path, case):
    name, modules, parameters = CASES[case]
    folder = save_random_model(tmp_path / "model", **DECODERS[name])
    theirs = save_adapter(their_model(folder), tmp_path / "lora", modules, parameters)
    expected = theirs(as_batch(TOKENS)).logits[0].numpy()

    model = Model(folder)
    LoRA.load(model, tmp_path / "lora").save(tmp_path / "lora.gguf")
    for path in ("lora", "lora.gguf"):
        context = Context(model, kv_type="f32")
        context.set_lora(LoRA.load(model, tmp_path / path))
        assert_close(context.decode(Batch(TOKENS, output="all")).logits, expected, 1e-4)
    assert np.abs(all_logits(model, TOKENS) - expected).max() > 0.02 * np.abs(expected).max()


def test_an_adapter_with_a_module_for_each_expert(tmp_path):
    """transformers 4 had such modules."""
    from safetensors.numpy import save_file

    folder = save_random_model(tmp_path / "model", **DECODERS["qwen3moe"])
    theirs, random, tensors = their_model(folder), np.random.RandomState(0), {}
    for expert, rank in ((1, 2), (4, 3)):
        a, b = (random.randn(*shape).astype("f4") * 0.3 for shape in ((rank, 72), (44, rank)))
        stem = f"base_model.model.model.layers.0.mlp.experts.{expert}.up_proj"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        change = torch.tensor(6 / rank * b @ a)
        theirs.model.layers[0].mlp.experts.gate_up_proj.data[expert, 44:] += change
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["up_proj"]).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    context = Context(model := Model(folder), kv_type="f32")
    context.set_lora(LoRA.load(model, tmp_path))
    logits = context.decode(Batch(TOKENS, output="all")).logits
    assert_close(logits, theirs(as_batch(TOKENS)).logits[0].numpy(), 1e-4)


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "gemma4 experts"])
def test_a_request_beside_one_with_an_adapter_on_the_experts_keeps_its_bits(tmp_path, name):
    model = Model(families.write_family(tmp_path / "m.gguf", name, untied=True))
    letters = Sampling(logit_bias=dict.fromkeys(range(97, 123), 1e3))
    options = {"max_tokens": 9, "logprobs": 0, "sampling": letters}
    lora = random_lora(model, 0, targets="*_exps.weight")
    context = Context(model)
    streams = [generate(context, "abc", lora=each, stream=True, **options) for each in (lora, None)]
    for _ in zip(*streams, strict=False):
        pass
    for stream, each in zip(streams, (lora, None), strict=True):
        list(stream)
        assert bits(stream.result) == bits(generate(model, "abc", lora=each, **options))
    with pytest.raises(AssertionError):
        assert_same_bits(streams[0].result.logprobs, streams[1].result.logprobs)
