"""Results that are not finite, spellings that stay text, and schemas that could do harm."""

import datetime
import json
import math
from typing import Annotated, Literal

import numpy as np
import pytest
from formats.test_convert import CONFIG, WEIGHTS

import llamacy
from llamacy import Context, Model, Sampling
from llamacy.cli import main

from reference import tiny


def with_weights(tmp_path, smol_folder, name, change):
    from safetensors.numpy import save_file

    table = {"model.embed_tokens.weight": tiny.floats("table", 49152, 64)}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 49152}))
    (tmp_path / "tokenizer.json").symlink_to(smol_folder / "tokenizer.json")
    weights = WEIGHTS | table
    save_file(weights | {name: change(weights[name].copy())}, tmp_path / "model.safetensors")
    return Model(tmp_path)


def test_a_result_that_is_not_finite_names_its_input(tmp_path, smol_folder, smol, capsys):
    def spoil(table):
        table[smol.tokenizer.encode("bad")] = np.nan
        return table

    model = with_weights(tmp_path, smol_folder, "model.embed_tokens.weight", spoil)
    with pytest.warns(RuntimeWarning, match="text at index 1: the result is not finite") as caught:
        assert np.isnan(llamacy.embed(model, ["good", "bad", "bad"])).any(1).tolist() == [0, 1, 1]
    assert len(caught) == 1
    assert "kv_type" not in str(caught[0].message)
    with pytest.warns(RuntimeWarning, match="window at index 0"):
        assert math.isnan(llamacy.perplexity(model, "a b c d e f g h", n_ctx=8).value)

    embed = ["embed", "-m", str(tmp_path), "good", "bad"]
    assert main(embed) == 1
    assert "text 2: the result is not finite" in capsys.readouterr().err
    assert main([*embed, "--skip-errors"]) == 0
    assert "NaN," not in capsys.readouterr().out.replace("is NaN,", "")
    (tmp_path / "text").write_text("a b c d e f g h")
    assert main(["perplexity", "-m", str(tmp_path), "-f", str(tmp_path / "text"), "-c", "8"]) == 1
    assert "--kv-type f32" in capsys.readouterr().err


def test_a_cache_that_overflows(tmp_path, smol_folder):
    name = "model.layers.0.self_attn.v_proj.weight"
    model = with_weights(tmp_path, smol_folder, name, lambda values: values * 1e5)
    with pytest.warns(RuntimeWarning, match='not finite.*kv_type="f32"'):
        llamacy.score(model, "a", [" b"])
    assert np.isfinite(llamacy.score(Context(model, kv_type="f32"), "a", [" b"])).all()


@pytest.mark.parametrize(
    "task",
    [
        lambda m, text, **o: llamacy.embed(m, text, **o).tolist(),
        lambda m, text, **o: llamacy.perplexity(m, text, n_ctx=4, **o).value,
        lambda m, text, **o: llamacy.chat(m, text, max_tokens=0, **o).n_prompt_tokens,
        lambda m, text, **o: llamacy.Trainer(m, **o).evaluate([text]),
    ],
    ids=range(4),
)
def test_a_special_token_that_stays_text_is_warned_of(model, task, recwarn):
    parsed = task(model, "abc<|im_end|>", parse_special=True)
    assert not recwarn
    with pytest.warns(
        UserWarning, match=r"<\|im_end\|>, which stays text; pass parse_special=True"
    ):
        assert task(model, "abc<|im_end|>") != parsed


def chain(length, reference="#/$defs/a{}"):
    links = {
        f"a{i}": {"$anchor": f"a{i}", "type": "array", "items": {"$ref": reference.format(i + 1)}}
        for i in range(length)
    }
    return {"$defs": links | {f"a{length}": {"$anchor": f"a{length}"}}, "$ref": "#/$defs/a0"}


def test_a_schema_has_a_limit_on_its_depth_and_not_on_its_width(model):
    pytest.importorskip("llguidance")
    for schema in (chain(3000), json.dumps(chain(300)), chain(3000, "#a{}")):
        with pytest.raises(ValueError, match="the limit is 512"):
            llamacy.generate(model, "a", json_schema=schema)
    wide = {"$defs": {f"a{i}": {"type": "null"} for i in range(3000)}, "$ref": "#/$defs/a5"}
    assert llamacy.generate(model, "a", json_schema=wide).text == "null"
    cycle = {"type": "array", "items": {"$ref": "#"}}
    for schema in (chain(250), cycle):
        assert llamacy.generate(model, "a", json_schema=schema, max_tokens=1).text == "["


def test_a_finished_reply_validates_as_its_pydantic_class(model):
    pytest.importorskip("llguidance")
    pydantic = pytest.importorskip("pydantic")

    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]
        lives: Annotated[int, pydantic.Field(ge=1, le=9, alias="Lives")]

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        tricks: Annotated[set[Literal["sit", "beg"]], pydantic.Field(max_length=3)]

    class Home(pydantic.BaseModel):
        pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
        since: datetime.date | None
        place: tuple[bool, bool] = (True, True)

    sampling = Sampling(temperature=50, seed=range(30))
    for reply in llamacy.generate(model, ["a"] * 30, json_schema=Home, sampling=sampling):
        Home.model_validate_json(reply.text, extra="forbid")

    class Never(pydantic.BaseModel):
        answer: Annotated[bool, pydantic.AfterValidator(lambda _: int("no"))]

    with pytest.warns(UserWarning, match="fails its class's own checks"):
        llamacy.generate(model, "a", json_schema=Never)
