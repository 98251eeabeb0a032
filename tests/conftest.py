import os
import signal

import gguf
import pytest
from hypothesis import HealthCheck, settings

import llamacy
from llamacy.engine.drafts import Drafter
from llamacy.engine.step_costs import StepCosts

from reference import tiny
from support import ISAS, MINILM, SMOL, hub_folder, shared

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts its background jobs with Ctrl-C ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    return f"kernel sets: {', '.join(ISAS)}"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LLAMACY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def drafts_that_ignore_the_clock():
    """What is learnt of the costs of steps is forgotten, so that a test's steps are repeatable."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Drafter, "_costs", property(lambda _: StepCosts()))
        yield


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    monkeypatch.setenv("LLAMACY_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def mixed_path(tmp_path_factory):
    """A model with every tensor type in it."""
    return tiny.write_llama(tmp_path_factory.mktemp("mixed") / "mixed.gguf", **tiny.MIXED)


@pytest.fixture(scope="session")
def t5_path(tmp_path_factory):
    return tiny.write_t5(tmp_path_factory.mktemp("t5") / "t5.gguf")


@pytest.fixture(scope="session")
def bert_path(tmp_path_factory):
    return tiny.write_bert(tmp_path_factory.mktemp("bert") / "bert.gguf")


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory):
    """Random weights over Llama 2's vocabulary."""
    fields = gguf.GGUFReader(shared("vocab/ggml-vocab-llama-spm.gguf")).fields
    vocabulary = {
        key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")
    }
    path = tmp_path_factory.mktemp("spm") / "model.gguf"
    with llamacy.Model(
        tiny.write_llama(path, n_vocab=32010, n_embd=8, metadata=vocabulary)
    ) as loaded:
        yield loaded


@pytest.fixture
def model(tiny_path):
    with llamacy.Model(tiny_path) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def smol_folder():
    return hub_folder(SMOL)


@pytest.fixture(scope="session")
def minilm_folder():
    return hub_folder(MINILM)


@pytest.fixture(scope="module")
def smol(smol_folder):
    with llamacy.Model(smol_folder, quantize="q8_0") as loaded:
        yield loaded


@pytest.fixture
def lora(model, tmp_path):
    factors = tiny.lora_factors({"blk.0.attn_k.weight": (40, 72), "blk.1.ffn_up.weight": (100, 72)})
    return llamacy.LoRA.load(model, tiny.write_lora(tmp_path / "lora.gguf", factors))
