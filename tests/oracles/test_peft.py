"""Adapters and activations against PEFT and PyTorch's hooks. Needs the `oracle` extra."""

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, LoRA, Model

from support import assert_close, some_tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = some_tokens(24, 49152)


@pytest.fixture(scope="module")
def exact(smol_folder):
    with Model(smol_folder) as model:
        yield model


@pytest.fixture
def theirs(smol_folder):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor(TOKENS, dtype=torch.long)[None]).logits[0].numpy()


def adapted(model, folder, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = torch.randn_like(parameter) * 0.03
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "k_proj"], "use_rslora": True, "r": 9},
        {
            "target_modules": ["k_proj", "up_proj"],
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"layers.3.mlp.up_proj": 40, "k_proj": 20},
        },
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_lora(exact, theirs, tmp_path, options):
    plain = logits_of(theirs)
    expected = logits_of(adapted(theirs, tmp_path, **options))
    assert np.abs(expected - plain).max() > 0.01 * np.abs(expected).max()
    context = Context(exact, kv_type="f32")
    context.set_lora(LoRA.load(exact, tmp_path))
    assert_close(context.decode(Batch(TOKENS, output="all")).logits, expected, 1e-4)


@pytest.mark.parametrize("option", [{"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str)
def test_an_adapter_that_is_more_than_lora_is_refused(exact, theirs, tmp_path, option):
    adapted(theirs, tmp_path, target_modules=["q_proj"], **option)
    with pytest.raises(llamacy.UnsupportedError, match=next(iter(option))):
        LoRA.load(exact, tmp_path)


def test_control_vector_capture_and_patch(exact, theirs):
    random = np.random.RandomState(0)
    control = random.randn(30, 576).astype("f4") / 4
    patched = (
        "embed",
        "layer.2.attn",
        "layer.11.ffn",
        "layer.12.out",
        "layer.29.attn",
        "final_norm",
    )
    patch = {name: {3 + 2 * i: random.randn(576).astype("f4")} for i, name in enumerate(patched)}
    modules = {"embed": theirs.model.embed_tokens, "final_norm": theirs.model.norm}
    for i, layer in enumerate(theirs.model.layers):
        modules |= {
            f"layer.{i}.attn": layer.self_attn.o_proj,
            f"layer.{i}.ffn": layer.mlp,
            f"layer.{i}.out": layer,
        }
    expected = {}

    def watch(name):
        def hook(module, inputs, output):
            if name.endswith(".out"):
                output += torch.tensor(control[int(name.split(".")[1])])
            for index, vector in patch.get(name, {}).items():
                output[0, index] = torch.tensor(vector)
            expected[name] = output[0].numpy().copy()

        modules[name].register_forward_hook(hook)

    for name in modules:
        watch(name)
    context = Context(exact, kv_type="f32", n_ubatch=7)
    context.set_control_vector(control)
    out = context.decode(Batch(TOKENS, output="all"), capture="*", patch=patch)
    assert_close(out.logits, logits_of(theirs), 1e-4)
    assert out.activations.keys() == expected.keys()
    for name, rows in expected.items():
        assert_close(out.activations[name], rows, 1e-4)
