import subprocess
import sys

import pytest

from support import TESTS


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("def test_b(): pytest.skip('built without cuda')", 0),
        ("def test_b(): pytest.skip('not today')", 1),
        ("pytest.importorskip('no_such_oracle')", 1),
    ],
)
def test_a_skip_that_is_not_listed_fails_the_run(tmp_path, body, status):
    (tmp_path / "test_a.py").write_text("def test_a(): pass")
    (tmp_path / "test_b.py").write_text(f"import pytest\n{body}")
    options = ["-o", f"pythonpath='{TESTS}'", "-p", "skips", "--only-listed-skips"]
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "NOT LISTED" in done.stdout) == (status, bool(status)), done.stdout
