"""The hub and the two caches, with a stand-in for huggingface.co on loopback."""

import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from guarantees.test_stored_formats import write_folder

from llamacy import Model
from llamacy.formats import convert, hub, hub_client

from support import run_python

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.asked.append(path)
        repo = path.removeprefix("/api/models").split("/")[2]
        folder, status, headers = self.server.folder / repo, 200, {"X-Repo-Commit": COMMIT}
        if repo == "silent":
            self.server.stopping.wait()
            return
        names = [each.relative_to(folder).as_posix() for each in folder.rglob("*.*")]
        if "/tree/" in path and folder.exists():
            entries = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/") and folder.exists():
            siblings = [{"rfilename": name} for name in names]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode()
        elif repo == "gated" or not folder.exists():
            status, body = 401, b"{}"
            headers = {"X-Error-Code": "GatedRepo" if repo == "gated" else "RepoNotFound"}
        else:
            body = (folder / path.split("/", 5)[5]).read_bytes()
        self.send_response(status)
        headers |= {"ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.stopping = tmp_path, [], threading.Event()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.stopping.set()
        server.shutdown()


@pytest.fixture
def command(server, tmp_path):
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_CACHE": str(tmp_path / "downloads"),
        "HF_HUB_ETAG_TIMEOUT": "1",
        "LLAMACY_CACHE": str(tmp_path / "conversions"),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
    }
    code = "import sys, llamacy.cli; sys.exit(llamacy.cli.main())"

    def run(*arguments):
        done = run_python(code, *arguments, **environment)
        return done.stdout + done.stderr

    return run


def test_pull_list_and_rm(command, server, tmp_path):
    write_folder(tmp_path / "small")
    (tmp_path / "files").mkdir()
    for name in ("m-Q8_0.gguf", "m-F16.gguf"):
        convert.convert(tmp_path / "small", tmp_path / "files" / name, name[2:-5].lower(), False)
    converted = command("pull", "us/small", "-q", "q8_0").strip()
    assert Model(converted).n_vocab == 4
    assert all(path.stat().st_size for path in (tmp_path / "conversions").iterdir())
    kept, gone = (command("pull", f"us/files:{tag}").strip() for tag in ("F16", "q8_0"))
    listed = command("list")
    assert all(name in listed for name in ("MB  us/small", "MB  us/files", "MB  small-q8_0-"))

    assert "neither cache" in command("rm", "us/small", "them/small")
    of_one_file = command("pull", "us/files:Q8_0", "-q", "f32").strip()
    assert command("rm", "us/small", "us/files:Q8_0").count("freed") == 2
    assert "small" not in command("list")
    left = [path for path in (kept, gone, converted, of_one_file) if (tmp_path / path).exists()]
    assert left == [kept]


def test_an_unknown_architecture_is_refused_before_its_weights_come(command, server, tmp_path):
    (write_folder(tmp_path / "new") / "config.json").write_text('{"model_type": "rwkv9"}')
    assert "'rwkv9' is not supported" in command("pull", "us/new")
    assert not [path for path in server.asked if "safetensors" in path]


def test_a_hub_that_refuses_or_never_answers(command, tmp_path):
    write_folder(tmp_path / "gated")
    assert "gated. Accept its terms at" in (message := command("pull", "us/gated"))
    assert "hf auth login" in message
    assert "no such repository" in command("pull", "us/absent")
    assert "timed out" in command("pull", "us/silent")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["m-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf", "MTP/m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"], 0),
        (["m-Q4_K_M-imat.gguf", "m-Q4_K_M_L.gguf", "m-Q4_K_S-imat.gguf"], 0),
        (["m-Q4_K_M-v2.gguf", "m-Q4_K_M.gguf"], 1),
        (["imatrix.gguf", "m-imatrix.q4_k_m.gguf"], 1),
    ],
)
def test_the_file_that_a_tag_names(names, expected):
    assert hub.tagged(names, "Q4_K_M") == [names[expected]]


def test_two_bars_of_one_download_never_go_back():
    reports = []
    bar = hub_client._bar_class(lambda *both: reports.append(both))
    received, written = bar(total=100), bar(total=100)
    for each, count in ((received, 60), (written, 20), (received, 45), (written, 80)):
        each.update(count)
    assert reports == [(60, 100), (60, 100), (100, 100), (100, 100)]


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    def fill_the_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = write_folder(tmp_path / "model")
    monkeypatch.setenv("LLAMACY_CACHE", str(folder / "config.json" / "cache"))
    with pytest.raises(NotADirectoryError, match=r"config.json/cache cannot be written; LLAMACY_C"):
        Model(folder)
    monkeypatch.setenv("LLAMACY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(convert, "write_gguf", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*cache cannot be written; LLAMACY_CACHE"):
        Model(folder)
    assert not list((tmp_path / "cache").iterdir())
