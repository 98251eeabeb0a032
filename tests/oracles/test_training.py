"""Training against PyTorch and PEFT, and its files in llama.cpp."""

import copy
import math
import shutil

import pytest

import llamacy
from llamacy import SGD, AdamW, LoRA, Model, Trainer

from reference.checkpoints import as_batch, save_random_model, their_model, torch
from reference.decoders import DECODERS
from support import assert_close, llama_cpp, shared, some_tokens

peft = pytest.importorskip("peft")
# PyTorch's threads spin, and take ten times as long when other tests have the cores.
torch.set_num_threads(1)
TOKENS = some_tokens(300, 211)
# These have experts, recurrent layers, or an op that has no gradient yet.
UNTRAINED = (
    "moe",
    "mixtral",
    "gpt-oss",
    "qwen35",
    "lfm",
    "hybrid",
    "nemotron",
    "gemma4",
    "mistral3",
)
TRAINED = [name for name in DECODERS if not any(word in name for word in UNTRAINED)]


def loss_of(theirs, tokens):
    """Returns PyTorch's loss, with its softmax in float64.

    In float32, a softmax over 49,152 logits is itself 1e-3 off in some gradients.
    """
    batch = as_batch(tokens)
    return torch.nn.functional.cross_entropy(theirs(batch).logits[0, :-1].double(), batch[0, 1:])


def in_our_layout(theirs, folder, value_of):
    """Returns a Model whose tensors are `value_of` each of their weights, after conversion."""
    holder = copy.deepcopy(theirs)
    for own, original in zip(holder.parameters(), theirs.parameters(), strict=True):
        own.data = value_of(original)
    holder.save_pretrained(folder)
    model = Model(folder, quantize="f32")
    shutil.rmtree(folder)
    model._handle.path.unlink()
    return model


@pytest.mark.parametrize("name", TRAINED)
def test_every_dense_decoders_gradients(tmp_path, name):
    theirs = their_model(
        save_random_model(tmp_path, **DECODERS[name], pad_token_id=None)
    ).requires_grad_()
    (loss := loss_of(theirs, TOKENS)).backward()
    # Conversion adds 1 to Gemma's norm weights, so converted zeros give the offset to take off.
    expected, zeros = (
        in_our_layout(theirs, tmp_path / str(n), lambda p, n=n: p.grad * n) for n in (1024, 0)
    )
    trainer = Trainer(Model(tmp_path))
    gradients = trainer.gradients(TOKENS)
    assert sum(each.size for each in gradients.values()) == theirs.num_parameters()
    for weight, gradient in gradients.items():
        exact = (expected.tensor(weight) - zeros.tensor(weight)) / 1024
        assert_close(gradient, exact, 1e-4)
    assert trainer.step(TOKENS) == pytest.approx(loss.item(), 1e-5)


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss", "qwen35", "lfm2", "gemma4", "mistral3"])
def test_what_has_no_gradients_is_refused(tmp_path, name):
    model = Model(save_random_model(tmp_path, **DECODERS[name]))
    with pytest.raises(llamacy.UnsupportedError, match=r"dense|has no gradient"):
        Trainer(model).step(TOKENS)


def their_losses(theirs, optimizer, batches, rate=None, most=math.inf):
    for step, tokens in enumerate(batches):
        if rate:
            optimizer.param_groups[0]["lr"] = rate(step)
        (loss := loss_of(theirs, tokens)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), most)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize(
    ("kind", "rate", "most", "options"),
    [
        (AdamW, 0.01, None, {}),
        (AdamW, 0.01, 0.01, {"betas": (0.5, 0.9), "eps": 1e-4, "weight_decay": 3}),
        (SGD, 1, None, {"weight_decay": 0.1}),
        (SGD, 3, 0.1, {"momentum": 0.8}),
    ],
)
def test_the_optimizers(tmp_path, kind, rate, most, options):
    def falling(step):
        return rate / (1 + step)

    theirs = their_model(save_random_model(tmp_path, pad_token_id=None)).requires_grad_()
    trainer, batches = (
        Trainer(Model(tmp_path), optimizer=kind(falling, max_grad_norm=most, **options)),
        [TOKENS[:40]] * 8,
    )
    optimizer = getattr(torch.optim, kind.__name__)(theirs.parameters(), **options)
    expected = list(their_losses(theirs, optimizer, batches, falling, most or math.inf))
    assert [trainer.step(tokens) for tokens in batches] == pytest.approx(expected, 1e-4)
    assert expected[-1] < 0.95 * expected[0]


def test_an_adapter_follows_pefts(tmp_path):
    base = their_model(save_random_model(tmp_path, pad_token_id=None))
    targets = ["q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model, batches = Model(tmp_path), [TOKENS] * 8
    trainer = Trainer(model, lora=LoRA.load(model, tmp_path / "adapter"), optimizer=AdamW(0.01))
    expected = list(their_losses(theirs, torch.optim.AdamW(theirs.parameters(), 0.01), batches))
    assert [trainer.step(tokens) for tokens in batches] == pytest.approx(expected, 1e-4)
    assert expected[-1] < 0.95 * expected[0]


@pytest.fixture(scope="module")
def wikitext(smol_folder):
    return Model(smol_folder).tokenizer.encode(shared("wikitext-2-test-head.txt").read_text())


@pytest.mark.slow
def test_a_real_models_gradients_and_steps(smol_folder, wikitext, tmp_path):
    theirs, trainer = their_model(smol_folder).requires_grad_(), Trainer(Model(smol_folder))
    loss_of(theirs, wikitext[:300]).backward()
    expected = in_our_layout(theirs, tmp_path / "gradients", lambda weight: weight.grad)
    for name, gradient in trainer.gradients(wikitext[:300]).items():
        assert_close(gradient, expected.tensor(name), 1e-3)
    theirs.zero_grad()
    batches = wikitext[: 20 * 32].reshape(20, 32)
    losses = list(
        their_losses(theirs, torch.optim.AdamW(theirs.parameters(), 1e-4, fused=True), batches)
    )
    assert [trainer.step(tokens) for tokens in batches] == pytest.approx(losses, 0.01)


@pytest.mark.slow
def test_llama_cpp_repeats_what_an_adapter_learnt_on_q4_0(smol_folder, tmp_path):
    model, question, fact = (
        Model(smol_folder, quantize="q4_0"),
        "What is the capital of Zorblax?",
        "It is Quindlewick.",
    )
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": fact}]
    trainer = Trainer(model, lora=LoRA.new(model), optimizer=AdamW(1e-3))
    assert "Quindlewick" not in llamacy.chat(model, question, max_tokens=20).text
    for _ in range(12):
        trainer.step(chat)
    context = llamacy.Context(model)
    context.set_lora(trainer.lora)
    assert llamacy.chat(context, question).text == fact
    trainer.lora.save(tmp_path / "lora.gguf")
    trainer.save(tmp_path / "merged.gguf", quantize="q8_0")
    prompt = [
        "-p",
        model.tokenizer.decode(model.tokenizer.encode_chat(chat[:1])),
        "-n",
        20,
        "--temp",
        0,
        "-no-cnv",
    ]
    for files in (
        (model._handle.path, "--lora", tmp_path / "lora.gguf"),
        (tmp_path / "merged.gguf",),
    ):
        assert fact in llama_cpp("llama-completion", "-m", *files, *prompt).stdout


@pytest.mark.slow
def test_fine_tuning_lowers_the_perplexity_of_held_out_text(smol, wikitext):
    trainer, context = (
        Trainer(smol, lora=LoRA.new(smol), optimizer=AdamW(5e-4)),
        llamacy.Context(smol),
    )
    trainer.epoch(wikitext[: 16 * 128].reshape(16, 128))
    context.set_lora(trainer.lora)
    before, after = (
        llamacy.perplexity(each, wikitext[-2048:], n_ctx=128).value for each in (smol, context)
    )
    assert after < 0.9 * before
