"""The groups that the benchmark updates on: two made to a shape, and two real ones."""

import random
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cope_train.tree.prefix_tree import Branch, Sampled, Span

if TYPE_CHECKING:
    from cope_data.episode import Episode

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Trajectory(NamedTuple):
    turns: list[Branch]
    forecasts: list[Branch]
    """None for a failure."""


class Shape(NamedTuple):
    """All but the first three are numbers of tokens."""

    episodes: int
    successes: int
    steps: int
    prompt: int
    turn: int
    observation: int
    request: int
    target: int

    def group(self, vocabulary: int = 40_000) -> list[Trajectory]:
        rng = random.Random(0)

        def text(length: int) -> list[int]:
            return rng.choices(range(vocabulary), k=length)

        prompt, request, group = text(self.prompt), text(self.request), []
        for number in range(self.episodes):
            history, turns, forecasts = [prompt], [], []
            for _ in range(self.steps):
                said = text(self.turn)
                turns.append(_as_sampled(_ending_in(history, said), 1.0 if number < self.successes else -1.0))
                forecasts.append(_ending_in([*history, request], text(self.target)))
                history = [*history, said, text(self.observation)]
            group.append(Trajectory(turns, forecasts if number < self.successes else []))
        return group


HOUSEHOLD = Shape(
    episodes=8, successes=4, steps=20, prompt=300, turn=50, observation=60, request=25, target=25
)
TOOLS = Shape(
    episodes=5, successes=3, steps=15, prompt=5000, turn=80, observation=220, request=25, target=180
)
SHAPES = {
    "household-episode": HOUSEHOLD._replace(episodes=1, successes=1),
    "tools-episode": TOOLS._replace(episodes=1, successes=1),
    "household": HOUSEHOLD,
    "tools": TOOLS,
}
NAMES = (*SHAPES, "alfworld", "airline")


def make(name: str, data: Path | None) -> list[Trajectory]:
    if name in SHAPES:
        return SHAPES[name].group()
    if data is None:
        raise SystemExit(f"{name} needs the benchmark data: set COPE_TEST_DATA to its folder.")
    import cope_data
    import cope_envs

    if name == "airline":
        return _tokenised(list(cope_data.read_episodes(data / "logs/tau1/gpt-4o_airline.json")))
    with tempfile.TemporaryDirectory() as store:
        games = {"data_dir": data / "alfworld/new", "split": "valid_train", "max_steps": 20}
        cope_envs.collect("alfworld", "expert:0.5", store, tasks=20, group=8, env_settings=games)
        return _tokenised(list(cope_data.Store(store)))


def _tokenised(episodes: Sequence["Episode"]) -> list[Trajectory]:
    """The first group, by task, in which half of the episodes succeed."""
    from cope_data.forecast import Targets, Wording, needs_turns
    from cope_train.engine.models import load_tokenizer
    from cope_train.tokenize.encoder import Encoder

    by_task = groupby(sorted(episodes, key=lambda each: str(each.task_id)), lambda each: each.task_id)
    groups = (list(members) for _, members in by_task)
    group = next(each for each in groups if 2 * sum(bool(episode.success) for episode in each) == len(each))
    in_turns = any(needs_turns(turn) for episode in group for turn in episode.turns)
    encoder, wording = (
        Encoder(load_tokenizer(SMOLLM2)),
        Wording.asking_for(3, "turns" if in_turns else "list"),
    )
    return [
        Trajectory(
            [
                _as_sampled(encoder.own_turn(each, turn, 1.0), 1.0 if each.success else -1.0)
                for turn in each.turns
            ],
            [encoder.forecast(each, row, wording, 1.0) for row in Targets().rows(each) if each.success],
        )
        for each in group
    ]


def _ending_in(history: list[list[int]], target: list[int]) -> Branch:
    start = sum(map(len, history))
    return Branch([*history, target], [Span(start, start + len(target), 1.0, "forecast")])


def _as_sampled(turn: Branch, advantage: float) -> Branch:
    [span] = turn.spans
    return Branch(turn.pieces, [span._replace(sampled=Sampled(advantage, [0.0] * (span.end - span.start)))])
