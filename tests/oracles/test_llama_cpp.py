"""Against llama.cpp's programs, where LLAMACY_TEST_LLAMA_CPP names their folder."""

import re

import numpy as np
import pytest

import llamacy
from llamacy import Model

from reference import llama
from support import all_logits, llama_cpp, shared


@pytest.fixture(scope="module", params=["Q8_0", "Q4_0", "Q4_K_M"])
def quantized(request, smol_folder, tmp_path_factory):
    """Made by llama-quantize from a file of ours, which shows too that it reads those."""
    path = tmp_path_factory.mktemp("quantized") / "model.gguf"
    llama_cpp("llama-quantize", Model(smol_folder)._path, path, request.param)
    yield path
    path.unlink()


def test_a_quantised_file_stays_close_to_its_own_weights_in_float32(quantized):
    model, reference = Model(quantized), llama.Llama(quantized, np.float32)
    for name, expected in reference.weights.items():
        np.testing.assert_array_equal(model.tensor(name), expected)
    tokens = model.tokenizer.encode(shared("wikitext-2-test-head.txt").read_text())[:512]
    assert llama.kl_divergence(reference.logits(tokens), all_logits(model, tokens)) < 0.005


def test_perplexity_is_that_of_llama_perplexity(quantized):
    text = shared("wikitext-2-test-head.txt")
    done = llama_cpp("llama-perplexity", "-m", quantized, "-f", text, "--chunks", 3, "-b", 512)
    value, stderr = re.search(r"PPL = (\S+) \+/- (\S+)", done.stdout + done.stderr).groups()
    model = Model(quantized)
    ours = llamacy.perplexity(model, model.tokenizer.encode(text.read_text())[: 3 * 512])
    assert (ours.value, ours.stderr) == pytest.approx((float(value), float(stderr)), rel=0.01)
