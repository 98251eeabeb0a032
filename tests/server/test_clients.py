"""Real clients against a real server, with published models."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import llamacy

from support import GRANITE, hub_folder, serving

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
# The client marks the route of plain completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gets the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}


class Capital(pydantic.BaseModel):
    city: str
    coastal: bool


def connect(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def granite():
    with llamacy.Model(hub_folder(GRANITE), quantize="q8_0") as model:
        yield model


@pytest.fixture(scope="module")
def server(granite):
    with serving(hub_folder(GRANITE), "-q", "q8_0", "--name", "granite") as process:
        yield process


@pytest.fixture
def client(server):
    with connect(server) as connected:
        yield connected


def test_a_chat_is_the_librarys(client, granite):
    assert [model.id for model in client.models.list()] == ["granite"]
    assert client.models.retrieve("granite").id == "granite"
    expected = llamacy.chat(granite, QUESTION, max_tokens=20, logprobs=2)
    options = {"model": "granite", "messages": QUESTION, "logprobs": True, "top_logprobs": 2}
    response = client.chat.completions.create(**options, max_completion_tokens=20)
    openai.types.chat.ChatCompletion.model_validate(response.to_dict(), strict=True)
    (choice,) = response.choices
    assert "Paris" in expected.text
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    scores = choice.logprobs.content
    assert "".join(score.token for score in scores) == expected.text
    assert np.array_equal(np.float32([s.logprob for s in scores]), expected.logprobs)
    tops = [[top.logprob for top in score.top_logprobs] for score in scores]
    assert np.array_equal(np.float32(tops), expected.top_logprobs)

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options=usage)
    streamed = [chunk.choices[0] for chunk in chunks]
    assert len(streamed) > 2
    assert (streamed[0].delta.role, streamed[0].logprobs) == ("assistant", None)
    assert "".join(each.delta.content or "" for each in streamed) == expected.text
    assert [score for each in streamed[1:] for score in each.logprobs.content] == scores
    assert [each.finish_reason for each in streamed[-2:]] == [None, "stop"]
    assert last.usage.prompt_tokens == expected.n_prompt_tokens
    assert last.usage.completion_tokens == len(expected.tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == expected.n_prompt_tokens - 1


def test_sampled_completions_are_the_librarys(client, granite):
    prompts, options = ["Once upon a time", "The sea"], {"n": 2, "max_tokens": 8, "stop": ","}
    sampling = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "presence_penalty": 0.5}
    expected = llamacy.generate(granite, prompts, sampling=llamacy.Sampling(**sampling), **options)
    expected = [reply.text for replies in expected for reply in replies]
    options |= {"model": "granite", "prompt": prompts, **sampling}
    assert [choice.text for choice in client.completions.create(**options).choices] == expected
    texts = [""] * 4
    for chunk in client.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_parse(client):
    response = client.chat.completions.parse(model="m", messages=QUESTION, response_format=Capital)
    assert response.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_of_a_tool_call(stream, client):
    def ask():
        options = {"model": "m", "messages": messages, "tools": [WEATHER], "max_tokens": 60}
        if not stream:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    choice = ask()
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    messages += [choice.message, result]
    assert "17" in ask().message.content


def test_langchain(server):
    chat_openai = pytest.importorskip("langchain_openai").ChatOpenAI
    model = chat_openai(base_url=server.url + "/v1", api_key="none", model="m", max_tokens=60)
    assert "Paris" in model.invoke(QUESTION).content
    assert "Paris" in "".join(chunk.content for chunk in model.stream(QUESTION))
    assert model.with_structured_output(Capital).invoke(QUESTION).city == "Paris"
    (call,) = model.bind_tools([WEATHER]).invoke("What is the weather in Oslo?").tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Oslo"})


def test_lm_eval_gets_the_scores_that_it_gets_in_process(server, granite):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from llamacy.integrations.lm_eval import LlamacyLM

    url, folder = server.url + "/v1/completions", str(hub_folder(GRANITE))
    remote = LocalCompletionsAPI(base_url=url, model=folder, batch_size=2)
    local = LlamacyLM(granite)

    def both(kind, *arguments):
        requests = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return getattr(remote, kind)(requests), getattr(local, kind)(requests)

    prompt = "The capital of France is"
    scores = both("loglikelihood", (prompt, " Paris"), (prompt, " a small town"), ("1, 2,", " 3"))
    np.testing.assert_allclose(*scores, rtol=1e-12)
    assert [greedy for _, greedy in scores[0]] == [True, False, True]
    np.testing.assert_allclose(*both("loglikelihood_rolling", (prompt,)), rtol=1e-12)
    texts = both("generate_until", (prompt, {"until": [","], "max_gen_toks": 8}))
    assert texts[0] == texts[1] == [" Paris"]


def test_32_clients_get_what_each_gets_alone(tiny_path):
    def ask(index):
        messages = [{"role": "user", "content": "A shared start. " * (index % 4) + str(index)}]
        options = {"seed": index, "temperature": index % 3, "max_tokens": 60, "logprobs": True}
        response = client.chat.completions.create(model="m", messages=messages, **options)
        return response.choices[0].to_dict()

    with serving(tiny_path) as server, connect(server) as client, ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, range(32)))
        assert together == list(map(ask, range(32)))
    assert len({choice["message"]["content"] for choice in together}) > 20


def test_embeddings(minilm_folder):
    texts = ["Cats purr.", "The Nile flows north."]
    with llamacy.Model(minilm_folder) as model:
        expected, cut = llamacy.embed(model, texts), llamacy.embed(model, texts[0], dimensions=8)
    with serving(minilm_folder) as server, connect(server) as client:
        for options in ({}, {"encoding_format": "float"}):
            response = client.embeddings.create(model="m", input=texts, **options)
            assert np.array_equal(np.float32([row.embedding for row in response.data]), expected)
        assert response.usage.prompt_tokens == 13
        response = client.embeddings.create(model="m", input=texts[0], dimensions=8)
        assert np.array_equal(np.float32(response.data[0].embedding), cut)
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="m", prompt="Hi")


def test_rerank():
    folder = hub_folder("cross-encoder/ms-marco-MiniLM-L6-v2")
    query, documents = "Which way does the river run?", ["Cats purr.", "The Nile flows north."]
    with llamacy.Model(folder) as model:
        expected = llamacy.rerank(model, query, documents)
    with serving(folder) as server, connect(server) as client:
        body = {"query": query, "documents": documents, "top_n": 1, "return_documents": True}
        assert client.post("/rerank", body=body, cast_to=object)["results"] == [
            {"index": 1, "relevance_score": expected[1], "document": {"text": documents[1]}}
        ]
