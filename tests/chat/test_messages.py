"""Nothing in a message is left out in silence, and a tool's result is data."""

import json

import pytest

from llamacy.chat.messages import prepare_chat

USER = {"role": "user", "content": "Hi"}
CALL = {"type": "function", "function": {"name": "clock", "arguments": {"due": None, "id": 1}}}
ONLY_USERS = "{% for m in messages if m.role == 'user' and m.content is string %}{{ m.content }}"


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "User", "content": "More"}, "role is 'User'"),
        ({"role": "assistant", "content": "", "tool_calls": [CALL]}, "the call of clock"),
        ({"role": "assistant", "content": "", "function_call": CALL["function"]}, "function_call"),
        (USER | {"images": ["cat.png"]}, "the images of message 1"),
        (USER | {"content": [{"type": "foo"}]}, "the type 'foo'"),
    ],
)
def test_what_a_template_leaves_out_is_named(model, message, named):
    with pytest.warns(UserWarning, match=named):
        model.tokenizer.encode_chat([USER, message], chat_template=ONLY_USERS + "{% endfor %}")


@pytest.mark.parametrize(
    "result",
    [
        [],
        [{"type": "file", "name": "a.txt"}],
        [{"type": "profile"}],
        [{"type": "text", "text": "a", "url": "b"}],
    ],
    ids=json.dumps,
)
def test_a_result_that_looks_like_parts_stays_whole(result):
    assert prepare_chat([{"role": "tool", "content": result}]).plain[0]["content"] == result


def test_a_null_argument_stays_unless_the_messages_are_rows_of_one_table():
    chat = prepare_chat([USER | {"name": None}, {"role": "assistant", "tool_calls": [CALL]}])
    assert chat.plain[1]["tool_calls"] == [CALL]
