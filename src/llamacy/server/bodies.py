"""The bodies of requests. A field that is not listed here is refused by its name."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

MAX_INPUTS = 2048  # in one request: prompts times `n`, texts, or documents
MAX_SCHEMA_BYTES = 1 << 20  # of a response's schema or regex, and of all the tools
MAX_TOP_LOGPROBS = 128


def _within_limit(value: Any) -> Any:
    if (size := len(json.dumps(value))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it has {size} bytes; the limit is {MAX_SCHEMA_BYTES}")
    return value


_Limited = AfterValidator(_within_limit)
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_NTop = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=1024)]
_Inputs = Annotated[list[str] | list[list[int]], Field(min_length=1, max_length=MAX_INPUTS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_left_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class _Body(_Strict):
    # A server has one model, and keeps no record of its users.
    model: str = ""
    user: str = ""


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(_Body):
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    # OpenAI's API lacks these.
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    regex: Annotated[str, _Limited] | None = None


class TextRequest(Generation):
    prompt: str | Annotated[list[int], Field(min_length=1)] | _Inputs
    max_tokens: _Count | None = 16
    echo: bool = False
    logprobs: _NTop | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class NamedSchema(_Strict):
    name: str = ""
    description: str = ""
    json_schema: Annotated[dict[str, Any], _Limited, Field(alias="schema")] = {}
    strict: bool = True  # A reply is always held to its schema.


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _Name(_Strict):
    name: str


class NamedChoice(_Strict):
    type: Literal["function"]
    function: _Name


def _functions_only(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict):
        raise ValueError('a tool must have the type "function", and a "function"')
    if not isinstance(function.get("name"), str):
        raise ValueError("a function must have a name")
    return tool


_Tool = Annotated[dict[str, Any], AfterValidator(_functions_only)]


class ChatRequest(Generation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _NTop = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[list[_Tool], _Limited] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    # Only their usual values can be honoured.
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    verbosity: Literal["medium"] = "medium"
    # These are labels and hints, which change no reply.
    metadata: dict[str, Any] = {}
    prediction: dict[str, Any] = {}
    prompt_cache_key: str = ""
    prompt_cache_options: dict[str, Any] = {}
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    # OpenAI's API lacks these.
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    max_reasoning_tokens: _Count | None = None


class EmbeddingRequest(_Body):
    input: str | Annotated[list[int], Field(min_length=1)] | _Inputs
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    # OpenAI's API lacks these.
    prompt_name: str | None = None
    truncate: bool = False


class Document(_Strict):
    text: str


class RerankRequest(_Body):
    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False
