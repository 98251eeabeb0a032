"""What the server refuses, and how it lasts, on tiny models."""

import http.client
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from reference import tiny
from support import serving

pytest.importorskip("fastapi")
bodies = pytest.importorskip("llamacy.server.bodies")

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
NEVER_END = {"logit_bias": {str(token): -100 for token in range(256, 261)}}
ENDLESS = {"prompt": "Hi", "max_tokens": 10**6, "stream": True, **NEVER_END}


def send(server, path, body=None, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    data = json.dumps(body) if isinstance(body, dict | list) else body
    headers = {"Content-Type": "application/json"} | {
        name.replace("_", "-"): value for name, value in headers.items()
    }
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def ask(server, path, body=None, **headers):
    with closing(send(server, path, body, **headers)) as connection:
        response = connection.getresponse()
        assert not [name for name in response.headers if name.lower().startswith("access-control")]
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text


def metric(server, name):
    return int(re.search(rf"^llamacy_{name} (\d+)$", ask(server, "/metrics")[1], re.MULTILINE)[1])


def wait_until_running(server, count):
    deadline = time.monotonic() + 30
    while metric(server, "requests_running") != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def long_path(tmp_path_factory):
    template = "{# <tool_call> <think> #}{{ tools | tojson if tools }}" + tiny.CHATML
    metadata = {"llama.context_length": 10**6, "tokenizer.chat_template": template}
    return tiny.write_llama(tmp_path_factory.mktemp("long") / "long.gguf", metadata=metadata)


@pytest.fixture(scope="module")
def server(long_path):
    with serving(long_path, "-t", 1, "-c", 400) as process:
        yield process


IMAGE = {"type": "image_url", "image_url": {"url": "file:///nowhere.png"}}
REMOTE = {"type": "json_schema", "json_schema": {"schema": {"$ref": "file:///nowhere.json"}}}
HUGE = {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 2**20}}}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, HI | {"audio": {"voice": "alloy"}}, "audio"),
        (CHAT, HI | {"store": True}, "store"),
        (CHAT, HI | {"temperature": -1}, "temperature"),
        (CHAT, HI | {"temperature": "hot"}, "temperature"),
        (CHAT, HI | {"n": 129}, "n: "),
        (CHAT, HI | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, HI | {"logit_bias": {"999": 1}}, "logit_bias"),
        (CHAT, HI | {"tools": [{"type": "web_search"}]}, "tools"),
        (CHAT, HI | {"tool_choice": "required"}, "tool_choice"),
        (CHAT, HI | {"response_format": REMOTE}, "nowhere.json"),
        (CHAT, HI | {"response_format": HUGE}, "the limit is 1048576"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 500}]}, "400"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "function_call": 1}]}, "leaves out"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "images"),
        (CHAT, HI | {"tool_choice": {"type": "function", "function": {"name": "auto"}}}, "auto"),
        (CHAT, '{"messages": [{"role": "user", "a": ' + "[" * 700 + "]" * 700 + "}]}", "deep"),
        (CHAT, {}, "messages"),
        (CHAT, [], "JSON object"),
        (CHAT, "{", "JSON object"),
        (CHAT, "[" * 100000, "body"),
        (TEXT, {"prompt": "Hi", "suffix": "end"}, "suffix"),
        (TEXT, {"prompt": "Hi", "best_of": 3}, "best_of"),
        (TEXT, {"prompt": [999]}, "999"),
        (TEXT, {"prompt": ["a"] * 100, "n": 100}, "limit of 2048"),
        (TEXT, {"prompt": "\ud800"}, "surrogate"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "rank"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_request_is_named(path, body, named, server):
    status, response = ask(server, path, body)
    assert status == 400
    assert named in response["error"]["message"]


def test_each_field_of_openais_is_taken_or_is_known_to_be_refused():
    types = pytest.importorskip("openai.types")
    from openai.types.chat import completion_create_params as chat

    def lacking(theirs, ours):
        return set(theirs.__annotations__) - set(ours.model_fields)

    refused = {"audio", "function_call", "functions", "moderation", "web_search_options"}
    assert lacking(chat.CompletionCreateParamsBase, bodies.ChatRequest) <= refused
    assert not lacking(
        types.completion_create_params.CompletionCreateParamsBase, bodies.TextRequest
    )
    assert not lacking(types.EmbeddingCreateParams, bodies.EmbeddingRequest)


def test_the_guards(long_path):
    with serving(long_path, "--api-key", "secret", "--max-requests", 2) as server:
        key = {"Authorization": "Bearer secret"}
        assert server.url.startswith("http://127.0.0.1:")
        assert ask(server, "/health") == (200, {"status": "ok"})
        assert ask(server, CHAT, HI)[0] == ask(server, "/metrics")[0] == 401
        assert ask(server, CHAT, HI, Authorization="Bearer wrong")[0] == 401
        assert ask(server, CHAT, HI, Origin="http://example.org", **key)[0] == 200
        assert ask(server, CHAT, HI, Host="example.org", **key)[0] == 403
        assert ask(server, CHAT, HI, Content_Type="text/plain", **key)[0] == 415
        assert ask(server, CHAT, "", Content_Length=str(2**24 + 1), **key)[0] == 413
        assert ask(server, CHAT, iter([b" " * 2**24, b"{}"]), **key)[0] == 413
        assert ask(server, "/v1/other", **key)[0] == 404
        with closing(send(server, TEXT, ENDLESS, **key)) as first:
            with closing(send(server, TEXT, ENDLESS, **key)) as second:
                assert first.getresponse().status == second.getresponse().status == 200
                assert ask(server, CHAT, HI, **key)[0] == 429
            while (status := ask(server, CHAT, HI, **key)[0]) == 429:
                time.sleep(0.01)
            assert status == 200


def test_a_client_that_leaves_frees_its_sequence(long_path):
    with serving(long_path, "-t", 1) as server:
        for stream in (True, False):
            with closing(send(server, TEXT, ENDLESS | {"stream": stream})):
                wait_until_running(server, 1)
            wait_until_running(server, 0)


def test_sigterm_lets_replies_finish(long_path):
    with serving(long_path, "-t", 1) as server:
        body = ENDLESS | {"max_tokens": 4000, "stream": False}
        with closing(send(server, TEXT, body)) as connection:
            wait_until_running(server, 1)
            server.send_signal(signal.SIGTERM)
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 4000
        assert server.wait(30) == 0


def test_a_silent_request_gets_the_models_advice(tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf", metadata={"general.sampling.temp": 1.5})
    with serving(path) as server:

        def text(**options):
            body = {"prompt": "Hi", "seed": 1, **NEVER_END, **options}
            return ask(server, TEXT, body)[1]["choices"][0]["text"]

        assert text() == text(temperature=1.5) == text(temperature=None) != text(temperature=0)


def test_reasoning_comes_apart(tmp_path):
    metadata = {"tokenizer.chat_template": tiny.CHATML + "<think>"}
    path = tiny.write_scripted(
        tmp_path / "m.gguf", [b"Hm.", b"</think>", b"Yes"], metadata=metadata
    )
    with serving(path) as server:
        message = ask(server, CHAT, HI)[1]["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes")
        body = HI | {"reasoning_effort": "none", "max_tokens": 20}
        assert "reasoning_content" not in ask(server, CHAT, body)[1]["choices"][0]["message"]
    command = [sys.executable, "-m", "llamacy", "run", "-m", path, "Hi"]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.stdout, "Hm." in done.stderr) == ("Yes\n", True)


def test_schemathesis_finds_no_server_error(server, tmp_path):
    pytest.importorskip("schemathesis")
    command = [Path(sys.executable).with_name("schemathesis"), "run", server.url + "/openapi.json"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "30"]
    command += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 300


@pytest.mark.parametrize("count", [1000, pytest.param(10000, marks=pytest.mark.slow)])
def test_memory_and_the_cache_stay_flat(count, long_path):
    def request(index):
        body = {"prompt": f"{index % 7} and {index}", "max_tokens": 4, "stream": index % 2 == 0}
        if index % 5:
            assert ask(server, TEXT, body)[0] == 200
            return
        with closing(send(server, TEXT, ENDLESS | {"prompt": body["prompt"]})) as connection:
            assert connection.getresponse().readline().startswith(b"data: ")

    def usage_after(indices):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(request, indices))
        wait_until_running(server, 0)
        assert metric(server, "requests_waiting") == 0
        assert metric(server, "cache_tokens") <= 2000
        folder = Path(f"/proc/{server.pid}")
        kilobytes = int(re.search(r"VmRSS:\s*(\d+)", (folder / "status").read_text())[1])
        return kilobytes, len(list((folder / "fd").iterdir()))

    with serving(long_path, "-t", 1, "-c", 2000) as server:
        before, after = usage_after(range(500)), usage_after(range(500, 500 + count))
    print("kilobytes and open files:", before, after)
    assert after[0] - before[0] < 4096
    assert after[1] <= before[1] + 2
