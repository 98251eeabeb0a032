import numpy as np
import pytest

import llamacy

from reference import llama
from support import assert_close

TEXT = (
    "The river rises in the hills north of the town, and for most of its length it is too shallow "
    "for boats. Mills were built along it in 1790."
)


@pytest.fixture
def device(backend):
    if backend.description == "stand-in":
        pytest.skip("it would take minutes on a software device")
    return backend.name


def prompt_and_step(model):
    """Returns the logits of a prefill and then of one token, which use different kernels."""
    *prompt, last = model.tokenizer.encode(TEXT)
    context = llamacy.Context(model)
    return np.vstack(
        [context.decode(llamacy.Batch(prompt, output="all")).logits, context.decode([last]).logits]
    )


@pytest.mark.parametrize("n_gpu_layers", [pytest.param(None, marks=pytest.mark.slow), 7])
def test_float16_logits(device, smol_folder, n_gpu_layers):
    with llamacy.Model(
        smol_folder, quantize="f16", device=device, n_gpu_layers=n_gpu_layers
    ) as model:
        assert_close(
            prompt_and_step(model),
            prompt_and_step(llamacy.Model(smol_folder, quantize="f16")),
            5e-3,
        )


@pytest.mark.slow
def test_quantised_weights_are_within_the_cpus_divergence(device, smol_folder, tmp_path):
    on_cpu = llamacy.Model(smol_folder, quantize="q4_k_m")
    on_cpu.save(path := tmp_path / "model.gguf")
    exact = llama.Llama(path, np.float32).logits(on_cpu.tokenizer.encode(TEXT))
    ours, cpus = (
        llama.kl_divergence(exact, prompt_and_step(model))
        for model in (llamacy.Model(path, device=device), on_cpu)
    )
    assert ours <= min(cpus, 0.005)


def test_embeddings(device, minilm_folder):
    texts = [TEXT, "A short one."]
    expected = llamacy.embed(llamacy.Model(minilm_folder), texts)
    assert_close(llamacy.embed(llamacy.Model(minilm_folder, device=device), texts), expected, 1e-4)
