"""Talking to huggingface.co through its own client: quietly, with a time-out and one bar a file."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llamacy._support.progress import Progress, Report, reporting


def _bar_class(report: Report) -> Any:
    """Returns a tqdm class for the hub's client, which calls `report` and draws nothing."""
    from tqdm import tqdm

    most_done = 0

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            self.done, self.size = options.get("initial", 0), options.get("total") or 0
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            # With Xet there are two bars, for the bytes received and for those written.
            nonlocal most_done
            self.done += int(n or 0)
            most_done = max(most_done, min(self.done, self.size or self.done))
            report(most_done, max(self.size, most_done))

    return Bar


@contextmanager
def _asking(repo: str) -> Iterator[None]:
    """Raises FileNotFoundError for the client's errors, and silences its advice and its logs."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level == logging.WARNING:
        logger.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        # The client's own errors and its HTTP library's have no common base.
        if not type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore")):
            raise
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        if isinstance(error, GatedRepoError):
            reason = f"it is gated. Accept its terms at https://huggingface.co/{repo}, and {log_in}"
        elif isinstance(error, RepositoryNotFoundError):
            reason = f"there is no such repository. If it is private, {log_in}"
        raise FileNotFoundError(
            f"{repo} is not a local path, and could not be fetched from huggingface.co: {reason}"
        ) from error
    finally:
        logger.setLevel(level)


def file_names(repo: str, revision: str | None) -> set[str]:
    from huggingface_hub import constants, list_repo_files

    answer: Future[list[str]] = Future()

    def ask() -> None:
        try:
            answer.set_result(list_repo_files(repo, revision=revision))
        except Exception as error:
            answer.set_exception(error)

    # The client's call has no time-out, so a thread makes it, which may be left waiting.
    with _asking(repo):
        threading.Thread(target=ask, daemon=True).start()
        seconds = min(3 * constants.HF_HUB_ETAG_TIMEOUT, threading.TIMEOUT_MAX)
        if not wait([answer], seconds).done:
            raise FileNotFoundError(f"{repo} is not a local path, and huggingface.co timed out")
        return set(answer.result())


def fetch(repo: str, name: str, revision: str | None, progress: Progress = False) -> Path:
    from huggingface_hub import hf_hub_download

    with _asking(repo), reporting(progress, f"Downloading {name}", "B") as report:
        return Path(hf_hub_download(repo, name, revision=revision, tqdm_class=_bar_class(report)))
