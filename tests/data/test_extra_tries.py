"""Logs in which tasks were tried until they succeeded, by seeded simulation."""

import numpy as np
import polars as pl
import pytest

import cope_data
from cope_data.analysis import chance, statistics


def retried(rng, chances, kinds, wanted=1, most=8):
    """A row for each try, as `collect --until-successes` would play them."""
    won = rng.rand(len(chances), most) < np.array(chances)[:, None]
    task, repeat = np.nonzero(won.cumsum(axis=1) - won < wanted)
    columns = {"task_id": task.astype(str), "kind": np.array(kinds)[task], "success": won[task, repeat]}
    return pl.DataFrame(columns | {"env": "", "extra_try": repeat >= wanted}).with_columns(group_id="task_id")


@pytest.mark.parametrize("wanted", [1, 3])
def test_rates_and_weights_are_those_of_the_tasks(wanted):
    log = retried(np.random.RandomState(0), [0.8, 0.2] * 1500, ["easy", "hard"] * 1500, wanted)
    kinds = cope_data.audit(log).mix.kinds
    assert [kind.success_rate for kind in kinds.values()] == pytest.approx([0.8, 0.2], abs=0.02)
    assert [kind.weighted_task_share for kind in kinds.values()] == pytest.approx([0.5, 0.5])
    unmarked = statistics.success_rate(log.filter(kind="hard").drop("extra_try"))[0]
    assert unmarked > 0.2 + 0.15 / wanted**2


def test_intervals_cover_the_true_rate():
    rng = np.random.RandomState(0)
    logs = (retried(rng, rng.beta(1, 2, 40), ["a"] * 40, wanted=2) for _ in range(200))
    assert sum(low <= 1 / 3 <= high for _, (low, high) in map(statistics.success_rate, logs)) >= 188


def test_kinds_that_are_alike_seldom_pass_for_skew():
    rng = np.random.RandomState(0)
    logs = (retried(rng, rng.beta(1, 2, 60), ["a", "b"] * 30) for _ in range(40))
    assert sum(chance.skew_p_value(log) <= 0.05 for log in logs) <= 4


@pytest.mark.parametrize("ids", [("a", "b"), ("t/0", "t/1")])
def test_the_shape_of_an_id_changes_no_rate(ids):
    first = {"id": ids[0], "task_id": "t", "success": False}
    assert (
        cope_data.audit([first, first | {"id": ids[1], "success": True, "extra_try": True}]).mix.success_rate
        == 0
    )


def test_an_extra_try_of_no_task_is_refused():
    log = [{"id": "a", "success": False}, {"id": "b", "success": True, "extra_try": True}]
    with pytest.raises(cope_data.InputError, match=r"'b' is an `extra_try` of no task.*--task-field"):
        cope_data.audit(log)


def test_no_kind_is_found_in_what_a_retry_is_told():
    def chat(is_retry):
        request = "Your last attempt failed. " * is_retry + "Solve it."
        return [{"role": "user", "content": request}, {"role": "assistant", "content": "done"}]

    log = retried(np.random.RandomState(0), [0.4] * 400, ["a"] * 400).to_dicts()
    assert not cope_data.audit([each | {"messages": chat(each["extra_try"])} for each in log]).found_kinds
