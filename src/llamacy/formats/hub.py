"""Models on the Hugging Face hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llamacy._progress import Progress, Report, reporting
from llamacy.errors import UnsupportedError
from llamacy.formats import checkpoint
from llamacy.formats.files import cache_folder


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, checkpoint.CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all(path.exists() for path in checkpoint.weight_files(folder)) else None


def _marker(folder: Path) -> Path:
    """Exists once we have fetched all that the repository has at this commit."""
    return cache_folder() / f"{folder.name}.downloaded"


def _complete(folder: Path) -> bool:
    """Another program may have fetched only the files that it needed."""
    has_template = (
        folder / "chat_template.jinja"
    ).exists() or "chat_template" in checkpoint.read_json(folder / "tokenizer_config.json")
    has_rest = all(
        (folder / name).exists() for name in ("tokenizer.json", "generation_config.json")
    )
    return (has_template and has_rest) or _marker(folder).exists()


def _bar_class(report: Report) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            self.done, self.size = options.get("initial", 0), options.get("total") or 0
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            self.done += int(n or 0)
            report(self.done, max(self.size, self.done))

    return Bar


@contextmanager
def _quiet_client() -> Iterator[None]:
    """The hub's client otherwise prints advice, and each of its retries."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level == logging.WARNING:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _download(repo: str, revision: str | None, progress: Progress) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files

    def fetch(name: str, progress: Progress) -> Path:
        with reporting(progress, f"Downloading {name}", "B") as report:
            return Path(
                hf_hub_download(repo, name, revision=revision, tqdm_class=_bar_class(report))
            )

    names = set(list_repo_files(repo, revision=revision))
    if checkpoint.CONFIG not in names or not names & {checkpoint.WEIGHTS, checkpoint.INDEX}:
        raise UnsupportedError(
            f"{repo} has no safetensors model; for a GGUF file, download it and give its path"
        )
    folder = fetch(checkpoint.CONFIG, False).parent
    for name in sorted(names.intersection(checkpoint.SMALL_FILES)):
        fetch(name, False)
    for path in checkpoint.weight_files(folder):
        fetch(path.name, progress)
    cache_folder().mkdir(parents=True, exist_ok=True)
    _marker(folder).touch()
    return folder


def hub_folder(repo: str, revision: str | None, progress: Progress) -> Path:
    """The repository's local folder. One that is already complete needs no network."""
    folder = None
    try:
        if (folder := _cached_folder(repo, revision)) and _complete(folder):
            return folder
        with _quiet_client():
            return _download(repo, revision, progress)
    except Exception as error:
        # The client's own errors and its HTTP library's have no common base.
        if not type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore")):
            raise
        if folder:
            return folder
        reason = " ".join(str(error).split())[:300]
        raise FileNotFoundError(
            f"{repo} is not a local path, and could not be fetched from huggingface.co: {reason}"
        ) from error
