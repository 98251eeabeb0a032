import json
import re

import pytest

from llamacy import Sampling, chat, generate

from support import run_python

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

SHORT = {"type": "string", "maxLength": 5}
SCHEMAS = [
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"enum": ["é😀", "<|im_end|>", None, 1.5]},
    {
        "type": "array",
        "items": {"anyOf": [SHORT, {"type": "boolean"}]},
        "minItems": 1,
        "maxItems": 3,
    },
    {
        "type": "object",
        "properties": {"a b": {"$ref": "#/$defs/code"}, "rest": SHORT},
        "required": ["a b"],
        "additionalProperties": False,
        "$defs": {"code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"}},
    },
]


def wild(count):
    return Sampling(temperature=3, seed=range(count))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_finished_reply_validates_even_from_random_weights(model, schema):
    replies = generate(model, ["a"] * 60, json_schema=schema, sampling=wild(60))
    assert len({reply.text for reply in replies}) > 2
    for reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)
    solo = generate(
        model,
        "a",
        json_schema=json.dumps(schema),
        sampling=Sampling(temperature=3, seed=59),
        stream=True,
    )
    assert "".join(solo) == replies[-1].text


def test_a_real_model(smol):
    for reply in chat(smol, ["Give a code."] * 8, json_schema=SCHEMAS[3], sampling=wild(8)):
        jsonschema.validate(json.loads(reply.text), SCHEMAS[3])
    cut = chat(smol, "Give a code.", json_schema=SCHEMAS[3], max_tokens=2, logprobs=1)
    assert (cut.finish_reason, cut.text[:1]) == ("length", "{")
    assert cut.top_tokens[0, 0] == chat(smol, "Give a code.", max_tokens=1).tokens[0]


@pytest.mark.parametrize("pattern", [r" yes| no", r"[0-9]{1,3}(\.[0-9])?", "(日本|é){2}"])
def test_a_regex_with_a_sentencepiece_vocabulary(sentencepiece_model, pattern):
    model = sentencepiece_model
    for reply in chat(model, ["a"] * 20, regex=pattern, sampling=wild(20)):
        assert re.fullmatch(pattern, reply.text)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "("},
        {"regex": "(?<=a)b"},
        {"json_schema": "{"},
        {"json_schema": {"type": "text"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {}, "regex": "a"},
        {"regex": "a", "stop": "b"},
    ],
)
def test_what_cannot_be_enforced_is_refused(model, options, capfd):
    with pytest.raises(ValueError, match=r"constrain|json_schema"):
        generate(model, "a", stream=True, **options)
    assert capfd.readouterr() == ("", "")


def test_the_missing_extra_is_named(tiny_path):
    code = """
        import sys, llamacy
        sys.modules["llguidance"] = None
        llamacy.generate(llamacy.Model(sys.argv[1]), "a", regex="a")
    """
    assert '"json" extra' in run_python(code, tiny_path).stderr
