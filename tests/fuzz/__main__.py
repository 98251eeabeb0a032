"""Run a fuzz target. A case depends only on its number, so `--first N --count 1` repeats one."""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from random import Random

from fuzz import calls, files, samples, sanitized, threads

TARGETS = {
    each.__name__: each
    for each in (
        *(files.models, files.state, files.adapters, files.checkpoints),
        *(calls.calls, threads.threads, threads.engine),
    )
}
_HANG_SECONDS = 60


def run(arguments):
    """Returns the number of findings. Those that are raised at one place count once."""
    os.environ |= {"LLAMACY_CACHE": "cache", "HF_HUB_OFFLINE": "1"}
    warnings.simplefilter("ignore")
    faulthandler.enable()
    places, n_cases, accepted = set(), 0, 0
    while n_cases < arguments.count and time.process_time() < arguments.seconds:
        case = arguments.first + n_cases
        (arguments.folder / f"{arguments.target}.case").write_text(str(case))
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        try:
            accepted += TARGETS[arguments.target](Random(case), arguments.folder / "samples")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
            if (place := str(frames[-2:])) not in places:
                places.add(place)
                print(f"Case {case}: {traceback.format_exc(-3)}", flush=True)
        n_cases += 1
    print(
        f"{arguments.target}: {n_cases} cases in {time.process_time():.0f} s of CPU, "
        f"{accepted / n_cases:.0%} accepted, {len(places)} findings"
    )
    return len(places)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument(
        "folder", type=Path, help="for the samples, the builds, and TARGET.case: the latest number"
    )
    parser.add_argument("--sanitizer", choices=sanitized.SANITIZERS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=sys.maxsize)
    parser.add_argument("--seconds", type=float, default=900, help="of CPU time (900)")
    arguments = parser.parse_args()
    arguments.folder = folder = arguments.folder.resolve()
    if not (folder / "samples").exists():
        samples.write_all(folder / "samples")
    with tempfile.TemporaryDirectory() as scratch:
        if sanitizer := arguments.sanitizer:
            sanitized.install(folder / sanitizer, sanitizer, Path(scratch))
            given = [f"--{name}={vars(arguments)[name]}" for name in ("first", "count", "seconds")]
            command = ["-m", "fuzz", arguments.target, folder, *given]
            return sanitized.python(scratch, sanitizer, *command)
        os.chdir(scratch)
        return run(arguments) > 0


if __name__ == "__main__":
    sys.exit(main())
