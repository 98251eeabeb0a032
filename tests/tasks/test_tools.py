"""Tools and reasoning in `chat`: on random weights, where only the grammar keeps a reply valid."""

import asyncio
import dataclasses
import json
import pickle

import pytest

import llamacy
from llamacy.chat.reply_formats import FORMATS
from llamacy.chat.tools import prepare_tools

from reference import tiny

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")

SHORT = {"type": "string", "maxLength": 4}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": SHORT,
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
        "late": {"type": "boolean"},
        "note": {"anyOf": [{"enum": ["x", "y z"]}, {"type": "null"}]},
        "place": {
            "type": "object",
            "properties": {"name": SHORT},
            "required": ["name"],
            "additionalProperties": False,
        },
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
}
BOOK = {"type": "function", "function": {"name": "book", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
CALL = [b"<tool_call>", b'\n{"name": "clock", "arguments": {}}\n', b"</tool_call>"]


def template(sign="<tool_call>", opening=""):
    """ChatML with its tools, and the sign of a format."""
    return f"{{# {sign} <think> #}}{{{{ tools | tojson }}}}{tiny.CHATML}{opening}"


@pytest.fixture
def scripted(tmp_path):
    def load(pieces, opening=""):
        types = [1] * 256 + [3] * 5 + [4 if piece.startswith(b"<") else 1 for piece in pieces]
        metadata = {
            "tokenizer.chat_template": template(opening=opening),
            "tokenizer.ggml.token_type": types,
        }
        return llamacy.Model(tiny.write_scripted(tmp_path / "m.gguf", pieces, metadata=metadata))

    return load


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_always_follows_its_schema(format, model):
    replies = llamacy.chat(
        model,
        "Hi",
        tools=[BOOK, CLOCK],
        tool_choice="book",
        thinking=False,
        chat_template="{{ tools[0].function.name }} clock {# " + FORMATS[format].signs[0] + " #}",
        sampling=llamacy.Sampling(temperature=1, seed=1),
        max_tokens=500,
        n=12,
    )
    for reply in replies:
        assert (reply.finish_reason, reply.content) == ("tool_calls", ""), reply.text
        (call,) = reply.tool_calls
        assert call.name == "book"
        jsonschema.validate(call.arguments, PARAMETERS)
    assert len({json.dumps(reply.tool_calls[0].arguments) for reply in replies}) > 6


def test_the_parts_of_a_reply(scripted):
    model = scripted([b"<think>", b"Hm.", b"</think>", b"\nWait.", *CALL])
    reply = llamacy.chat(model, "Hi", tools=[CLOCK])
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm.", "Wait.", "tool_calls")
    assert reply.text == "<think>Hm.</think>\nWait." + b"".join(CALL).decode()
    function = {"name": "clock", "arguments": {}}
    assert reply.message == {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": call.id, "type": "function", "function": function}],
    }
    assert pickle.loads(pickle.dumps(reply)).message == reply.message
    assert "content" not in {field.name for field in dataclasses.fields(reply)} | set(vars(reply))
    assert llamacy.chat(model, "Hello", tools=[CLOCK]).tool_calls[0].id != call.id

    expected = [("reasoning", "Hm."), ("content", "Wait."), ("call", call)]
    assert list(llamacy.chat(model, "Hi", tools=[CLOCK], stream=True).parts()) == expected

    async def read(engine):
        return [p async for p in llamacy.chat(engine, "Hi", tools=[CLOCK], stream=True).parts()]

    with llamacy.Engine(model) as engine:
        assert asyncio.run(read(engine)) == expected

    for options in ({}, {"tools": [CLOCK], "tool_choice": "none"}):
        plain = llamacy.chat(model, "Hi", **options)
        assert (plain.tool_calls, plain.finish_reason) == ([], "stop")
    assert llamacy.generate(model, "Hi").content == reply.text


def test_a_call_of_another_tool_is_steered_to_ours(scripted):
    model = scripted([CALL[0], b'\n{"name": "other", "arguments": {}}\n', CALL[2]])
    assert llamacy.chat(model, "Hi", tools=[CLOCK], max_tokens=60).tool_calls[0].name == "clock"


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_constraint_binds_after_the_reasoning(opening, scripted):
    model = scripted(
        [b"<think>", b"Not a number.", b"</think>", b"Nor this"][bool(opening) :], opening
    )
    reply = llamacy.chat(model, "Hi", regex="[0-9]{3}", thinking=True)
    assert reply.reasoning == "Not a number."
    assert len(reply.content) == 3
    assert reply.content.isdigit()
    reply = llamacy.chat(model, "Hi", json_schema={"enum": [[1], [2]]}, thinking=True)
    assert (reply.reasoning, reply.finish_reason) == ("Not a number.", "stop")
    assert reply.parsed in ([1], [2])


def test_unless_reasoning_is_asked_for_the_whole_text_is_constrained(scripted):
    model = scripted([b"<think>", b"Hm.", b"</think>", b"Yes"])
    assert llamacy.chat(model, "Hi", regex="Yes|No").text in ("Yes", "No")


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_reasoning_ends_at_its_budget(budget, scripted):
    model = scripted([bytes([c, c]) for c in b"abcdefghij"], "<think>")
    reply = llamacy.chat(model, "Hi", max_reasoning_tokens=budget, max_tokens=30)
    assert (reply.reasoning or "") == "aabbccddee"[: 2 * budget]
    assert reply.content == "aabbccddeeffgghhiijj"


def test_parsed_is_an_instance_of_the_class(model):
    pydantic = pytest.importorskip("pydantic")

    class Answer(pydantic.BaseModel):
        sure: bool

    assert isinstance(llamacy.chat(model, "Hi", json_schema=Answer).parsed, Answer)
    with pytest.raises(ValueError, match="JSON"):
        _ = llamacy.chat(model, "Hi", json_schema=Answer, max_tokens=2).parsed


def with_parameters(parameters):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}


@pytest.mark.parametrize("sign", ["<tool_call>", "<parameter=", "<|tool_call>", "List of tools: "])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"tools": [CLOCK], "tool_choice": "book"}, r"the tools are \['clock'\]"),
        ({"tool_choice": "required"}, r"the tools are \[\]"),
        ({"tools": [CLOCK], "tool_choice": "required", "regex": "a"}, "no content to constrain"),
        ({"max_reasoning_tokens": -1}, "max_reasoning_tokens"),
        (with_parameters({"properties": 3}), "tool f"),
        (with_parameters({"properties": {"a": {"type": "colour"}}}), "tool f"),
        (with_parameters({"properties": {"a": {"$ref": "#/nowhere"}}}), "tool f|nowhere"),
    ],
)
def test_bad_options(options, message, sign, model):
    with pytest.raises(ValueError, match=message):
        llamacy.chat(model, "Hi", chat_template=template(sign), **options)


def test_a_template_of_an_unknown_format(model):
    options = {"tools": [CLOCK], "chat_template": template("none"), "max_tokens": 1}
    with pytest.warns(UserWarning, match="stays in the reply's content"):
        llamacy.chat(model, "Hi", **options)
    with pytest.raises(ValueError, match="cannot require one"):
        llamacy.chat(model, "Hi", tool_choice="required", **options)
    with pytest.raises(ValueError, match="does not show the model the tool"):
        llamacy.chat(model, "Hi", **options | {"chat_template": "{# <tool_call> #}" + tiny.CHATML})


def calls_with(model, sign, parameters):
    options = {"tool_choice": "f", "thinking": False, "chat_template": template(sign), "n": 6}
    # The bias closes strings and numbers soon.
    bias = dict.fromkeys(b'",}]<\n', 4)
    sampling = llamacy.Sampling(temperature=1, seed=2, logit_bias=bias)
    replies = llamacy.chat(model, "Hi", sampling=sampling, **options, **with_parameters(parameters))
    calls = [call.arguments for reply in replies for call in reply.tool_calls]
    assert calls
    return calls


def closed(**properties):
    return {"properties": properties, "required": [*properties], "additionalProperties": False}


@pytest.mark.parametrize("sign", ["<tool_call>", "<parameter="])
@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "anyOf": [closed(city=SHORT), closed(zip={"type": "boolean"})]},
        {"properties": {}, "required": ["city"], "additionalProperties": SHORT},
    ],
)
def test_arguments_that_no_one_list_of_properties_names(model, sign, parameters):
    for arguments in calls_with(model, sign, parameters):
        jsonschema.validate(arguments, parameters)


def test_a_tuple_has_its_length(model):
    pair = {"type": "array", "prefixItems": [{"type": "boolean"}] * 2}
    assert {len(each["a"]) for each in calls_with(model, "<tool_call>", closed(a=pair))} == {2}


@pytest.mark.parametrize(
    ("sign", "schema"),
    [
        ("<tool_call>", SHORT | {"pattern": "^(?!x)[a-z]+$"}),
        ("<parameter=", {"allOf": [{"type": "boolean"}, {"const": True}]}),
    ],
)
def test_what_cannot_be_enforced_is_named(model, sign, schema):
    with pytest.warns(UserWarning, match="calls of the tool f are not held to"):
        calls_with(model, sign, closed(a=schema))


def test_a_function_with_more_sections_and_open_arguments():
    def find(city: str, *rest: str, **options: int):
        """Finds.

        Args:
            city: The name.

        Example:
            find("x")
        """

    assert prepare_tools([find])[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The name."}},
        "required": ["city"],
    }


@pytest.mark.parametrize("sign", ["<tool_call>", "<|start_header_id|>ipython"])
def test_no_part_of_a_constrained_answer_is_taken_for_a_marker(model, sign):
    answer = {"name": "Use <tool_call> or <|python_tag|>."}
    reply = llamacy.chat(
        model,
        "Hi",
        tools=[CLOCK],
        chat_template=template(sign),
        json_schema={"const": answer},
        sampling=llamacy.Sampling(logit_bias={ord("{"): 100}),
    )
    assert (reply.parsed, reply.tool_calls) == (answer, [])
    assert llamacy.chat(model, "Hi", regex="<think>abc").content == "<think>abc"
