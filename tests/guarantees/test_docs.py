"""Every Python example in the docs runs. Those of one page share their variables."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from support import TESTS, serving

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SERVER = "http://127.0.0.1:8080"
EXTRAS = {
    "matplotlib": "matplotlib",
    "pandas": "pandas",
    "llguidance": "regex=|tools=",
    "openai": "openai",
    "sklearn": "sklearn",
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def skip_unless_installed(code):
    for module, sign in EXTRAS.items():
        if re.search(sign, code):
            pytest.importorskip(module)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, smol_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_unless_installed("".join(examples(page)))
    variables = {}
    with ExitStack() as stack:
        for example in examples(page):
            if SERVER in example:
                example = example.replace(SERVER, stack.enter_context(serving(smol_folder)).url)
            exec(compile(example, page.name, "exec"), variables)
    variables.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("agent", r"(?s)get_stock\(.*pears.*\b42\b"),
        ("beam_search", "cached for all 4 beams"),
        ("classify_table", r"(?s)garlic. +cooking.*star. +astronomy.*sets. +sport"),
        ("semantic_search", r"^ *\S+  Honey"),
        ("surprisal", r"barn \d\.\d  fell\. 1\d\.\d"),
        ("probe", r"first layer: 0\.[4-7]\d; at best: (1\.00|0\.9)"),
        ("induction_head", r"Layer 3, head 6 gives 7\d%"),
        ("grpo", r"from 0\.0\d to 0\.(1[4-9]|[2-9])"),
        ("endless_chat", r"Paris[^\n]*\n$"),
        ("logit_lens", r"predicts \[' Paris'"),
        ("steering", r"(?s)-0.1 .*\+0.0 .*\+0.1 [^\n]*excite"),
    ],
)
def test_the_example_programs(name, expected, smol_folder, tmp_path):
    skip_unless_installed((ROOT / "examples" / f"{name}.py").read_text())
    turns = "Tell me about the ocean.\n" * 8 + "What is the capital of France?\n"
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, input=turns, capture_output=True, text=True, cwd=tmp_path)
    assert re.search(expected, done.stdout), done.stdout + done.stderr


def test_the_example_programs_are_short():
    assert max(len(path.read_text().splitlines()) for path in ROOT.glob("examples/*.py")) < 50
