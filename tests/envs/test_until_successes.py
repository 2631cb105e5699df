"""`collect --until-successes`: which tries are played, and that they change no rate."""

import json
from collections import defaultdict

import msgspec
import pytest

import cope_data
from cope_data import InputError, Store
from cope_envs import collect
from cope_envs.envs.helpdesk import Helpdesk
from cope_envs.settings import CollectSettings

TASKS = 60


def run(out, **settings):
    return collect("helpdesk", "expert:0.4", out, **{"tasks": TASKS} | settings)


def episodes(store):
    return {episode.id: episode for episode in Store(store)}


def rates(kinds):
    return {name: (kind.success_rate, kind.interval) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def retried(tmp_path_factory):
    return run(tmp_path_factory.mktemp("retried"), until_successes=2, max_tries=5)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"), group=2)


def test_a_task_is_tried_until_its_last_wanted_success_or_its_last_try(retried):
    tries = defaultdict(list)
    for episode in sorted(Store(retried.store), key=lambda episode: episode.repeat):
        assert episode.repeat == len(tries[episode.task_id]) and episode.extra_try == (episode.repeat >= 2)
        tries[episode.task_id].append(episode.success)
    assert {len(each) for each in tries.values()} == {2, 3, 4, 5}
    assert all((sum(each) == 2 and each[-1]) or (sum(each) < 2 and len(each) == 5) for each in tries.values())
    solved = sum(map(any, tries.values()))
    assert f"{solved} of {TASKS} tasks have a success" in retried.summary()


def test_every_reported_rate_is_that_of_a_run_without_retries(retried, plain, tmp_path):
    assert retried.overall.solved_tasks > plain.overall.solved_tasks
    expected = rates(plain.kinds)
    assert rates(retried.kinds) == expected
    assert (retried.overall.pass_k, retried.overall.score) == (plain.overall.pass_k, plain.overall.score)
    log = tmp_path / "log.jsonl"
    log.write_text("\n".join(json.dumps(msgspec.to_builtins(episode)) for episode in Store(retried.store)))
    imported = cope_data.import_logs(retried.store, tmp_path / "imported").store
    for source in (retried.store, imported, log):
        assert rates(cope_data.audit(source).mix.kinds) == expected
    assert {kind.difference for kind in cope_data.compare(plain.store, retried.store).kinds.values()} == {0}
    kinds = cope_data.build(retried.store, tmp_path / "dataset", val_fraction=0).splits["train"].kinds
    assert rates(kinds) == expected
    for name, kind in kinds.items():
        assert kind.weighted_task_share == pytest.approx(plain.kinds[name].tasks / TASKS)


def test_mixing_with_a_run_that_shares_its_episodes_adds_no_bias(retried, plain, tmp_path):
    four = run(tmp_path, group=4)
    assert rates(cope_data.audit([retried.store, four.store]).mix.kinds) == rates(plain.kinds)
    assert rates(cope_data.audit([four.store, retried.store]).mix.kinds) == rates(four.kinds)


def test_concurrency_and_raising_the_limits_change_no_episode(retried, tmp_path):
    run(tmp_path, tasks=20)
    run(tmp_path, until_successes=2, max_tries=3, concurrency=1)
    resumed = run(tmp_path, until_successes=2, max_tries=5, concurrency=7)
    assert episodes(tmp_path) == episodes(retried.store) and resumed.kinds == retried.kinds
    files = Store(tmp_path).files()
    assert run(tmp_path, until_successes=2, max_tries=5).kinds == retried.kinds
    assert Store(tmp_path).files() == files


def test_wanting_more_successes_later_keeps_rates_unbiased(retried, tmp_path):
    first = run(tmp_path, until_successes=1, max_tries=5)
    assert run(tmp_path, until_successes=2, max_tries=5).kinds == retried.kinds
    assert rates(cope_data.audit(tmp_path).mix.kinds) == rates(first.kinds)


@pytest.mark.parametrize(("group", "wanted", "most"), [(1, 1, 8), (1, 2, 16), (8, 1, 15), (16, 2, 30)])
def test_by_default_a_group_of_any_size_leaves_room_for_extra_tries(group, wanted, most):
    assert CollectSettings(group=group, until_successes=wanted).tries.most == most


def test_a_rerun_after_errors_ends_with_the_same_episodes(retried, tmp_path, monkeypatch):
    start, resets = Helpdesk.start, iter(range(10_000))

    def flaky(self, task):
        if next(resets) % 20 == 7:
            raise RuntimeError("the simulator broke")
        return start(self, task)

    with monkeypatch.context() as patch:
        patch.setattr(Helpdesk, "start", flaky)
        assert run(tmp_path, until_successes=2, max_tries=5, max_errors=100).errors > 3
    assert run(tmp_path, until_successes=2, max_tries=5).kinds == retried.kinds
    assert episodes(tmp_path) == episodes(retried.store)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_tries": 4}, "--max-tries needs --until-successes"),
        ({"until_successes": 3, "max_tries": 2}, "fewer than --until-successes 3"),
        ({"until_successes": 1, "max_tries": 2, "group": 4}, "fewer than --group 4"),
        ({"until_successes": 0}, "--until-successes must be"),
    ],
)
def test_limits_that_make_no_sense_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, **settings)
