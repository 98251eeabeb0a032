"""A small local task, through llamacy and through the harness's transformers backend."""

import json
from functools import partial

import numpy as np
import pytest

from support import example_of

lm_eval = pytest.importorskip("lm_eval")
pytest.importorskip("accelerate")

ITEMS = [
    {"question": question, "choices": choices.split("|"), "answer": answer}
    for question, choices, answer in [
        ("The capital of France is", "Rome|Paris|a small town", 1),
        ("Two plus two equals", "four|twenty two|5", 0),
        ("The opposite of cold is", "ice|wet and windy|hot", 2),
        ("The 37th element is", "rubidium|strontium|gold", 0),
        ("A haiku about rivers " * 20 + "has this many lines:", "nine|three|one", 1),
        ("The author of Njal's saga is", "Shakespeare|Snorri|not known by name", 2),
    ]
]


def test_the_same_results_as_the_transformers_backend(smol_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    from lm_eval.tasks import TaskManager

    import llamacy.integrations.lm_eval  # noqa: F401  (registers the name)

    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    data = {"data_files": {"test": str(tmp_path / "items.jsonl")}, "cache_dir": str(tmp_path)}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
        "doc_to_text": "question",
    }
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
        },
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "question"},
        "written": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[answer]}}",
            "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 4, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))

    # The manual's example, with the local task in place of the one that it would download.
    with monkeypatch.context() as patch:
        local = TaskManager(include_path=str(tmp_path), include_defaults=False)
        patch.setattr(
            lm_eval, "simple_evaluate", partial(lm_eval.simple_evaluate, task_manager=local)
        )
        exec(example_of("lm_eval").replace("arc_easy", "choice"), {})
    assert "'acc,none'" in capsys.readouterr().out

    def evaluate(backend, arguments, names=tuple(tasks), **options):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        arguments = f"pretrained={smol_folder},max_length=64,{arguments}"
        return lm_eval.simple_evaluate(
            backend,
            arguments,
            list(names),
            device="cpu",
            task_manager=manager,
            bootstrap_iters=0,
            **options,
        )

    def responses(run, task):
        return [sample["filtered_resps"] for sample in run["samples"][task]]

    ours, theirs = evaluate("llamacy", "kv_type=f32"), evaluate("hf", "dtype=float32")
    assert 0 < ours["results"]["choice"]["acc,none"] == theirs["results"]["choice"]["acc,none"] < 1
    assert responses(ours, "written") == responses(theirs, "written")
    for task in ("choice", "rolling"):
        np.testing.assert_allclose(responses(ours, task), responses(theirs, task), atol=2e-3)

    options = {"names": ["choice"], "apply_chat_template": True, "limit": 1}
    ours, theirs = (
        evaluate("llamacy", "kv_type=f32", **options),
        evaluate("hf", "dtype=float32", **options),
    )
    np.testing.assert_allclose(responses(ours, "choice"), responses(theirs, "choice"), atol=2e-3)


def test_a_chats_text_has_the_ids_of_chat(sentencepiece_model):
    from llamacy.integrations.lm_eval import LlamacyLM

    model = sentencepiece_model
    template = "{% for m in messages %}[INST]{{ m.content }}{{ eos_token }}{% endfor %}A{{ tone }}"
    model.tokenizer = type(model.tokenizer)({**model.metadata, "tokenizer.chat_template": template})
    usual = {"dtype": "float32", "trust_remote_code": True, "chat_template_args": {"tone": "!"}}
    harness, chat = LlamacyLM(model, **usual), [{"role": "user", "content": "Hi"}] * 2
    expected = model.tokenizer.encode_chat(chat, template_args={"tone": "!"}).tolist()
    assert harness.tok_encode(harness.apply_chat_template(chat)) == expected
    assert harness.tok_encode("Hello") == [1, 15043]
    assert LlamacyLM(model, add_bos_token=False).tok_encode("Hello") == [15043]
    with pytest.raises(TypeError, match="load_in_4bit"):
        LlamacyLM(model, load_in_4bit=True)
