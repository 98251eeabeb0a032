"""The benchmark's bookkeeping, with a scripted peer. Nothing here depends on a time."""

import json
import subprocess
import sys

from support import TESTS

PEER = """#!{python}
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
better = "1" if flags["-p"] == "8" else "0"
print(json.dumps([{{"avg_ts": 50.0 if flags["-fa"] == better else 20.0}}], indent=2))
"""


def test_each_line_is_compared_with_the_peers_best_flags(tiny_path, tmp_path):
    peer, saved = tmp_path / "llama-bench", tmp_path / "run.json"
    peer.write_text(PEER.format(python=sys.executable))
    peer.chmod(0o755)
    flags = ["--llama-bench", peer, "-p", "8", "-n", "4", "--rounds", "2", "--json", saved]
    command = [sys.executable, TESTS.parent / "bench/compare.py", tiny_path, *flags]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = json.loads(saved.read_text())
    assert [(line["test"], line["flags"]["llama.cpp"]) for line in lines] == [
        ("pp8", "-fa 1"),
        ("tg4", "-fa 0"),
    ]
    for line in lines:
        assert line["rates"]["llama.cpp"] == [50, 50]
        assert f"to {max(line['rates']['llamacy']) / 50:.2f})" in table
