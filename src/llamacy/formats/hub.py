"""Downloading models from the Hugging Face hub, or finding them in its local cache."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from llamacy._support.files import cache_folder
from llamacy._support.progress import Progress
from llamacy._support.warn import warn
from llamacy.errors import UnsupportedError
from llamacy.formats import hf_folder
from llamacy.formats.accounting import Ledger
from llamacy.formats.hub_client import fetch, file_names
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


def download_marker(folder: Path) -> Path:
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
    dense = [m for m in hf_folder.modules(folder) if hf_folder.module_kind(m) == "Dense"]
    inner = [hf_folder.module_folder(folder, module) for module in dense]
    needed = [path for each in inner for path in hf_folder.weight_files(each)]
    scorers = [m for m in hf_folder.modules(folder) if hf_folder.module_kind(m) == "LogitScore"]
    needed += [hf_folder.module_folder(folder, module) / hf_folder.CONFIG for module in scorers]
    return all(path.exists() for path in needed) and (has_rest or download_marker(folder).exists())


def _first_weights(names: set[str], inner: str = "") -> list[str]:
    return [inner + name for name in hf_folder.WEIGHTS if inner + name in names][:1]


def _download_folder(repo: str, revision: str | None, progress: Progress) -> Path:
    from llamacy.formats.hf_config import read_config
    from llamacy.formats.hf_weights import import_torch

    names = file_names(repo, revision)
    if hf_folder.CONFIG not in names or not (weights := _first_weights(names)):
        hint = f"; name one of its GGUF files, as in {repo}:Q4_K_M" if _gguf_models(names) else ""
        raise UnsupportedError(f"{repo} has no safetensors model{hint}")
    folder = fetch(repo, hf_folder.CONFIG, revision).parent
    # What we cannot run is refused before its weights are downloaded.
    family, config = read_config(Ledger(folder))
    family.conversion.settings(config)
    if ".bin" in weights[0]:
        import_torch(f"{repo}/{weights[0]}")
    wanted = {*hf_folder.SMALL_FILES, *(name for name in weights if name.endswith(".json"))}
    wanted.update(() if "tokenizer.json" in names else hf_folder.VOCABULARY_FILES)
    wanted.update(name for name in names if name.startswith(f"{hf_folder.TEMPLATES}/"))
    for name in sorted(names & wanted):
        fetch(repo, name, revision)
    for module in hf_folder.modules(folder):
        if (inner := hf_folder.module_folder(folder, module)) != folder:
            own = {f"{inner.name}/{hf_folder.CONFIG}", *_first_weights(names, f"{inner.name}/")}
            for name in sorted(names & own):
                fetch(repo, name, revision, progress)
    for path in hf_folder.weight_files(folder):
        fetch(repo, path.name, revision, progress)
    # Without the marker, the hub is only asked again the next time.
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        download_marker(folder).write_text(f"All that llamacy needs of {repo} is downloaded.\n")
    return folder


def _gguf_models(names: Iterable[str]) -> list[str]:
    """Returns the names of the GGUF files that are language models, one shard for each."""
    others = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(mtp|eagle3|dflash)[-_/]", re.IGNORECASE)
    whole = (name for name in names if name.endswith(".gguf") and not others.search(name))
    return sorted({SHARD_NAME.sub(r"\1-00001-of-\2.gguf", name) for name in whole})


def tagged(names: Iterable[str], tag: str) -> list[str]:
    """Returns the GGUF models whose names end in `tag`, such as "Q4_K_M"; or else, have it."""
    start, models = rf"(.*[-._/])?{re.escape(tag.removesuffix('.gguf'))}", _gguf_models(names)
    for rest in (r"(-\d{5}-of-\d{5})?", r"[-./].*"):
        if found := [name for name in models if re.fullmatch(rf"(?i){start}{rest}\.gguf", name)]:
            break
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
    found = tagged((path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")), tag)
    whole = len(found) == 1 and all((folder / name).exists() for name in shard_names(found[0]))
    return folder / found[0] if whole else None


def _download_gguf(repo: str, tag: str, revision: str | None, progress: Progress) -> Path:
    names = file_names(repo, revision)
    found = tagged(names, tag)
    if not found:
        raise FileNotFoundError(
            f"{repo} has no {tag} file; it has {', '.join(_gguf_models(names)) or 'no GGUF file'}"
        )
    if len(found) > 1:
        raise ValueError(f"{repo}:{tag} could be any of {', '.join(found)}; give more of the name")
    first, *_ = [fetch(repo, name, revision, progress) for name in shard_names(found[0])]
    return first


def _warn_if_pooling_is_unknown(repo: str, folder: Path) -> None:
    classes = str(hf_folder.read_json(folder / hf_folder.CONFIG).get("architectures"))
    if re.search(r"(?<!Head)Model'", classes) and not (folder / "modules.json").exists():
        warn(f"{repo} cannot be reached, and its cached copy does not say how to pool embeddings")


def hub_folder(repo: str, revision: str | None, progress: Progress) -> Path:
    """Returns a repository's local folder, and downloads it unless the cached one is complete."""
    if (folder := _cached_folder(repo, revision)) and _is_complete(folder):
        return folder
    try:
        return _download_folder(repo, revision, progress)
    except FileNotFoundError:
        if folder is None:
            raise
        _warn_if_pooling_is_unknown(repo, folder)
        return folder


def hub_gguf(repo: str, tag: str, revision: str | None, progress: Progress) -> Path:
    """Returns the path of the GGUF file whose name has `tag`, downloading it if need be."""
    return _cached_gguf(repo, tag, revision) or _download_gguf(repo, tag, revision, progress)
