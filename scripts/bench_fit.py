"""`cope fit` against TRL's `SFTTrainer`: an epoch of forecasts from real ALFWorld episodes, in float32.

Each time runs from a dataset and a model on disk to a saved model, so it has loading and tokenising, but
not imports. Both sides get the same rows and take the same number of AdamW steps.
"""

import gc
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from io import StringIO
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts
import datasets
import torch
import transformers
from trl import SFTConfig, SFTTrainer

import cope_data
import cope_envs
from cope_data.dataset.loading import Dataset
from cope_train import fit
from cope_train.engine.models import load_model, load_tokenizer
from cope_train.offline.settings import FitSettings
from cope_train.tokenize.encoder import Encoder

Settings = dict[str, Any]

# ChatML, less the newline after the last turn, on which TRL alone would put loss.
_TEMPLATE = (
    "{% for message in messages %}{{ '' if loop.first else '\n' }}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '\n<|im_start|>assistant\n' }}{% endif %}"
)
_BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
# The first of each is the fastest that --sweep has found.
_TRL: list[Settings] = [
    {"per_device_train_batch_size": 1},
    {"per_device_train_batch_size": 1, "dataset_num_proc": 2},
    *({"per_device_train_batch_size": size, **_BY_LENGTH} for size in (2, 4, 8)),
    {"per_device_train_batch_size": 2, "padding_free": True},
    {"per_device_train_batch_size": 1, "packing": True, "max_length": 2048},
]
_OURS: list[Settings] = [{"max_tokens": 4096}, {}, {"max_tokens": 2048}]


class Run(NamedTuple):
    steps: int
    tokens: int
    first_nll: float
    """Per target token, in the first step."""


class Timed(NamedTuple):
    seconds: float
    run: Run


def run_ours(dataset: Path, model: Path, out: Path, settings: Settings) -> Run:
    steps = fit(dataset, model, out, imitation_coef=0, bfloat16=False, **settings).metrics
    return Run(len(steps), sum(step["tokens"] for step in steps), steps[0]["forecast_nll"])


def run_trl(dataset: Path, model: Path, out: Path, settings: Settings) -> Run:
    trainer = _trl_trainer(dataset, model, out, settings)
    steps = math.ceil(Dataset(dataset).manifest.splits["train"].episodes / FitSettings.batch_size)
    trainer.args.gradient_accumulation_steps = math.ceil(len(trainer.get_train_dataloader()) / steps)
    with redirect_stdout(StringIO()):
        trainer.train()
    trainer.save_model()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return Run(trainer.state.global_step, int(lines[-1]["num_tokens"]), lines[0]["loss"])


def _trl_trainer(dataset: Path, model: Path, out: Path, settings: Settings) -> SFTTrainer:
    files = [str(file) for file in (dataset / "data").glob("train*")]
    rows = datasets.Dataset.from_parquet(files, cache_dir=str(out / "cache"), keep_in_memory=True)
    quickest: Settings = {"gradient_checkpointing": False, "pad_to_multiple_of": None, "max_length": None}
    quickest |= {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    same = {"num_train_epochs": 1, "learning_rate": 1e-5, "weight_decay": 0.01, "bf16": False}
    config = SFTConfig(str(out), logging_steps=1, **quickest | same | settings)
    return SFTTrainer(str(model), config, train_dataset=rows)


def check_targets(dataset: Path, model: Path, out: Path) -> int:
    """Both sides have the same sequences, with loss on the same tokens. Returns how many those are."""
    data, encoder, ours = Dataset(dataset), Encoder(load_tokenizer(model)), []
    for episode, row, weight in data.rows("train"):
        branch = encoder.forecast(episode, row, data.manifest.wording, weight)
        tokens, targets = branch.tokens(), {at for span in branch.spans for at in range(span.start, span.end)}
        ours.append((tokens, [token if at in targets else -100 for at, token in enumerate(tokens)]))
    theirs = _trl_trainer(dataset, model, out, {}).train_dataset
    if ours != list(zip(theirs["input_ids"], theirs["labels"], strict=True)):
        raise SystemExit("The two sides' tokens or loss masks differ.")
    return sum(label != -100 for _, labels in ours for label in labels)


def check_runs(ours: Run, theirs: Run) -> None:
    """In a run of one step, both sides have all the rows and the same weights, and so the same loss."""
    if ours.steps != theirs.steps:
        raise SystemExit(f"The two sides took {ours.steps} and {theirs.steps} steps.")
    if ours.steps == 1 and not math.isclose(ours.first_nll, theirs.first_nll, rel_tol=1e-4):
        raise SystemExit(f"The two sides' losses are {ours.first_nll} and {theirs.first_nll}.")


def make_dataset(folder: Path, episodes: int, policy: str, data_dir: Path | None) -> Path:
    games = {"split": "valid_train", "data_dir": data_dir}
    cope_envs.collect("alfworld", policy, folder / "episodes", tasks=episodes, env_settings=games)
    return cope_data.build(folder / "episodes", folder / "dataset", resample=False, val_fraction=0).path


def make_model(folder: Path, name: str | None, dataset: Path) -> Path:
    """The named model, or else 2 random layers of width 256, with a BPE of the rows' text."""
    if name:
        model, tokenizer = load_model(name, "cpu"), load_tokenizer(name)
    else:
        blank = transformers.Qwen2Tokenizer(eos_token="<|im_end|>", pad_token="<|im_end|>", unk_token=None)
        tokenizer = blank.train_new_from_iterator(
            _texts(Dataset(dataset)), 1000, new_special_tokens=["<|im_start|>"], show_progress=False
        )
        shape = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "vocab_size": 1000}
        torch.manual_seed(0)
        model = transformers.Qwen2ForCausalLM(
            transformers.Qwen2Config(**shape, num_attention_heads=4, num_key_value_heads=2)
        )
    tokenizer.chat_template = _TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _texts(data: Dataset) -> Iterator[str]:
    for episode, _, _ in data.episodes("train"):
        messages = [*episode.messages, data.manifest.wording.request_message()]
        yield from (f"{message['role']}\n{message['content']}" for message in messages)


def main(
    *,
    data_dir: Path | None = None,
    model: str | None = None,
    episodes: int = 32,
    policy: str = "expert:0.3",
    sweep: bool = False,
) -> None:
    """Time both sides. --sweep tries each side's other settings too, and compares the fastest."""
    with tempfile.TemporaryDirectory() as scratch:

        def folder() -> Path:
            return Path(tempfile.mkdtemp(dir=scratch))

        def race(name: str, side: Callable[..., Run], choices: list[Settings]) -> list[Timed]:
            timed = []
            for settings in choices if sweep else choices[:1]:
                gc.collect()  # so that neither side pays for the other's garbage
                began, cpu = time.perf_counter(), time.process_time()
                run = side(dataset, start, folder(), settings)
                timed.append(Timed(seconds := time.perf_counter() - began, run))
                print(f"{name} {settings}: {seconds:.2f} s ({time.process_time() - cpu:.2f} of CPU), {run}")
            return timed

        dataset = make_dataset(folder(), episodes, policy, data_dir)
        start, size = make_model(folder(), model, dataset), Dataset(dataset).manifest.splits["train"]
        targets = check_targets(dataset, start, folder())
        print(
            f"{size.episodes} episodes, {size.rows:,} rows, the same {targets:,} target tokens on both sides"
        )
        if size.episodes > FitSettings.batch_size:
            one = make_dataset(folder(), 1, policy, data_dir)
            check_runs(run_ours(one, start, folder(), _OURS[0]), run_trl(one, start, folder(), _TRL[0]))
        ours, theirs = race("cope fit", run_ours, _OURS), race("SFTTrainer", run_trl, _TRL)
    for pair in product(ours, theirs):
        check_runs(*(each.run for each in pair))
    best, other = min(ours), min(theirs)
    speed, fewer = other.seconds / best.seconds, other.run.tokens / best.run.tokens
    print(f"{speed:.1f}× as fast, on {fewer:.1f}× fewer tokens")


if __name__ == "__main__":
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    cyclopts.run(main)
