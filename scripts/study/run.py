"""Play the study in `design.py`: tune each arm, then run it on the final seeds. Rerunning resumes.

python -m scripts.study.run runs/study half-taught half-taught-60 weak alfworld smollm2
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

from filelock import FileLock

import cope_train
from cope_data._util.files import atomic_file
from cope_train.online.recipe_files import load_recipe
from cope_train.tiny.tiny_model import one_thread
from scripts.study import design, measures


def starting_model(folder: Path, setting: design.Setting, layout: str, seed: int) -> Path:
    """It has been taught the layout that the arm forecasts in."""
    seed = seed if setting.start_seed is None else setting.start_seed
    own = folder / f"model-{layout}-{seed}"
    with FileLock(own.with_suffix(".lock")):
        return setting.start(own, layout, seed)


def play(out: Path, setting: design.Setting, keys: design.Keys, seed: int, split: str) -> dict[str, Any]:
    """Train with these keys, if there are any, and play the split."""
    model = starting_model(out.parent, setting, keys.get("layout", "list"), seed)
    figures: dict[str, Any] = {}
    if keys:
        own = {"model": model, "seed": seed, "tasks": setting.episodes // keys["group"], "eval.every": 0}
        started = process_time()
        run = cope_train.train(setting.recipe, out, **setting.keys | keys | own).path
        model, figures = run / "model", {"cpu_seconds": process_time() - started} | measures.of_run(run)
    env = load_recipe(setting.recipe, {}).training_env.name
    how = setting.play | {"env_settings": {"split": split}}
    return measures.of_model(env, model, Path(f"{out}-test"), how) | figures


def result(folder: Path, name: str, arm: str, seed: int, values: design.Keys) -> dict[str, Any]:
    """Of one run, which is played unless it has been. Several processes can share a folder."""
    setting = design.SETTINGS[name]
    tuning = seed in setting.tuning_seeds
    out = folder / name / "-".join(map(str, (arm, seed, *(values.values() if tuning else ()))))
    saved = Path(f"{out}.json")
    saved.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{out}.lock"):
        if not saved.exists():
            split = setting.splits[0 if tuning else 1]
            figures = play(out, setting, design.ARMS.get(arm, {}) | values, seed, split)
            labels = {"setting": name, "arm": arm, "seed": seed, "tuning": tuning}
            with atomic_file(saved) as draft:
                draft.write_text(json.dumps(labels | values | figures))
            print(name, out.name, f"{figures['success']:.1%}", flush=True)
    return dict(json.loads(saved.read_text()))


def tuned(folder: Path, name: str, arm: str) -> design.Keys:
    """The arm's learning rate, and its λ if it forecasts."""
    setting = design.SETTINGS[name]
    values = tuned(folder, name, design.BASED_ON[arm]) if arm in design.BASED_ON else {}
    if key := design.TUNED.get(arm):

        def success(value: float) -> float:
            runs = [result(folder, name, arm, seed, values | {key: value}) for seed in setting.tuning_seeds]
            return fmean(run["success"] for run in runs) if runs else 0.0

        values[key] = design.choose({value: success(value) for value in setting.grid[key]})
    return values


def run(folder: Path, name: str, arm: str) -> None:
    setting, values = design.SETTINGS[name], tuned(folder, name, arm)
    shared = arm == design.START and setting.start_seed is not None
    for seed in setting.seeds[: 1 if shared else None]:
        result(folder, name, arm, seed, values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="+", choices=design.SETTINGS)
    arguments = parser.parse_args()
    with one_thread():
        for name in arguments.settings:
            for arm in (design.START, *design.PLAYED[name]):
                run(arguments.folder, name, arm)
            for arm, values in design.DIAGNOSES.get(name, ()):
                for seed in design.SETTINGS[name].tuning_seeds:
                    result(arguments.folder, name, arm, seed, values)
