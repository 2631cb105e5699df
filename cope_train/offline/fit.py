"""`cope fit`: supervised fine-tuning (SFT) on a dataset's forecasts and on its episodes' own turns."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, count, islice
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import NamedTuple

import torch

from cope_data._util.arguments import takes
from cope_data._util.errors import InputError, plural
from cope_data._util.files import StrPath, as_path
from cope_data._util.progress import log, track
from cope_data._util.results import Column, Result, Table
from cope_data.dataset.loading import Dataset
from cope_train.engine.checkpoint import Line
from cope_train.engine.lora import load_for_training
from cope_train.engine.memory import within_memory
from cope_train.engine.models import TINY, context_length, load_tokenizer
from cope_train.engine.ranks import Ranks
from cope_train.engine.trainer import Trainer
from cope_train.losses import span_totals, totals_by, weighted_nll
from cope_train.offline.fit_folder import FitFolder
from cope_train.offline.settings import FitSettings
from cope_train.offline.workload import Tokenised, choose, tokenise
from cope_train.tiny.presets import make_tiny
from cope_train.tokenize.encoder import Encoder
from cope_train.tree.prefix_tree import MicroBatch

_SECONDS_BETWEEN_CHECKPOINTS = 300


@dataclass(frozen=True)
class FitArguments(FitSettings):
    dataset: StrPath
    """A folder written by `build`."""
    model: StrPath
    """A folder, a name on the Hugging Face Hub, or tiny to start from scratch."""
    out: StrPath
    """The run's folder, which `from_pretrained` opens when it ends."""


@dataclass(frozen=True, repr=False)
class Fitted(Result):
    """A trained model on disk, and the metrics of each step."""

    path: Path
    metrics: list[Line]

    def summary(self) -> str:
        tokens, seconds = (sum(step[name] for step in self.metrics) for name in ("tokens", "seconds"))
        return (
            f"Trained {plural(len(self.metrics), 'step')} on {tokens:,} tokens in {seconds:,.0f} s. "
            f"The model is in {self.path}."
        )

    def tables(self) -> list[Table]:
        shown = sorted({(len(self.metrics) - 1) * quarter // 4 for quarter in range(5)})
        losses = [name for name in ("forecast_nll", "imitation_nll") if name in self.metrics[0]]
        columns = [Column(name.removesuffix("_nll"), "{:.4f}".format, name) for name in losses]
        values = [[self.metrics[index].get(name) for name in ("step", *losses)] for index in shown]
        return [Table("NLL per target token, on each step's batch", ("step", *columns), values, "loss")]


class _Batch(NamedTuple):
    micro_batches: list[MicroBatch]
    weight: float
    """Its episodes' mean weight, over that of all."""


@takes(FitArguments)
def fit(args: FitArguments) -> Fitted:
    """Fine-tune a model on a dataset's forecasts and on its episodes' own turns.

    Rerunning resumes from the last checkpoint. Under torchrun or accelerate, it shards the model with FSDP.
    """
    return fit_on(Ranks(), args)


def fit_on(ranks: Ranks, args: FitArguments) -> Fitted:
    data, out = Dataset(args.dataset), as_path(args.out)
    if args.model == TINY and args.lora_rank:
        raise InputError("--lora-rank adapts a trained model, and --model tiny starts from scratch.")
    kept = FitFolder.kept_defaults(out)
    args = replace(args, **{name: value for name, value in kept.items() if getattr(args, name) is None})
    settings = {field.name: getattr(args, field.name) for field in fields(FitSettings)}
    folder = FitFolder(
        out, {"dataset": data.manifest.fingerprint, "model": str(args.model), **settings}, ranks
    )
    with ranks.only_main_logs(), folder.held():
        if folder.finished():
            log.info(f"{folder.path} already holds this run, finished.")
        else:
            with within_memory(args.model, args, ranks):
                _fit(args, data, folder, ranks)
        return Fitted(folder.path, folder.metrics())


def _fit(args: FitArguments, data: Dataset, folder: FitFolder, ranks: Ranks) -> None:
    episodes = choose(data, "train", args)
    torch.manual_seed(args.seed)
    if from_scratch := args.model == TINY:
        model, tokenizer = make_tiny(args.tiny_preset, [e.episode for e in episodes], data.manifest.wording)
        encoder = Encoder(tokenizer)
        # Matrices this small gain nothing from either, and FlexAttention must first be compiled.
        args = replace(args, bfloat16=bool(args.bfloat16), flex_attention=False)
    else:
        encoder, model = Encoder(load_tokenizer(args.model)), load_for_training(args.model, args, ranks)
    usual_lr = 8e-3 if from_scratch else 1e-4 if args.lora_rank else 1e-5
    work = tokenise(
        episodes,
        data.manifest,
        encoder,
        args,
        context=context_length(model),
        forecast_coef=args.forecast_coef,
        imitation_coef=args.imitation_coef,
        enough=args.steps and args.steps * args.batch_size,
    )
    batch_size = min(args.batch_size, len(work.episodes))
    steps = args.steps or math.ceil(len(work.episodes) / batch_size)
    # A batch stands for its share of the groups tried, which makes its loss an estimate of the dataset's.
    size = data.manifest.splits["train"]
    groups = size.groups * batch_size / size.episodes
    mean_weight = fmean(episode.weight for episode in work.episodes)

    trainer = Trainer(model, args, ranks, from_scratch=from_scratch)
    model.train()
    lines = folder.resume(trainer).lines
    batches = [
        _Batch(
            trainer.forward.pack((each for episode in batch for each in episode.branches), args.max_tokens),
            weight=fmean(episode.weight for episode in batch) / mean_weight,
        )
        for batch in islice(_shuffled(work.episodes, batch_size, args.seed), len(lines), steps)
    ]
    tokens = sum(micro_batch.tokens for batch in batches for micro_batch in batch.micro_batches)
    log.info(
        f"Training on {tokens:,} tokens, in {plural(len(batches), 'step')} "
        f"of {plural(batch_size, 'episode')}."
    )

    saved_at = monotonic()
    for micro_batches, weight in track(batches, "Training", steps, done=len(lines)):
        step, started = len(lines) + 1, monotonic()
        # So that dropout is the same after resuming.
        torch.manual_seed(args.seed + step + steps * ranks.index)
        try:
            losses = _backward(trainer, micro_batches, groups)
        except KeyboardInterrupt:
            # The weights are still those of the last whole step. Ranks may each have stopped elsewhere.
            if lines and ranks.count == 1:
                folder.save(trainer)
            raise
        lr = (usual_lr if args.lr is None else args.lr) * _schedule(step, steps)
        # A fixed limit would shrink heavy and light batches to the same size, and so undo the weights.
        norm = trainer.step(lr, args.max_grad_norm * weight)
        lines.append({"step": step, **losses, "grad_norm": norm, "lr": lr, "seconds": monotonic() - started})
        folder.write_line(lines[-1])
        overdue = any(ranks.gather([monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS]))
        if step < steps and (overdue or step % args.save_every == 0):
            folder.save(trainer)
            saved_at = monotonic()
    folder.finish(trainer, encoder.tokenizer)


def _backward(trainer: Trainer, micro_batches: Sequence[MicroBatch], groups: float) -> Line:
    """Gather one step's gradient, with its micro-batches dealt out to the ranks, and return its figures."""
    ranks, spans, router_losses = trainer.ranks, [], []
    for tree, scores in trainer.passes(micro_batches[ranks.index :: ranks.count]):
        router_loss = (tree.terms.weight * scores.router_loss).sum() / groups
        trainer.backward(weighted_nll(scores.logprobs, tree.terms, groups) + router_loss)
        spans += span_totals(tree, scores.logprobs)
        router_losses.append(router_loss.item())
    totals, router = (
        totals_by(ranks.gather(spans), lambda label: label.loss),
        sum(ranks.gather(router_losses)),
    )
    return {
        "loss": sum(total.weighted_nll for total in totals.values()) / groups + router,
        **{f"{name}_nll": total.nll / total.tokens for name, total in totals.items()},
        **({"router_loss": router} if router else {}),
        "tokens": sum(micro_batch.tokens for micro_batch in micro_batches),
    }


def _shuffled(episodes: list[Tokenised], size: int, seed: int) -> Iterator[list[Tokenised]]:
    """`size` episodes at a time, reshuffled for each epoch."""
    epochs = (random.Random(f"{seed} {epoch}").sample(episodes, len(episodes)) for epoch in count())
    stream = chain.from_iterable(epochs)
    while True:
        yield list(islice(stream, size))


def _schedule(step: int, steps: int) -> float:
    """Linear warmup over the first 5% of the steps, and linear decay over the last half."""
    return min(1.0, step / (steps / 20), (steps + 1 - step) / (steps / 2))
