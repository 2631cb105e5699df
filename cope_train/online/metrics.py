"""What a step reports about its episodes, by kind, and the trends that deserve a warning."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import polars as pl

from cope_data._util.results import percent
from cope_data.balance.outcomes import group_mass
from cope_data.episode import Episode
from cope_data.usage import AGENT, Usage
from cope_envs.base import Attempt
from cope_envs.specs import EnvSpec
from cope_train.engine.checkpoint import Line
from cope_train.online.curriculum import AIDED_POLICY
from cope_train.online.objective import samples

_IS_FIRST = pl.col("group").is_first_distinct().cast(pl.Float64)


def _ratio(counted: str | pl.Expr, among: str | pl.Expr | int = 1) -> pl.Expr:
    """By importance weights, so that a rate is the same however often the hard tasks are drawn."""
    part, whole = (pl.col(each) if isinstance(each, str) else each for each in (counted, among))
    return (pl.col("importance") * part).sum() / (pl.col("importance") * whole).sum()


def _mean_over_tasks(name: str) -> pl.Expr:
    """A group is one task's episodes, and errors can leave the groups unequal in size."""
    return _ratio(pl.col(f"group_{name}") * _IS_FIRST, _IS_FIRST)


_RATES = {
    "episodes": pl.len(),
    "groups": pl.col("group").n_unique(),
    "success": _mean_over_tasks("success"),
    "score": _mean_over_tasks("score"),
    "turns": _ratio("turns"),
    "tool_calls": _ratio("calls", "turns"),
    "successes_without_call": _ratio(pl.col("success") & (pl.col("calls") == 0), "success"),
    "invalid": _ratio("invalid", "turns"),
    "cut_off": _ratio("cut_off", "replies"),
    "truncated": _ratio("truncated"),
    "equal_groups": _mean_over_tasks("equal"),
    "entropy": _ratio("surprise", "tokens"),
}


class Clock:
    """The time that a step has taken, in all and in each phase."""

    def __init__(self) -> None:
        self._started = monotonic()
        self._phases: Line = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started, name = monotonic(), f"{phase}_seconds"
        yield
        self._phases[name] = self._phases.get(name, 0) + monotonic() - started

    def read(self) -> Line:
        return {"seconds": monotonic() - self._started, **self._phases}


def rates(episodes: Sequence[Episode], reward: str) -> Line:
    """Of the episodes that the model played from their start, and that did not end in an error."""
    sound = [episode for episode in episodes if episode.status != "error"]
    unaided = [_facts(episode) for episode in sound if episode.policy != AIDED_POLICY]
    counts = {"errors": len(episodes) - len(sound), "aided": len(sound) - len(unaided)}
    if not unaided:
        return {"success": None, **counts}
    facts = pl.DataFrame(unaided).with_columns(
        pl.col("success", "score").mean().over("group").name.prefix("group_"),
        group_equal=pl.col(reward).n_unique().over("group") == 1,
    )
    overall = {
        name: value for name, value in facts.select(**_RATES).row(0, named=True).items() if _known(value)
    }
    return overall | counts | _by_kind(facts.group_by("kind").agg(**_RATES))


def held_out_rates(episodes: Sequence[Episode], prefix: str, env: EnvSpec) -> Line:
    """With the benchmark's own headline rates, where it has any."""
    wanted = ("success", "score", "episodes", "errors")
    figures = {key: value for key, value in rates(episodes, "success").items() if key.split("/")[0] in wanted}
    figures |= {
        name.replace(" ", "_"): rate
        for name, rate in env.env_class.aggregates(
            [Attempt.of(episode, env.label) for episode in episodes if episode.status != "error"]
        ).items()
    }
    return {prefix + key: value for key, value in figures.items()}


def forecast_mix(weighed: pl.DataFrame) -> Line:
    """Each kind's share of the step's groups, of its successes' base weight, and of their boosted weight."""
    kinds = weighed.group_by("kind").agg(
        pl.col("boost").max(),
        task_share=group_mass(),
        success_share=pl.col("base").sum(),
        forecast_share=pl.col("weight").sum(),
    )
    shares = pl.col("^.*_share$")
    return _by_kind(kinds.sort("kind").with_columns(shares / shares.sum()))


def in_brief(line: Line) -> str:
    names = {"success": "success", "start_success": "held-out at the start", "eval_success": "held-out"}
    figures = (
        f"{words} {percent(line[name])}" for name, words in names.items() if line.get(name) is not None
    )
    return f"Step {line['step']}: {', '.join(figures)} ({line['seconds']:.1f} s)"


def warnings(lines: Sequence[Line], window: int) -> list[str]:
    """What has become true with the last line, and was not at any time in the window before it."""
    now = _troubles(lines, window)
    for earlier in range(1, window + 1) if now else ():
        now = {key: text for key, text in now.items() if key not in _troubles(lines[:-earlier], window)}
    return list(now.values())


def _troubles(lines: Sequence[Line], window: int) -> dict[tuple[str, str], str]:
    if len(lines) < window:
        return {}
    found = {}
    recent = lines[-window:]
    for kind in sorted(
        {key.partition("/")[2] for line in recent for key in line if key.startswith("success/")}
    ):
        groups, success, share = _pooled(recent, kind)
        if not success and not share and groups >= 10:
            found["starved", kind] = (
                f"{kind!r} has had no success in {window} steps, so no weight can put it into the forecast "
                "data. See oversample and expert_share."
            )
        # Against the best stretch so far, so that a slow decline shows too.
        stretches = (lines[end - window : end] for end in range(window, len(lines) - window + 1))
        best = max((_pooled(stretch, kind) for stretch in stretches), key=lambda each: each[1], default=None)
        if best is None or not best[0]:
            continue
        # Episodes of one group are alike, so the error counts groups.
        mean = (best[1] + success) / 2
        error = math.sqrt(mean * (1 - mean) * (1 / best[0] + 1 / groups))
        if best[1] - success > 2 * error and share < 0.9 * best[2]:
            found["falling", kind] = (
                f"The success of {kind!r} fell from {percent(best[1])} to {percent(success)}, while its "
                f"share of the forecast data shrank from {percent(best[2])} to {percent(share)}. The two can "
                "feed each other. See balance, sampling and expert_share."
            )
    return found


def _pooled(lines: Sequence[Line], kind: str) -> tuple[int, float, float]:
    """A kind's groups, success rate and mean share of the forecast data, over some steps."""
    groups = sum(line.get(f"groups/{kind}", 0) for line in lines)
    successes = sum(line.get(f"groups/{kind}", 0) * line.get(f"success/{kind}", 0) for line in lines)
    share = sum(line.get(f"forecast_share/{kind}", 0) for line in lines) / len(lines)
    return groups, successes / max(1, groups), share


def _facts(episode: Episode) -> dict[str, Any]:
    logprobs = [logprob for sample in samples(episode) for logprob in sample.logprobs]
    usage = episode.usage.get(AGENT, Usage(replies=0))
    return {
        "kind": episode.kind,
        "group": episode.group_id,
        "importance": episode.importance,
        "success": bool(episode.success),
        "score": episode.score or 0.0,
        "truncated": episode.status == "truncated",
        "turns": len(episode.turns),
        "calls": sum(bool(turn.calls) for turn in episode.turns),
        "invalid": sum(not turn.valid for turn in episode.turns),
        "replies": usage.replies,
        "cut_off": usage.cut_off,
        "tokens": len(logprobs),
        "surprise": -math.fsum(logprobs),
    }


def _by_kind(table: pl.DataFrame) -> Line:
    rows = table.sort("kind").to_dicts()
    return {
        f"{name}/{row['kind']}": row[name] for name in table.columns[1:] for row in rows if _known(row[name])
    }


def _known(value: float | None) -> bool:
    return value is not None and not math.isnan(value)
