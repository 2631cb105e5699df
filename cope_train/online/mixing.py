"""A run on several envs: each has a curriculum of its own, and they are balanced against each other."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import polars as pl
from msgspec.structs import replace

from cope_data.episode import Episode
from cope_envs.specs import EpisodeSpec
from cope_train.engine.checkpoint import Line
from cope_train.online import metrics
from cope_train.online.curriculum import Curriculum
from cope_train.online.recipe import Recipe
from cope_train.online.rollouts import is_from


class MixedCurriculum:
    """Each env gets a fixed number of a step's groups. Successes are boosted by env, and then by kind."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._parts = {label: Curriculum(part) for label, part in recipe.by_env.items()}
        self._masses: dict[str, list[float]] = {label: [] for label in self._parts}
        """The base weight of each env's successes, in each of the last steps."""

    @property
    def window(self) -> list[list[dict[str, Any]]]:
        """What a checkpoint holds of this."""
        return [[{"window": part.window, "masses": self._masses[env]} for env, part in self._parts.items()]]

    @window.setter
    def window(self, saved: list[list[dict[str, Any]]]) -> None:
        for (label, part), state in zip(self._parts.items(), saved[0] if saved else (), strict=False):
            part.window, self._masses[label] = state["window"], state["masses"]

    def plan(self, step: int) -> list[EpisodeSpec]:
        """Each env's groups are spread evenly through the step, so that its mini-batches are mixed too."""
        placed = []
        for label, part in self._parts.items():
            groups = self._recipe.by_env[label].tasks
            for number, plan in enumerate(part.plan(step)):
                # Two envs may have a task of the same id.
                named = plan._replace(episode=replace(plan.episode, id=f"{label}/{plan.episode.id}"))
                placed.append(((number // self._recipe.group + 0.5) / groups, named))
        return [plan for _, plan in sorted(placed, key=lambda pair: pair[0])]

    def weigh(self, episodes: Sequence[Episode]) -> pl.DataFrame:
        """As `Curriculum.weigh`, with each kind named ENV/KIND."""
        recipe, tables = self._recipe, {}
        for label, part in self._parts.items():
            own = [each for each in episodes if is_from(each, label) and each.status != "error"]
            if own:
                tables[label] = part.weigh([replace(e, id=e.id.removeprefix(f"{label}/")) for e in own])
            mass = float(tables[label]["base"].sum()) if own else 0.0
            self._masses[label] = [*self._masses[label], mass][-recipe.window :]
        boosted = (
            table.with_columns(
                episode_id=f"{label}/" + pl.col("episode_id"),
                kind=f"{label}/" + pl.col("kind"),
                boost=(pl.col("boost") * self._boost(label)).clip(None, recipe.max_boost),
            )
            for label, table in tables.items()
        )
        weighed = pl.concat(boosted, how="diagonal_relaxed")
        return weighed.with_columns(weight=pl.col("base") * pl.col("boost").fill_null(0.0))

    def _boost(self, label: str) -> float:
        """What gives an env's successes the share that it has of the groups."""
        mass, recipe = sum(self._masses[label]), self._recipe
        if recipe.balance == "none" or not mass:
            return 1.0
        return recipe.by_env[label].tasks / recipe.tasks * sum(map(sum, self._masses.values())) / mass


def make_curriculum(recipe: Recipe) -> Curriculum | MixedCurriculum:
    return MixedCurriculum(recipe) if len(recipe.by_env) > 1 else Curriculum(*recipe.by_env.values())


def step_rates(recipe: Recipe, episodes: Sequence[Episode]) -> Line:
    line = metrics.rates(episodes, recipe.reward)
    if len(recipe.by_env) == 1:
        return line
    line = {key: value for key, value in line.items() if "/" not in key}
    for label in recipe.by_env:
        own = [episode for episode in episodes if is_from(episode, label)]
        line |= _of_env(label, metrics.rates(own, recipe.reward))
    return line


def held_out_rates(recipe: Recipe, episodes: Sequence[Episode], prefix: str) -> Line:
    """Success and score over all are means over the envs, whatever the sizes of their splits."""
    lines = {
        label: metrics.held_out_rates([e for e in episodes if is_from(e, label)], prefix, part.held_out_env)
        for label, part in recipe.by_env.items()
    }
    if len(lines) == 1:
        return lines.popitem()[1]
    line: Line = {}
    for name, pool in {"success": fmean, "score": fmean, "episodes": sum, "errors": sum}.items():
        values: list[Any] = [each.get(prefix + name) for each in lines.values()]
        line[prefix + name] = None if None in values else pool(values)  # type: ignore[operator]
    return line | {key: value for label, own in lines.items() for key, value in _of_env(label, own).items()}


def _of_env(label: str, line: Line) -> Line:
    """`success/KIND` becomes `success/ENV/KIND`, and `success` becomes `success_by_env/ENV`."""
    return {
        key.replace("/", f"/{label}/", 1) if "/" in key else f"{key}_by_env/{label}": value
        for key, value in line.items()
    }
