"""Time one update of GRPO alone and of CoPE, each with a sequence for every sample and as a prefix tree.

    python -m scripts.bench_update household tools alfworld airline --layers 1
    python -m scripts.bench_update household tools --model qwen-7b

The weights are random, so no model is downloaded. It uses a GPU if there is one, in bfloat16.
"""

import argparse
import os
from pathlib import Path

import torch

from cope_train.engine.lora import prepare
from scripts.bench_update import ways, workloads
from scripts.bench_update.measuring import MODELS, make_model, update


def report(name: str, found: dict[str, dict[str, float]]) -> None:
    for way, each in found.items():
        print(f"{name}, {way}: {each['tokens']:,} tokens, {each['gb']:.2f} GB, {each['seconds']:.2f} s")
    tree = found["tree"]
    fewer, faster = (found["per-sample"][key] / tree[key] for key in ("tokens", "seconds"))
    print(f"  against per-sample: {faster:.2f}× as fast on {fewer:.2f}× fewer tokens ({faster / fewer:.0%})")
    for way in ("grpo", "grpo-tree"):
        tokens, seconds = (tree[key] / found[way][key] for key in ("tokens", "seconds"))
        print(f"  against {way}: {seconds:.2f}× the time on {tokens:.2f}× the tokens", flush=True)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=workloads.NAMES)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--layers", type=int, help="scale the model down")
    parser.add_argument("--budget", type=int, default=32_768, help="the most tokens in a pass")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=on_gpu)
    options = parser.parse_args()
    model = make_model(options.model, options.layers, torch.bfloat16 if on_gpu else torch.float32)
    prepare(model, None, options.checkpointing)
    data = Path(os.environ["COPE_TEST_DATA"]) if "COPE_TEST_DATA" in os.environ else None
    for name in options.workloads:
        group = workloads.make(name, data)
        report(name, {way: update(way, model, group, options.budget) for way in ways.WAYS})


if __name__ == "__main__":
    main()
