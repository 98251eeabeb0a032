"""Downloading models from the Hugging Face hub, or finding them in its local cache."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llamacy._support.files import cache_folder
from llamacy._support.progress import Progress, Report, reporting
from llamacy.errors import UnsupportedError
from llamacy.formats import hf_folder
from llamacy.gguf.shards import SHARD_NAME, shard_names


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, hf_folder.CONFIG, revision=revision)
    except ValueError:  # a malformed name, which the download will report
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    return folder if all(path.exists() for path in hf_folder.weight_files(folder)) else None


def _download_marker(folder: Path) -> Path:
    """Returns the path of the file that records that we fetched all we need of this commit."""
    return cache_folder() / f"{folder.name}.downloaded"


def _is_complete(folder: Path) -> bool:
    """Says whether a cached folder seems to have all its small files.

    Another program may have fetched only the files that it needed.
    """
    has_template = (folder / "chat_template.jinja").exists()
    if not has_template:
        has_template = "chat_template" in hf_folder.read_json(folder / "tokenizer_config.json")
    last = "generation_config.json" if has_template else "1_Pooling/config.json"
    has_rest = all((folder / name).exists() for name in ("tokenizer.json", last))
    return has_rest or _download_marker(folder).exists()


def _bar_class(report: Report) -> Any:
    """Returns a tqdm class for the hub's client, which calls `report` and draws nothing."""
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
    """Silences the warnings of the hub's client, which logs advice and each of its retries."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level == logging.WARNING:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _fetch(repo: str, name: str, revision: str | None, progress: Progress) -> Path:
    from huggingface_hub import hf_hub_download

    with reporting(progress, f"Downloading {name}", "B") as report:
        return Path(hf_hub_download(repo, name, revision=revision, tqdm_class=_bar_class(report)))


def _download_folder(repo: str, revision: str | None, progress: Progress) -> Path:
    from huggingface_hub import list_repo_files

    names = set(list_repo_files(repo, revision=revision))
    if hf_folder.CONFIG not in names or not names & {hf_folder.WEIGHTS, hf_folder.INDEX}:
        hint = f"; name one of its GGUF files, as in {repo}:Q4_K_M" if _gguf_models(names) else ""
        raise UnsupportedError(f"{repo} has no safetensors model{hint}")
    folder = _fetch(repo, hf_folder.CONFIG, revision, False).parent
    for name in sorted(names.intersection(hf_folder.SMALL_FILES)):
        _fetch(repo, name, revision, False)
    for path in hf_folder.weight_files(folder):
        _fetch(repo, path.name, revision, progress)
    cache_folder().mkdir(parents=True, exist_ok=True)
    _download_marker(folder).touch()
    return folder


def _gguf_models(names: Iterable[str]) -> list[str]:
    """Returns the names of the GGUF files that are language models, one shard for each."""
    whole = (n for n in names if n.endswith(".gguf") and not re.search("mmproj|imatrix", n))
    return sorted({SHARD_NAME.sub(r"\1-00001-of-\2.gguf", name) for name in whole})


def _tagged(names: Iterable[str], tag: str) -> list[str]:
    """Returns the GGUF models whose names end in `tag`, such as "Q4_K_M"."""
    pattern = rf"(.*[-._/])?{re.escape(tag.removesuffix('.gguf'))}(-\d{{5}}-of-\d{{5}})?\.gguf"
    found = [name for name in _gguf_models(names) if re.fullmatch(pattern, name, re.IGNORECASE)]
    # A model that is there both whole and split counts once.
    return [n for n in found if (whole := SHARD_NAME.sub(r"\1.gguf", n)) == n or whole not in found]


def _cached_gguf(repo: str, tag: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    reference = root / "refs" / (revision or "main")
    folder = (
        root
        / "snapshots"
        / (reference.read_text().strip() if reference.is_file() else reference.name)
    )
    found = _tagged((path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")), tag)
    whole = len(found) == 1 and all((folder / name).exists() for name in shard_names(found[0]))
    return folder / found[0] if whole else None


def _download_gguf(repo: str, tag: str, revision: str | None, progress: Progress) -> Path:
    from huggingface_hub import list_repo_files

    names = list_repo_files(repo, revision=revision)
    found = _tagged(names, tag)
    if not found:
        raise FileNotFoundError(
            f"{repo} has no {tag} file; it has {', '.join(_gguf_models(names)) or 'no GGUF file'}"
        )
    if len(found) > 1:
        raise ValueError(f"{repo}:{tag} could be any of {', '.join(found)}; give more of the name")
    first, *_ = [_fetch(repo, name, revision, progress) for name in shard_names(found[0])]
    return first


def _warn_if_pooling_is_unknown(repo: str, folder: Path) -> None:
    classes = str(hf_folder.read_json(folder / hf_folder.CONFIG).get("architectures"))
    if re.search(r"(?<!Head)Model'", classes) and not (folder / "modules.json").exists():
        warnings.warn(
            f"{repo} cannot be reached, and its cached copy does not say how to pool embeddings",
            stacklevel=2,
        )


def _try_download(repo: str, download: Callable[[], Path], fallback: Path | None = None) -> Path:
    """Returns `download()`; or, if the hub fails, the incomplete cached `fallback` if any."""
    try:
        with _quiet_client():
            return download()
    except Exception as error:
        # The client's own errors and its HTTP library's have no common base.
        if not type(error).__module__.startswith(("huggingface_hub", "httpx", "httpcore")):
            raise
        if fallback:
            _warn_if_pooling_is_unknown(repo, fallback)
            return fallback
        reason = " ".join(str(error).split())[:300]
        raise FileNotFoundError(
            f"{repo} is not a local path, and could not be fetched from huggingface.co: {reason}"
        ) from error


def hub_folder(repo: str, revision: str | None, progress: Progress) -> Path:
    """Returns a repository's local folder, and downloads it unless the cached one is complete."""
    if (folder := _cached_folder(repo, revision)) and _is_complete(folder):
        return folder
    return _try_download(repo, lambda: _download_folder(repo, revision, progress), folder)


def hub_gguf(repo: str, tag: str, revision: str | None, progress: Progress) -> Path:
    """Returns the path of the GGUF file whose name ends in `tag`, downloading it if need be."""
    return _cached_gguf(repo, tag, revision) or _try_download(
        repo, lambda: _download_gguf(repo, tag, revision, progress)
    )
