"""Adaptive sampling on Helpdesk's real tasks, with outcomes drawn at known rates."""

from collections import Counter
from functools import cache

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from cope_data import Store, Turn, audit, build
from cope_envs.envs.helpdesk import Helpdesk
from cope_train.online import metrics
from cope_train.online.adaptive import adaptive_odds, draw_by_odds
from cope_train.online.curriculum import Curriculum
from cope_train.online.recipe_files import load_recipe

POOL = 600
ONE_TURN = {
    "messages": ({"role": "user", "content": "Help."}, {"role": "assistant", "content": "go"}),
    "turns": (Turn(1, "go"),),
}


@cache
def request(task):
    opening, info = Helpdesk().reset(options={"task_id": task})
    return "no_change" if info["kind"] == "no_change" else "move" if "move" in opening else "other"


def curriculum(**keys):
    return Curriculum(load_recipe("helpdesk-self-train", {"task_pool": POOL, "tasks": 100} | keys))


def simulate(course, rates, steps, store=None):
    """Each step's metrics, and each request's share of its tries and of its weight."""
    rng, lines = np.random.RandomState(0), []
    for step in range(1, steps + 1):
        plans = course.plan(step)
        episodes = [
            replace(plan.episode, success=bool(rng.random() < rates[request(plan.task)]), **ONE_TURN)
            for plan in plans
        ]
        if store is not None:
            store.add(episodes, {"step": step})
        weighed = course.weigh(episodes)
        line = Counter(metrics.rates(episodes, "success") | metrics.forecast_mix(weighed))
        for plan, weight in zip(plans, weighed["weight"], strict=True):
            line[f"tries/{request(plan.task)}"] += 1 / len(plans)
            line[f"weight/{request(plan.task)}"] += weight
        lines.append(line)
    return lambda key: np.mean([line[key] for line in lines[5:]])


@pytest.fixture(scope="module")
def shares():
    tasks = Counter(request(plan.task) for plan in curriculum(sampling="uniform", tasks=POOL).plan(1))
    return {name: count / POOL for name, count in tasks.items()}


@pytest.mark.parametrize("balance", ["tasks", "none", "uniform"])
def test_a_hidden_hard_kind_gets_the_tries_and_moves_no_rate_or_weight(balance, shares):
    rates = {"move": 0.2, "other": 0.9, "no_change": 0.95}
    mean = simulate(curriculum(balance=balance), rates, 30)
    assert mean("tries/move") > 2.5 * shares["move"]

    won = {name: shares[name] * rates[name] for name in rates}
    change = shares["move"] + shares["other"]
    assert mean("success") == pytest.approx(sum(won.values()), abs=0.025)
    assert mean("success/change") == pytest.approx((won["move"] + won["other"]) / change, abs=0.025)
    assert mean("task_share/change") == pytest.approx(change, abs=0.025)
    due = {
        "tasks": shares["move"],
        "none": won["move"] / sum(won.values()),
        "uniform": shares["move"] / change / 2,
    }
    weights = {name: mean(f"weight/{name}") for name in rates}
    assert weights["move"] / sum(weights.values()) == pytest.approx(due[balance], rel=0.15)
    assert sum(weights.values()) / 100 == pytest.approx(sum(won.values()), rel=0.06)


@pytest.mark.parametrize("keys", [{}, {"sampling": "uniform", "oversample": 6, "starved_below": 0.8}])
def test_a_runs_episodes_are_audited_and_built_as_if_every_task_had_been_played(keys, shares, tmp_path):
    rates, store = {"move": 0.2, "other": 0.9, "no_change": 0.95}, Store(tmp_path / "episodes")
    easy = shares["no_change"]
    assert simulate(curriculum(**keys), rates, 20, store)("tries/no_change") < easy / 2

    found, true_rate = audit(store), sum(shares[name] * rates[name] for name in rates)
    low, high = found.mix.interval
    assert low < true_rate < high < low + 0.12
    assert found.mix.success_rate == pytest.approx(true_rate, abs=0.025)
    change = (true_rate - easy * rates["no_change"]) / (1 - easy)
    assert found.mix.kinds["change"].success_rate == pytest.approx(change, abs=0.035)
    late = [each for each in found.training_periods if each.kind == "no_change"][-1]
    built = build(store, tmp_path / "dataset", val_fraction=0)
    drawn = {name: kind.episodes for name, kind in built.draw.kinds.items()}
    seen = found.mix.kinds["no_change"].task_share, late.task_share, drawn["no_change"] / sum(drawn.values())
    assert seen == pytest.approx([easy] * 3, abs=0.03)


def test_a_hopeless_kind_keeps_its_plain_share(shares):
    mean = simulate(curriculum(), {"move": 0, "other": 0.5, "no_change": 1}, 10)
    assert mean("tries/move") == pytest.approx(shares["move"], abs=0.02)
    assert mean("tries/other") > 1.4 * shares["other"]


def test_within_a_kind_a_hard_task_gets_more_and_a_hopeless_one_does_not():
    successes = np.array([2.0, 0, *[15] * 8])
    hard, hopeless, easy, *_ = odds = adaptive_odds(successes, np.full(10, 16.0), np.full(10, "kind"), 64)
    assert hard > 5 * easy
    assert hopeless == pytest.approx(odds.mean())


def test_importance_weights_give_each_task_its_due_even_when_some_are_always_drawn():
    odds, rng, total = np.array([50.0, 9, 3, 1, 1, 1]), np.random.RandomState(0), Counter()
    for _ in range(3000):
        drawn = draw_by_odds(odds, np.array(list("ababab")), 3, rng)
        assert len(drawn) == 3
        total.update(drawn)
    assert [total[task] / 3000 for task in range(6)] == pytest.approx([0.5] * 6, rel=0.1)
    assert draw_by_odds(odds, np.full(6, "a"), 6, rng) == pytest.approx(dict.fromkeys(range(6), 1.0))


def test_the_saved_window_is_all_that_decides_the_next_step():
    first, resumed = curriculum(), curriculum()
    simulate(first, {"move": 0.2, "other": 0.9, "no_change": 1}, 3)
    resumed.window = msgspec.json.decode(msgspec.json.encode(first.window))
    assert resumed.plan(4) == first.plan(4)
    assert sum(request(plan.task) == "move" for plan in resumed.plan(4)) > 40
