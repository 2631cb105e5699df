"""What each step plays and what its successes weigh, both from a running window of the last steps."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import polars as pl

from cope_data._util.errors import InputError, plural
from cope_data.balance.outcomes import tabulate
from cope_data.balance.weights import check_shares, parse_balance, weigh
from cope_data.episode import Episode
from cope_envs.base import TextEnv
from cope_envs.evaluation.task_lists import choose_tasks
from cope_envs.specs import EpisodeSpec, text_env
from cope_train.online.adaptive import KindFinder, Numbers, adaptive_odds, draw_by_odds
from cope_train.online.recipe import Recipe
from cope_train.online.training_tasks import training_task_list

POLICY = "online"
AIDED_POLICY = "expert+online"
"""Labels the episodes that the expert started off."""

_REMEMBERED = ("episode_id", "group_id", "kind", "importance", "success", "rows")


class Curriculum:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.window: list[list[dict[str, Any]]] = []
        """The outcomes of each of the last steps. It is all that a checkpoint needs to hold of this."""
        with closing(recipe.training_env.make()) as made:
            env = text_env(made)
            tasks = choose_tasks(env, training_task_list(recipe), recipe.task_pool, seed=0)
            self._pool = [EpisodeSpec.of(recipe.training_env, env, task, seed=0, id="") for task in tasks]
            self._finder = KindFinder(env, tasks) if recipe.sampling == "adaptive" else None
        if recipe.tasks > len(self._pool):
            raise InputError(
                f"tasks is {recipe.tasks}, but there are {plural(len(self._pool), 'task')} to train on, "
                "and a step plays none twice. Lower it, and raise group for more episodes."
            )
        if recipe.expert_share and type(env).expert is TextEnv.expert:
            raise InputError(f"expert_share needs an expert, and {recipe.env} has none.")
        self._given = self._kinds = np.array([plan.episode.kind for plan in self._pool])
        self._balance = parse_balance(recipe.balance)
        sizes = Counter(self._given.tolist())
        check_shares(self._balance, sizes)
        self._by_odds = recipe.sampling == "adaptive" or recipe.oversample > 1
        if self._balance == "tasks" and self._by_odds:
            self._balance = sizes  # the tasks tried are no longer a fair sample
        self._drawn: dict[str, dict[str, Any]] = {}

    def plan(self, step: int) -> list[EpisodeSpec]:
        """The step's episodes, group after group."""
        recipe, starved = self._recipe, self.starved()
        rng = np.random.RandomState([recipe.seed, step, 0])
        if self._by_odds:
            odds = np.where(np.isin(self._given, starved), recipe.oversample, 1.0)
            if self._finder:
                record = self._record()
                self._kinds = self._finder.find(*record)
                odds *= adaptive_odds(*record, self._kinds, recipe.tasks * recipe.group)
            chosen = draw_by_odds(odds, self._kinds, recipe.tasks, rng)
        else:
            epoch, batch = divmod(step - 1, len(self._pool) // recipe.tasks)
            order = np.random.RandomState([recipe.seed, epoch, 1]).permutation(len(self._pool))
            chosen = dict.fromkeys(order[batch * recipe.tasks :][: recipe.tasks].tolist(), 1.0)
        seed, plans, self._drawn = int(rng.randint(2**31)), [], {}
        for index, importance in chosen.items():
            task = self._pool[index]
            aided = task.episode.kind in starved and rng.random() < recipe.expert_share
            policy = AIDED_POLICY if aided else POLICY
            labels = {"policy": policy, "training_step": step, "importance": importance}
            lead = int(rng.randint(recipe.expert_steps)) + 1 if aided else 0
            group = task.repeated(recipe.group, f"step-{step}", seed=seed, expert_steps=lead, **labels)
            self._drawn |= {each.episode.id: {"aided": aided, "task": index} for each in group}
            plans += group
        return plans

    def weigh(self, episodes: Sequence[Episode]) -> pl.DataFrame:
        """Add the step last planned to the window, and return its episodes' outcomes with their weights."""
        recipe = self._recipe
        sound = [episode for episode in episodes if episode.status != "error"]
        outcomes = tabulate(sound, recipe.targets).select(_REMEMBERED).to_dicts()
        outcomes = [outcome | self._drawn[outcome["episode_id"]] for outcome in outcomes]
        self.window = [*self.window, outcomes][-recipe.window :]
        weighed = weigh(
            self._outcomes(),
            balance=self._balance,
            max_boost=recipe.max_boost,
            mixed_groups_only=recipe.mixed_groups_only,
        )
        if self._finder and self._balance != "none":
            weighed = self._boost_found_kinds(weighed)
        return weighed.tail(len(sound))

    def starved(self) -> list[str]:
        """The kinds that seldom succeed without the expert."""
        if not self.window:
            return []
        rate = (pl.col("success") * pl.col("importance")).sum() / pl.col("importance").sum()
        rates = self._outcomes().filter(~pl.col("aided")).group_by("kind").agg(rate)
        return sorted(rates.filter(pl.col("success") < self._recipe.starved_below)["kind"])

    def _record(self) -> tuple[Numbers, Numbers]:
        """Each task's successes and tries in the window, without the expert."""
        successes, tries = np.zeros((2, len(self._pool)))
        for outcome in (each for step in self.window for each in step if not each["aided"]):
            successes[outcome["task"]] += outcome["success"]
            tries[outcome["task"]] += 1
        return successes, tries

    def _boost_found_kinds(self, weighed: pl.DataFrame) -> pl.DataFrame:
        """Each gets the part of its given kind's target that it has of that kind's tasks."""
        kinds = pl.DataFrame({"kind": self._given, "found": self._kinds}).select(
            "found", part=pl.len().over("found") / pl.len().over("kind")
        )
        mass = pl.col("base").sum().over("found")
        boost = pl.col("target") * pl.col("part") * pl.col("base").sum() / mass
        return (
            weighed.hstack(kinds[weighed["task"]])
            .with_columns(boost=pl.when(mass > 0).then(boost.clip(None, self._recipe.max_boost)))
            .with_columns(weight=pl.col("base") * pl.col("boost").fill_null(0.0))
        )

    def _outcomes(self) -> pl.DataFrame:
        # Checkpoints of format version 1 have no importance weights.
        return pl.DataFrame([{"importance": 1.0} | outcome for step in self.window for outcome in step])
