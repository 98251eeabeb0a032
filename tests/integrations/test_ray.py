"""On a local Ray instance, in a process of its own so that nothing of Ray's outlives the test."""

import importlib.util
import json

import numpy as np
import pytest

import llamacy

from support import assert_same_bits, example_of, run_python

JOB = """
    import json, os, signal, sys, time
    import ray
    import llamacy
    from llamacy.integrations.ray import Embed, Generate

    model, folder, prompts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])

    NUMBERS = "generated_logprobs", "embedding"

    class Mortal(Generate):
        calls = 0

        def __call__(self, batch):
            self.calls += 1
            open(f"{folder}/worker {os.getpid()}", "w").close()
            # Neither worker may finish the job before the other has joined in.
            deadline = time.time() + 60
            while len(os.listdir(folder)) < 2 and time.time() < deadline:
                time.sleep(0.1)
            if self.calls == 2 and not os.path.exists(f"{folder}/killed"):
                open(f"{folder}/killed", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20)
    items = [{"n": n, "prompt": prompt} for n, prompt in enumerate(prompts)]
    rows = ray.data.from_items(items, override_num_blocks=10)
    sampling = llamacy.Sampling(temperature=1)
    options = {"sampling": sampling, "seed_column": "n", "max_tokens": 9, "logprobs": 0}
    replies = rows.map_batches(
        Mortal,
        fn_constructor_kwargs={"model": model, **options},
        compute=ray.data.ActorPoolStrategy(size=2), batch_size=20, num_cpus=1,
    ).materialize()
    done = replies.map_batches(
        Embed, fn_constructor_kwargs={"model": llamacy.Model(model), "column": "prompt"},
        compute=ray.data.ActorPoolStrategy(size=1), batch_size=20, num_cpus=1,
    ).take_all()
    results = sorted(
        [row["n"], row["generated_text"], *(list(map(float, row[key])) for key in NUMBERS)]
        for row in done
    )
    json.dump(results, open(f"{folder}/results", "w"))
    ray.shutdown()
"""


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
@pytest.mark.slow
def test_two_workers_give_the_solo_bits_though_one_is_killed(model, tiny_path, tmp_path):
    prompts = [f"{n} " * (1 + n % 13) for n in range(200)]
    done = run_python(
        JOB, tiny_path, tmp_path, json.dumps(prompts), timeout=300, RAY_USAGE_STATS_ENABLED="0"
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("worker*"))) >= 2
    numbers, texts, logprobs, vectors = zip(
        *json.loads((tmp_path / "results").read_text()), strict=True
    )
    assert numbers == tuple(range(200))
    for n, prompt in enumerate(prompts):
        sampling = llamacy.Sampling(temperature=1, seed=n)
        solo = llamacy.generate(model, prompt, max_tokens=9, sampling=sampling, logprobs=0)
        assert (texts[n], logprobs[n]) == (solo.text, solo.logprobs.tolist())
    assert_same_bits(np.float32(vectors), llamacy.embed(model, prompts))


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_the_example(smol_folder):
    start = "import ray; ray.init(address='local', num_cpus=3, include_dashboard=False)\n"
    done = run_python(start + example_of("ray"), timeout=300, RAY_USAGE_STATS_ENABLED="0")
    assert done.stdout.count("'generated_text': ") == 3, done.stderr[-3000:]
