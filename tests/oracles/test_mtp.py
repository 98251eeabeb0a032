"""Qwen3.5's head for multi-token prediction, against transformers' MtpLayer on random weights."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llamacy import Context, Model
from llamacy._support.resource import handle_of
from llamacy.engine.guessers import HeadGuesser
from llamacy.engine.guesses import Guesses
from llamacy.runtime.executor import never

from reference.checkpoints import save_random_model, transformers
from reference.decoders import USUAL
from support import assert_close, some_tokens

torch = pytest.importorskip("torch")
# What a published checkpoint calls the parts of an MtpLayer.
PUBLISHED = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def add_head(folder, base):
    index = base.config.layer_types.index("full_attention")
    head = transformers.modeling_layers.MtpLayer(
        base.config, type(base.layers[index]), type(base.norm), index
    )
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name, weight in head.named_parameters():
        torch.nn.init.normal_(weight, std=0.1)
        part, rest = name.split(".", 1)
        tensors[f"mtp.{PUBLISHED[part]}.{rest}"] = weight.detach().numpy()
    save_file(tensors, folder / "model.safetensors")
    return head.eval()


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
@torch.no_grad()
def test_the_head_and_its_chain_of_guesses(tmp_path, name):
    folder, tokens = save_random_model(tmp_path, **USUAL[name]), some_tokens(12, 100)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    base, ids = theirs.model, torch.tensor(tokens).long()[None]
    head, hidden = add_head(folder, base), base(ids).last_hidden_state

    def their_head(ids, hidden):
        n_tokens = ids.shape[1]
        positions = torch.arange(n_tokens)[None]
        mask = torch.full((n_tokens, n_tokens), -torch.inf).triu(1)[None, None]
        angles = base.rotary_emb(hidden, positions.expand(3, 1, -1))
        return head(base.embed_tokens(ids), hidden, angles, mask, positions, None)

    executor = handle_of(Context(Model(folder), kv_type="f32"))
    guesser = HeadGuesser(executor, executor.definition.mtp)
    request = type("Request", (), {"tokens": tokens[:1], "forced_tokens": lambda _: ()})()
    guesses = Guesses(request)
    # Each step gives some tokens, and then two guesses are made, which the next step takes back.
    for start, end in ((1, 2), (2, 8), (8, 12)):
        guesses.record_hidden(hidden[0, start - 1 :].numpy())
        request.tokens = tokens[:end]
        guesses.start_over()
        read, states = ids[:, 1:end], hidden[:, : end - 1]
        for _ in range(3):
            assert guesser.can_continue(guesses)
            own = their_head(read, states)[:, -1:]
            logits = guesser.logits([guesses], never)[0]
            assert_close(logits, theirs.lm_head(own)[0, 0].numpy(), 1e-4)
            guesses.add(guess := int(np.argmax(logits)), guesser.kind)
            read, states = (
                torch.cat([read, torch.tensor([[guess]])], 1),
                torch.cat([states, own], 1),
            )
