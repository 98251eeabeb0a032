"""Training against PyTorch and PEFT, and its files in llama.cpp."""

import copy
import math
import re
import runpy
import shutil
import warnings

import numpy as np
import pytest

import llamacy
from llamacy import SGD, AdamW, Batch, Context, LoRA, Model, Trainer

from fuzz.requests import random_lora
from reference.checkpoints import as_batch, save_random_model, their_model, torch, transformers
from reference.decoders import DECODERS
from reference.encoders import T5S
from support import TESTS, all_logits, assert_close, llama_cpp, shared, some_tokens

peft = pytest.importorskip("peft")
# PyTorch's threads spin, and take ten times as long when other tests have the cores.
torch.set_num_threads(1)
TOKENS = some_tokens(300, 211)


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


@pytest.mark.parametrize("name", DECODERS)
def test_every_decoders_gradients(tmp_path, name):
    padding = {} if "gemma4" in name else {"pad_token_id": None}
    folder = save_random_model(tmp_path, **DECODERS[name] | padding)
    theirs, tokens = their_model(folder).requires_grad_(), TOKENS[TOKENS != 1]
    (loss := loss_of(theirs, tokens)).backward()

    def converted(factor):
        def value_of(weight):
            return torch.zeros_like(weight) if weight.grad is None else factor * weight.grad

        return in_our_layout(theirs, tmp_path / str(factor), value_of)

    # Conversion adds 1 to Gemma's norm weights, so converted zeros give the offset to take off.
    logs = [weight for name, weight in theirs.named_parameters() if "A_log" in name]
    for weight in logs:
        weight.grad *= 100 / 1024
    expected, zeros = converted(1024), converted(0)
    trainer = Trainer(model := Model(tmp_path))
    gradients = trainer.gradients(tokens)
    assert sum(each.size for each in gradients.values()) == theirs.num_parameters()
    for weight, gradient in gradients.items():
        exact = (expected.tensor(weight) - zeros.tensor(weight)) / 1024
        if weight.endswith("ssm_a"):
            # The file has -exp(A_log), whose slope is itself.
            exact, gradient = (
                np.log(-expected.tensor(weight)) / 100,
                gradient * model.tensor(weight),
            )
        # transformers computes a recurrence in chunks, in float32 whatever its weights are.
        assert_close(gradient, exact, 1e-3 if logs else 1e-4)
    assert trainer.step(tokens) == pytest.approx(loss.item(), 1e-5)


@pytest.mark.parametrize("name", DECODERS)
def test_an_exported_adapter_has_our_logits_and_gradients_in_peft(tmp_path, name):
    folder = save_random_model(tmp_path / "model", **DECODERS[name])
    model, tokens = Model(folder), TOKENS[:90]
    has_experts = any("_exps" in name for name in model._handle.weights.entries)
    cases = [None, "all-linear"] + [["*_exps.weight", "*ffn_gate_inp.weight"]] * has_experts
    for targets in cases:
        # This seed gives rank 3. With rank 1 no order of the ranks could be wrong, and a shared
        # expert's gate would have a gradient of one number, which may cancel to rounding error.
        lora = random_lora(model, 2, targets=targets)
        lora.save_peft(tmp_path / "lora")
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*adapter keys")
            theirs = peft.PeftModel.from_pretrained(
                their_model(folder), tmp_path / "lora", is_trainable=True
            )
        expected = theirs.eval()(as_batch(tokens)).logits[0].detach().numpy()
        for each in (lora, LoRA.load(model, tmp_path / "lora")):
            context = Context(model, kv_type="f32")
            context.set_lora(each)
            assert_close(context.decode(Batch(tokens, output="all")).logits, expected, 1e-4)
        assert np.abs(all_logits(model, tokens) - expected).max() > 1e-3 * np.abs(expected).max()

        # Their gradients come back in our layout as the weights of an adapter.
        loss_of(theirs, tokens).backward()
        as_read = LoRA.load(model, tmp_path / "lora")
        for weight in (each for each in theirs.parameters() if each.requires_grad):
            weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
        theirs.save_pretrained(tmp_path / "gradients")
        exact = LoRA.load(model, tmp_path / "gradients").weights
        for weight, gradient in Trainer(model, lora=as_read).gradients(tokens).items():
            # A gate and its up share PEFT's A, and so each has a part of its gradient.
            if weight.endswith("lora_b") or not re.search("ffn_(gate|up)", weight):
                assert_close(gradient, exact[weight], 1e-3)


@pytest.mark.parametrize("name", T5S)
def test_an_exported_adapter_of_t5(tmp_path, name):
    model = Model(folder := save_random_model(tmp_path / "model", **T5S[name]))
    (lora := random_lora(model, 2)).save_peft(tmp_path / "lora")
    theirs = peft.PeftModel.from_pretrained(their_model(folder, "ForSeq2SeqLM"), tmp_path / "lora")
    source, reply = as_batch(TOKENS[:30]), as_batch(TOKENS[30:50])
    expected = theirs(input_ids=source, decoder_input_ids=reply).logits[0].detach().numpy()
    context = Context(model, kv_type="f32")
    context.set_lora(lora)
    context.encode(TOKENS[:30])
    assert_close(context.decode(Batch(TOKENS[30:50], output="all")).logits, expected, 1e-4)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "gemma3", "qwen35moe", "granitehybrid"])
def test_log_probabilities_weights_and_input_gradients(tmp_path, name):
    theirs = their_model(save_random_model(tmp_path, **DECODERS[name]))
    trainer, tokens = Trainer(Model(tmp_path), trainable="blk.0.attn_norm.weight"), TOKENS[:50]
    labels = np.where((np.arange(50) > 9) & (np.arange(50) < 44), tokens, -100)
    vectors = theirs.get_input_embeddings()(as_batch(tokens)).requires_grad_()
    logits = theirs(inputs_embeds=vectors).logits[0].double()
    logprobs = logits.log_softmax(-1)[range(9, 43), tokens[10:44].tolist()]
    assert_close(trainer.logprobs(tokens, labels), logprobs.detach().numpy(), 1e-5)
    (-logprobs.mean()).backward()
    assert_close(trainer.input_gradients(tokens, labels), vectors.grad[0].numpy(), 1e-4)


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


def test_the_dpo_example_follows_pytorch(smol_folder, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(TESTS.parent / "examples" / "dpo.py"))
    LoRA.new(example["model"], targets=["q_proj", "v_proj"]).save_peft(tmp_path)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path, is_trainable=True, dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)

    def logprob(item):
        prompt, completion = (tokenizer(item[key]).input_ids for key in ("prompt", "completion"))
        completion.append(tokenizer.eos_token_id)
        logits = theirs(as_batch(prompt + completion)).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(completion)), completion].sum()

    with torch.no_grad():
        before = [logprob(chosen) - logprob(rejected) for chosen, rejected in example["pairs"]]
    optimizer = torch.optim.AdamW(
        [each for each in theirs.parameters() if each.requires_grad], 5e-4
    )
    for step, ours in enumerate(example["losses"]):
        chosen, rejected = example["pairs"][step % 4]
        margin = example["BETA"] * (logprob(chosen) - logprob(rejected) - before[step % 4])
        (loss := -torch.nn.functional.logsigmoid(margin)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert ours == pytest.approx(loss.item(), 0.01)
    assert len(example["losses"]) == 20
    assert example["losses"][-1] < 0.1
