"""/v1/chat/completions."""

import asyncio
import json
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from llamacy.chat.options import ChatOptions
from llamacy.chat.parts import Part, ToolCall
from llamacy.server.bodies import ChatRequest, NamedChoice, ResponseFormat
from llamacy.server.choices import Choice, finite, make_replies, respond
from llamacy.server.served import Served
from llamacy.server.wire import Json
from llamacy.tasks.generation import chat_setup
from llamacy.tasks.guide import TOOL_CHOICES, can_reason
from llamacy.tasks.reply import Reply
from llamacy.tokenizer import Tokenizer, codec_of, templates_of

_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


class _ChatChoice(Choice):
    def __init__(self, index: int, reply: Reply, tokenizer: Tokenizer, has_scores: bool) -> None:
        super().__init__(index, reply)
        parser = reply.parser()
        assert parser
        self._parser, self._codec, self._has_scores = parser, codec_of(tokenizer), has_scores
        self._delta: Json = {"role": "assistant", "content": ""}
        self._n_calls = 0

    def _token(self, token: int, logprob: float) -> Json:
        data = self._codec.reply_bytes(token, False)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

    def _logprobs(self) -> Json:
        content = [
            self._token(token, logprob) | {"top_logprobs": list(map(self._token, *top))}
            for token, logprob, *top in self.take_scores()
        ]
        return {"content": content, "refusal": None}

    def _add(self, part: Part) -> None:
        if part.kind == "call":
            call = _call(part.value) | {"index": self._n_calls}
            self._delta.setdefault("tool_calls", []).append(call)
            self._n_calls += 1
        else:
            name = _FIELDS[part.kind]
            self._delta[name] = self._delta.get(name, "") + part.value

    def opening(self) -> Json | None:
        # OpenAI's client counts any log-probabilities in a choice's first chunk twice.
        if "role" not in self._delta:
            return None
        delta, self._delta = self._delta, {}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def chunk(self, is_over: bool) -> Json | None:
        for part in self._parser.feed(self.take_text()) + (
            self._parser.finish() if is_over else []
        ):
            self._add(part)
        if not (self._delta or is_over):
            return None
        delta, self._delta = self._delta, {}
        return {
            "index": self.index,
            "delta": delta,
            "logprobs": self._logprobs() if self._has_scores else None,
            "finish_reason": self.reply.finish_reason(self._n_calls > 0) if is_over else None,
        }

    def whole(self) -> Json:
        choice = self.chunk(True) or {}
        message = choice["message"] = choice.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return choice


def _json_schema(format: ResponseFormat) -> Json | None:
    if (format.type == "json_schema") != (format.json_schema is not None):
        raise ValueError('response_format has a json_schema if and only if that is its "type"')
    if format.json_schema:
        return format.json_schema.json_schema
    return {"type": "object"} if format.type == "json_object" else None


def _reasoning_options(body: ChatRequest, template: str) -> dict[str, Any]:
    effort, variables = body.reasoning_effort, dict(body.chat_template_kwargs)
    if effort not in (None, "none"):
        if not can_reason(template):
            raise ValueError("reasoning_effort cannot be honoured: this model does not reason")
        variables.setdefault("reasoning_effort", effort)
    thinking = variables.get("enable_thinking") if effort is None else effort != "none"
    return {"thinking": thinking, "template_args": variables}


def _choices(served: Served, body: ChatRequest) -> list[_ChatChoice]:
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true")
    tokenizer, choice = served.engine.model.tokenizer, body.tool_choice
    template = templates_of(tokenizer).source(ChatOptions(), bool(body.tools))
    messages = body.messages
    if "developer" not in template:  # OpenAI's newer name for the system's role
        messages = [m | {"role": "system"} if m.get("role") == "developer" else m for m in messages]
    if isinstance(choice, NamedChoice) and choice.function.name in TOOL_CHOICES:
        raise ValueError(f"tool_choice cannot name a tool {choice.function.name!r}")
    limits = (body.max_completion_tokens, body.max_tokens)
    options = chat_setup(
        served.engine,
        strict=True,
        parse_special=served.parse_special,
        continue_final_message=body.continue_final_message,
        tools=body.tools or None,
        tool_choice=choice.function.name if isinstance(choice, NamedChoice) else choice,
        max_reasoning_tokens=body.max_reasoning_tokens,
        max_tokens=min((limit for limit in limits if limit is not None), default=None),
        logprobs=body.top_logprobs if body.logprobs else None,
        json_schema=_json_schema(body.response_format),
        **_reasoning_options(body, template),
    )
    if not body.parallel_tool_calls:
        options["rules"] = replace(options["rules"], only_one_call=True)
    replies = make_replies(served, body, messages, **options)
    return [_ChatChoice(i, reply, tokenizer, body.logprobs) for i, reply in enumerate(replies)]


async def complete_chat(served: Served, body: ChatRequest) -> Response:
    choices = await asyncio.to_thread(_choices, served, body)
    kinds = ("chatcmpl", "chat.completion", "chat.completion.chunk")
    return await respond(served, body, choices, kinds)
