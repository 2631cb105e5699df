"""Check what only a GPU can show, and print the table in docs/performance.md. Nothing is downloaded.

The checks of a pass need only torch and transformers. Those of `fit` and `train` need CoPE[train], and one
needs vLLM. The exit status is 1 if a check fails.
"""

import argparse
import gc
import logging
import os
import sys
import time
import traceback
from importlib.util import find_spec

import torch
import transformers

from scripts.gpu_checks import cards, passes, runs
from scripts.gpu_checks.checks import Check, Finding


def attempt(check: Check) -> Finding:
    if missing := [name for name in check.needs if not find_spec(name)]:
        return Finding(f"needs {', '.join(missing)}", "not run")
    try:
        return check.run()
    except Exception as error:  # one failure must not hide the others
        traceback.print_exc()
        return Finding(f"raised {type(error).__name__}", "FAILED")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("scripts/check_gpu", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run only the checks whose names hold this")
    parser.add_argument("--cpu", action="store_true", help="try the checks themselves, small and with no GPU")
    options = parser.parse_args(arguments)
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        logging.getLogger("cope").setLevel(logging.ERROR)  # it would warn that so short a run learns nothing
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. --cpu runs a small version without one.")
    checks = [
        check for each in (passes, cards, runs) for check in each.checks() if options.only in check.name
    ]
    if not checks:
        parser.error(f"No check's name holds {options.only!r}.")

    device = "a CPU" if options.cpu else torch.cuda.get_device_name()
    print(f"On {device}, with torch {torch.__version__} and transformers {transformers.__version__}.\n")
    print("| check | result | |\n| --- | --- | --- |")
    started, verdicts = time.monotonic(), []
    for check in checks:
        result, verdict = attempt(check)
        print(f"| {check.name} | {result} | {verdict} |", flush=True)
        verdicts.append(verdict)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"\nThat took {time.monotonic() - started:.0f} s.")
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
