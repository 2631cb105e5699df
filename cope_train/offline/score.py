"""`cope score`: a model's forecast loss on a dataset, by kind and by how far ahead."""

from dataclasses import dataclass
from typing import Any

import torch

from cope_data._util.arguments import takes
from cope_data._util.errors import plural
from cope_data._util.files import StrPath
from cope_data._util.progress import log, track
from cope_data._util.results import Column, Result, Table, count
from cope_data.dataset.loading import Dataset
from cope_train.engine.memory import within_memory
from cope_train.engine.models import context_length, load_tokenizer
from cope_train.engine.ranks import Ranks
from cope_train.engine.trainer import ModelRunner
from cope_train.losses import Total, span_totals, totals_by
from cope_train.offline.settings import ScoreSettings
from cope_train.offline.workload import choose, tokenise
from cope_train.tokenize.encoder import Encoder

_EPISODES_PACKED_TOGETHER = 64
_COLUMNS = (
    Column("target tokens", count),
    Column("NLL per token", "{:.4f}".format),
    Column("weighted NLL", "{:,.3f}".format),
)


@dataclass(frozen=True)
class ScoreArguments(ScoreSettings):
    dataset: StrPath
    """A folder written by `build`."""
    model: StrPath
    """A folder, or a name on the Hugging Face Hub."""


@dataclass(frozen=True, repr=False)
class Score(Result):
    """The negative log-likelihood of the completions' assistant text and end-of-turn tokens."""

    split: str
    rows: int
    skipped_rows: int
    tokens: int
    """How many the model computed."""
    total: Total
    kinds: dict[str, Total]
    ahead: dict[int, Total]
    """1 is the action to take now. An end mark counts where it stands."""

    @property
    def nll(self) -> float:
        """The sum over rows of weight × negative log-likelihood."""
        return self.total.weighted_nll

    def summary(self) -> str:
        return (
            f"Weighted forecast NLL {self.nll:,.3f} on {plural(self.rows, 'row')} of {self.split}; "
            f"{self.total.nll / self.total.tokens:.4f} per target token, unweighted."
        )

    def tables(self) -> list[Table]:
        def table(heading: str, totals: dict[Any, Total], name: str) -> Table:
            values = [(key, t.tokens, t.nll / t.tokens, t.weighted_nll) for key, t in totals.items()]
            return Table(f"Forecast loss by {heading}", (heading, *_COLUMNS), values, name)

        return [table("kind", self.kinds, "kinds"), table("actions ahead", self.ahead, "ahead")]

    def to_dict(self) -> dict[str, Any]:
        """What `cope score --json` prints."""

        def figures(total: Total) -> dict[str, float]:
            return {
                "nll": total.weighted_nll,
                "target_tokens": total.tokens,
                "nll_per_token": total.nll / total.tokens,
            }

        return {
            "split": self.split,
            "rows": self.rows,
            "skipped_rows": self.skipped_rows,
            "tokens": self.tokens,
            **figures(self.total),
            "kinds": {kind: figures(total) for kind, total in self.kinds.items()},
            "ahead": {str(ahead): figures(total) for ahead, total in self.ahead.items()},
        }


@takes(ScoreArguments)
def score(args: ScoreArguments) -> Score:
    """Measure a model's forecast loss on a dataset, by kind and by how far ahead."""
    data, ranks = Dataset(args.dataset), Ranks(alone=True)
    with within_memory(args.model, args, ranks):
        return _score(args, data, ranks)


def _score(args: ScoreArguments, data: Dataset, ranks: Ranks) -> Score:
    split = args.split or ("validation" if "validation" in data.manifest.splits else "train")
    episodes = choose(data, split, args)
    encoder = Encoder(load_tokenizer(args.model))
    runner = ModelRunner.frozen(args.model, args, ranks)
    work = tokenise(episodes, data.manifest, encoder, args, context=context_length(runner.model))

    batches = []
    for first in range(0, len(work.episodes), _EPISODES_PACKED_TOGETHER):
        together = work.episodes[first : first + _EPISODES_PACKED_TOGETHER]
        batches += runner.forward.pack(
            (each for episode in together for each in episode.branches), args.max_tokens
        )
    rows = sum(len(episode.branches) for episode in work.episodes)
    tokens = sum(batch.tokens for batch in batches)
    log.info(f"Scoring {tokens:,} tokens, in {plural(rows, 'row')} of {split}.")

    with torch.no_grad():
        passes = track(runner.passes(batches), "Scoring", len(batches))
        spans = [span for tree, scores in passes for span in span_totals(tree, scores.logprobs)]
    [total] = totals_by(spans, lambda label: label.loss).values()
    kinds, ahead = totals_by(spans, lambda label: label.kind), totals_by(spans, lambda label: label.ahead)
    return Score(split, rows, work.skipped, tokens, total, kinds, ahead)
