"""What is beyond docs/limits.md is refused, in a process with little memory and little time."""

import json
import os
import struct
import sys

import pytest

from fuzz import damage, samples
from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")

_CAPPED = """
import json, resource, sys, llamacy
llamacy.chat(llamacy.Model(sys.argv[1]), "Hi", max_tokens=1)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from llamacy.chat import sandbox
for case in json.loads(open(sys.argv[2]).read()):
    sandbox.MAX_SECONDS = case.get("seconds", 5)
    try:
        model = llamacy.Model(case.get("model", sys.argv[1]))
        if "lora" in case:
            llamacy.LoRA.load(model, case["lora"])
        model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}], **case.get("chat", {}))
        print("accepted")
    except (llamacy.LlamacyError, ValueError) as error:
        print(" ".join(str(error).split())[-300:])
"""


@pytest.fixture
def assert_refused(tiny_path, tmp_path):
    def check(*cases):
        """Checks each case, a pair of what to open and a part of the expected error message."""
        (listed := tmp_path / "cases.json").write_text(
            json.dumps([case for case, _ in cases], default=str)
        )
        done = run_python(_CAPPED, tiny_path, listed)
        assert done.returncode == 0, done.stdout + done.stderr[-1000:]
        for (case, expected), message in zip(cases, done.stdout.splitlines(), strict=True):
            assert expected in message, str(case)[:300]

    return check


def _repeated(start, step):
    loop = "{% for i in range(99) %}" + step + "{% endfor %}"
    return "{% set n = namespace(x=" + start + ") %}" + loop + "{{ n.x }}"


BIG = "{% set s = 'a' * 1000000 %}"
TEMPLATES = {
    "seconds": [
        "{{ (['a'] * 99999) | map(attribute='0.' * 99999 ~ '0') | list }}",
        "{{ range(0, 99999 * (2**61 - 1), 2**61 - 1) | unique | list }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99) %}{% for b in range(99999) if b < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
    "longer than the limit": [
        "{{ 'a' * 10**10 }}",
        "{{ 10**10 * [1] }}",
        "{{ 1 }}" + " " * 2**18,
        BIG + "{{ s }}{{ s }}",
        BIG + "{{ range(9999) | map('string') | map('replace', '1', s) | list }}",
        _repeated("'a'", "{% set n.x = n.x + n.x %}"),
        _repeated("'a'", "{% set n.x = n.x ~ n.x %}"),
        _repeated("1", "{% set n.x = [n.x, n.x] %}"),
        _repeated("1", "{% set n.x = (n.x, n.x) %}"),
        _repeated("1", "{% set n.x = dict(a=n.x, b=n.x).items() %}"),
        _repeated("'a'", "{% set y %}{{ n.x }}{{ n.x }}{% endset %}{% set n.x = y %}"),
        BIG + "{{ s.replace('a', 'b' * 200) }}",
        BIG + "{{ s | replace(new=s, old='a') }}",
        BIG + "{{ s.join(s) }}",
        BIG + "{{ s | select | join(s) }}",
        BIG + "{{ " + " ~ ".join(["s"] * 200) + " }}",
        "{{ ('\n' * 999999) | indent(4000) }}",
        "{{ ([[1]] * 9999) | tojson(indent=4000) }}",
    ],
    "more text in all": [
        BIG + "{% set y %}{% for i in range(9999) %}{{ s }}{% endfor %}{% endset %}",
    ],
    "more work than": [
        BIG + "{{ s.rfind('b' + s[:500000]) }}",
        BIG + "{{ ('{0}' * 999).format(s) }}",
        BIG + "{{ ('%(a)s' * 999) % {'a': s} }}",
        "{{ ([[1]] * 99999) | sum(start=[]) }}",
        "{{ dict(range(50000) | batch(2)) }}",
    ],
    "places": [
        "{{ strftime_now('%9000Y' * 99999) }}",
        "{{ 9 ** (9 ** 9) }}",
        _repeated("3", "{% set n.x = n.x * n.x %}"),
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(10000000000) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        "{{ 1 | round(10**10, 'ceil') }}",
        "{{ [1] | tojson(indent=10**10) }}",
        "{{ '%09999999999d' % 1 }}",
        "{{ '%9999999999d' | format(1) }}",
        "{{ '{:9999999999}'.format(1) }}",
    ],
    "must be written in the format": ["{{ '%*d' % (10**10, 1) }}", "{{ '{:{}}'.format(1, 9) }}"],
    "template failed": [
        "{{ lipsum(10**9) }}",
        "{{ {}.fromkeys(range(9)) }}",
        "{{ (1).to_bytes(10**10, 'big') }}",
        "{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
}


def test_chat_templates(assert_refused):
    assert_refused(
        *(
            (
                {
                    "chat": {"chat_template": template},
                    "seconds": 0.1 if expected == "seconds" else 5,
                },
                expected,
            )
            for expected, templates in TEMPLATES.items()
            for template in templates
        )
    )


def test_a_long_conversation_is_within_the_limits(model):
    template = (
        "{% set n = namespace(text='') %}{% for m in messages %}"
        "{% set n.text = n.text + m.content.replace('b', 'cc', 5000) | trim %}"
        "{% set n.text = n.text[:m.content.rfind('z', 0, 5000)] ~ '%.1s' | format('c (9) 5000') %}"
        "{% if loop.last %}{{ n.text | length }}{% endif %}{% endfor %}"
    )
    messages = [{"role": "user", "content": "ab" * 100}] * 4000
    ids = model.tokenizer.encode_chat(messages, chat_template=template)
    assert model.tokenizer.decode(ids) == "1200000"


def _text(text):
    return struct.pack("<Q", len(text)) + text


def test_gguf_files(assert_refused, tiny_path, tmp_path):
    def header(n_tensors, n_keys, rest=b""):
        return b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_keys) + rest

    def with_array(data):
        return header(0, 1, _text(b"key") + struct.pack("<I", 9) + data)

    def changed(settings):
        metadata, tensors = damage.parts_of(tiny_path)
        return b"".join(damage.gguf_bytes(metadata | settings, tensors))

    def with_tokens(count, length, kind=1):
        tokens = [f"{index:0{length}}" for index in range(count)]
        return changed(
            {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [kind] * count}
        )

    unigram = {"tokenizer.ggml.model": "t5", "tokenizer.ggml.precompiled_charsmap": b"\xff" * 8}
    files = [
        (header(2**60, 0), "tensors; the limit"),
        (header(0, 2**60), "keys; the limit"),
        (header(0, 1, struct.pack("<Q", 2**29)), "header is larger"),
        (header(1, 0, _text(b"t") + struct.pack("<I", 5)), "dimensions for t; the limit"),
        (with_array(struct.pack("<IQ", 8, 2**24)), "strings"),
        (with_array(struct.pack("<IQ", 6, 2**27)), "header is larger"),
        (with_array(struct.pack("<IQ", 9, 1) * 9), "nested deeper"),
        (with_array(struct.pack("<IQ", 9, 2**16) * 3), "other arrays"),
        (changed({"llama.block_count": 2**31 - 1}), "from 1 to 4096"),
        (changed({"llama.attention.key_length": 2**20}), "from 1 to 4096"),
        (changed({"split.count": 2**16}), "from 0 to 512"),
        (changed(unigram), "map of characters"),
        (with_tokens(261, 4097), "a token has 4097"),
        (with_tokens(5000, 4000), "the vocabulary has 20000000"),
        (with_tokens(1000, 4000, 3), "added tokens has 4000000"),
        (with_tokens(262, 3), "262 tokens, and embeddings for 261"),
    ]
    for index, (data, _) in enumerate(files):
        (path := tmp_path / f"{index}.gguf").write_bytes(data)
        os.truncate(path, 2**32)
    assert_refused(
        *(({"model": tmp_path / f"{i}.gguf"}, part) for i, (_, part) in enumerate(files))
    )


def test_folders(assert_refused, tmp_path):
    for name in ("endless", "huge"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").touch()
    (tmp_path / "endless" / "config.json").symlink_to("/dev/zero")
    (tmp_path / "huge" / "config.json").touch()
    os.truncate(tmp_path / "huge" / "config.json", 2**32)
    samples.write_peft(tmp_path / "slow")
    config = {"peft_type": "LORA", "lora_alpha": 1, "alpha_pattern": {"(.*)*x": 1}}
    (tmp_path / "slow" / "adapter_config.json").write_text(json.dumps(config))
    assert_refused(
        ({"model": tmp_path / "endless"}, "not a regular file"),
        ({"model": tmp_path / "huge"}, "at most 268435456 bytes"),
        ({"lora": tmp_path / "slow"}, "repeats a group"),
    )
