"""Reading PEFT's folders of LoRA adapters."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.accounting import Ledger, warn_of
from llamacy.formats.adapter_files import Factors, checked_pair
from llamacy.formats.hf_weights import stored_tensors
from llamacy.modeling.conversion import gate_and_up, take_half
from llamacy.modeling.definition import Definition
from llamacy.modeling.weights import EMBEDDINGS, HEAD, Weights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_PATTERN_PARTS = 4

# These choose the modules and their ranks, which the tensors show, or concern training.
_INERT = (
    r"task_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode|r"
    r"|(target|exclude)_modules|target_parameters|modules_to_save|layers_(to_transform|pattern)"
    r"|rank_pattern|lora_(dropout|alpha)|fan_in_fan_out|qalora_group_size|megatron_core"
    r"|(megatron|runtime|loftq|eva|corda|astra|lora_ga|velora)_config|alpha_pattern\..*"
)
# With any of these set, an adapter is more than a sum of B @ A.
_UNSUPPORTED = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "arrow_config",
    "trainable_token_indices", "alora_invocation_tokens", "kasa_config", "monteclora_config",
)  # fmt: skip
# Other initialisations change the base model's weights, so the adapter does not fit the original.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
STEM = "base_model.model."
_FACTOR_NAME = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.weight)?")


def _check_options(config: Settings) -> None:
    if (method := config.text("peft_type")) != "LORA":
        raise UnsupportedError(f"the PEFT method {method} is not supported; llamacy has LORA")
    unsupported = [key for key in _UNSUPPORTED if config.raw(key)]
    if config.text("bias", "none") != "none":
        unsupported.append("bias")
    if config.raw("init_lora_weights") not in (None, *_PLAIN_INITS):
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UnsupportedError(
            f"the adapter's {unsupported[0]} is not supported; llamacy has plain LoRA"
        )


def _peft_scale(config: Settings, module: str, rank: int) -> float:
    alphas = config.section("alpha_pattern")
    for key in alphas.values:
        # A key is a regular expression, and one with more repeats could backtrack without end.
        if len(re.findall(r"[*+?{(]", key)) > MAX_PATTERN_PARTS or re.search(r"\)[*+{]", key):
            raise UnsupportedError(
                f"the alpha_pattern {key!r:.60} repeats a group, or is over the limit of "
                f"{MAX_PATTERN_PARTS} groups and repeats"
            )
    try:
        keys = [key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)]
    except re.error as error:
        raise ModelFileError(f"alpha_pattern is malformed: {error}") from None
    alpha = alphas.number(keys[0], zero=True) if keys else config.number("lora_alpha", zero=True)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _read_tensors(
    folder: Path, ignored: str
) -> tuple[dict[str, dict[str, Floats]], dict[str, Floats]]:
    """Returns A and B by their module, and the other tensors by name, unless they are `ignored`."""
    paths = [path for path in (folder / WEIGHTS, folder / "adapter_model.bin") if path.is_file()]
    if not paths:
        raise ModelFileError(f"there is no {WEIGHTS}")
    found: dict[str, dict[str, Floats]] = defaultdict(dict)
    others = {}
    for name, stored in stored_tensors(paths[:1], rf"base_model\.model\.({ignored})").items():
        values, name = stored.read().astype(np.float32), name.removeprefix(STEM)
        if match := _FACTOR_NAME.fullmatch(name):
            found[match[1]][match[3].lower()] = values.T if match[2] and match[3] == "A" else values
        else:
            others[name] = values
    return found, others


def _replacing(weights: Weights, name: str, saved: Floats, is_copy: bool) -> Factors | None:
    """Returns the factors that make the embeddings or the head into `saved`, if that differs.

    In a copy that was not trained, a row that differs only by the model's rounding has not changed.
    """
    stored = name if name in weights.entries else EMBEDDINGS
    if saved.shape != (shape := weights.shape(stored)):
        raise UnsupportedError(
            f"the adapter's {name} is {saved.shape} and the model's {shape}; "
            "one that adds tokens must first be merged into the model, by PEFT"
        )
    change = saved - weights.read(stored)
    n_bits = 8 * weights.entries[stored].nbytes / saved.size
    tolerance = 4 / 2 ** min(n_bits, 9.5) if is_copy else 0
    with np.errstate(over="ignore", invalid="ignore"):
        is_same = np.linalg.norm(change, axis=1) <= tolerance * np.linalg.norm(saved, axis=1)
    if not len(rows := np.flatnonzero(~is_same)):
        return None
    change[is_same] = 0
    left, right = change, np.eye(shape[1], dtype=np.float32)
    if len(rows) < shape[1]:
        left, right = np.zeros((shape[0], len(rows)), np.float32), change[rows]
        left[rows, np.arange(len(rows))] = 1
    return Factors(left, right.T, 1) if name == EMBEDDINGS else Factors(right, left, 1)


def summed(name: str, first: Factors, second: Factors) -> Factors:
    (a, b), (other_a, other_b) = first.folded(), second.folded()
    try:
        a = np.concatenate([a, other_a], axis=int(name == EMBEDDINGS))
        return Factors(a, np.concatenate([b, other_b], axis=1), 1)
    except ValueError:
        raise ModelFileError(f"the adapter's matrices do not fit {name}") from None


def _add_whole_matrices(
    factors: dict[str, Factors], saved: Mapping[str, Floats], model: Definition, config: Settings
) -> None:
    """Applies the embeddings and the head that PEFT saves whole, and loads over the model's."""
    ties, is_tied = config.flag("ensure_weight_tying", False), HEAD not in model.weights.entries
    whole: dict[str, tuple[Floats, bool]] = {}
    for own_name, values in saved.items():
        is_copy = own_name.endswith(".base_layer.weight")
        name = model.architecture.conversion.gguf_name(
            own_name.replace(".base_layer.", "."), model.settings
        )
        if name not in (EMBEDDINGS, HEAD):
            raise UnsupportedError(
                f"the tensor {own_name} is not one of LoRA's A and B; "
                "of modules_to_save, llamacy takes the embeddings and the head"
            )
        whole[name] = values, is_copy
        if is_tied and (is_copy or ties) and model.decodes:
            whole.setdefault(HEAD if name == EMBEDDINGS else EMBEDDINGS, whole[name])
    for name, (values, is_copy) in whole.items():
        if change := _replacing(model.weights, name, values, is_copy):
            factors[name] = summed(name, factors[name], change) if name in factors else change


def _targeted_parameter(config: Settings, module: str, modules: Collection[str]) -> str | None:
    """Names the parameter that PEFT has adapted with `target_parameters`, if `module` is such.

    PEFT names its matrices for the parameter's module. If that has two, it wraps the first, up's,
    and then wraps the wrapper, which becomes its "base_layer".
    """
    owner = module.removesuffix(".base_layer")
    targets = config.texts("target_parameters") if config.values.get("target_parameters") else ()
    names = {str(target).rpartition(".")[2] for target in targets}
    if owner.rpartition(".")[2] in ("router", "gate") and names & {"weight"}:
        return f"{owner}.weight"
    if not owner.endswith(".experts"):
        return None
    if f"{owner}.base_layer" in modules:
        names = names - {"down_proj"} if module != owner else {"down_proj"}
    names &= {"gate_up_proj", "up_proj", "down_proj"}
    if len(names) != 1:
        raise UnsupportedError(f"target_parameters does not say which part of {owner} is adapted")
    return f"{owner}.{names.pop()}"


def _by_expert(module: str, a: Floats, b: Floats, n_experts: int) -> tuple[Floats, Floats]:
    """Gives PEFT's matrices for a stack of experts a first axis. B's columns take them in turn."""
    if a.ndim != 2 or len(a) != b.shape[1] or len(a) % n_experts:
        raise ModelFileError(f"the adapter for {module} does not fit {n_experts} experts")
    return a.reshape(n_experts, -1, a.shape[1]), b.reshape(len(b), -1, n_experts).transpose(2, 0, 1)


def _stack_experts(factors: dict[str, Factors], n_experts: int) -> dict[str, Factors]:
    """Joins the factors of single experts. One that has none, or a lower rank, gets zeros."""
    joined: dict[str, Factors] = {}
    stacks: dict[str, dict[int, Factors]] = defaultdict(dict)
    for name, pair in factors.items():
        if match := re.fullmatch(r"(.*_exps)\.(\d+)\.weight", name):
            stacks[f"{match[1]}.weight"][int(match[2])] = pair
        else:
            joined[name] = pair
    for name, pairs in stacks.items():
        sizes = {(p.a.shape[-1], len(p.b), p.a.ndim, len(p.a) - p.rank) for p in pairs.values()}
        (n_inputs, n_outputs, *rest), rank = sizes.pop(), max(p.rank for p in pairs.values())
        if sizes or rest != [2, 0] or max(pairs) >= n_experts:
            raise ModelFileError(f"the adapter's experts do not fit {name}")
        a = np.zeros((n_experts, rank, n_inputs), np.float32)
        b = np.zeros((n_experts, n_outputs, rank), np.float32)
        for expert, pair in pairs.items():
            a[expert, : pair.rank], b[expert, :, : pair.rank] = pair.folded()
        joined[name] = Factors(a, b, 1)
    return joined


def read_peft(folder: Path, model: Definition) -> dict[str, Factors]:
    """Returns the factors of a PEFT folder, by the GGUF names of the model's weights."""
    ledger, settings = Ledger(folder), model.settings
    config = ledger.read(CONFIG, _INERT, required=True)
    _check_options(config)
    conversion = model.architecture.conversion
    n_experts = settings.integer("expert_count", 0, least=0)
    # An encoder that was opened without its head for masks has no use for an adapter's.
    unused = "" if model.decodes or model.fills_masks else r"|(cls|lm_head)\..*"
    found, others = _read_tensors(folder, conversion.ignored + unused)
    factors: dict[str, Factors] = {}
    for module, matrices in found.items():
        a, b = checked_pair(module, matrices)
        parameter = _targeted_parameter(config, module, found)
        name = conversion.gguf_name(parameter or f"{module}.weight", settings)
        if parameter and "_exps." in name:
            name = name.rpartition(".")[0] + ".weight"
            a, b = _by_expert(module, a, b, n_experts or 1)
        scale = float(np.float32(_peft_scale(config, parameter or module, b.shape[-1])))
        a, b = conversion.order_columns(name, a, settings), conversion.order_rows(name, b, settings)
        if halves := gate_and_up(name):
            factors |= {each: Factors(a, take_half(b, i), scale) for i, each in enumerate(halves)}
        else:
            factors[name] = Factors(a, b, scale)
    _add_whole_matrices(factors, others, model, config)
    warn_of(folder, ledger.unapplied())
    return _stack_experts(factors, n_experts)
