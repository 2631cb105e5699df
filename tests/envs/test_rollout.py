import asyncio
import threading
import time
from contextlib import closing
from statistics import fmean
from typing import ClassVar

import gymnasium as gym
import pytest

from cope_data import CopeError, Episode, InputError, Store
from cope_envs import Outcome, Policy, Prompt, Reply, Task, TextEnv, collect, evaluate
from cope_envs.evaluation import resuming
from cope_envs.evaluation.conditions import draw_tasks
from cope_envs.policies.base import Scripted
from cope_envs.policies.batching import BatchedPolicy
from cope_envs.rollout.pool import RolloutPool
from cope_envs.specs import EnvSpec, EpisodeSpec
from tests.logs import agent


class Countdown(TextEnv):
    """Task n succeeds after n + 1 steps. Tasks in `broken` crash."""

    broken: ClassVar[set[str]] = set()
    open_envs: ClassVar[set[TextEnv]] = set()

    def __init__(self, max_steps=10):
        super().__init__([Task(str(n), "odd" if n % 2 else "even") for n in range(6)], max_steps)
        Countdown.open_envs.add(self)

    def start(self, task):
        self.task, self.left = task, int(task.id) + 1
        return task.id

    def act(self, action):
        if self.task.id in self.broken:
            raise ConnectionError("simulator died, api_key=hunter2")
        self.left -= 1
        return Outcome("on", success=self.left == 0)

    def expert(self):
        return "go"

    def close(self):
        Countdown.open_envs.discard(self)


class Slow(Countdown):
    blocking = True

    def act(self, action):
        time.sleep(0.002 * (6 - int(self.task.id)))
        return super().act(action)


class Meeting(Countdown):
    """A step returns only while another env is stepping too."""

    blocking = True
    barrier = threading.Barrier(2, timeout=20)

    def act(self, action):
        self.barrier.wait()
        return Outcome("met", success=True)


@pytest.fixture(autouse=True)
def _registered():
    for env in (Countdown, Slow, Meeting):
        gym.register(f"test/{env.__name__}-v0", env)
    yield
    Countdown.broken.clear()
    for env in (Countdown, Slow, Meeting):
        del gym.registry[f"test/{env.__name__}-v0"]
    assert not Countdown.open_envs


def rollout(env, policy, tasks, concurrency, **settings):
    plans = [
        EpisodeSpec(str(task), Episode(id=str(n), task_id=str(task)), seed=0) for n, task in enumerate(tasks)
    ]
    with closing(RolloutPool(EnvSpec(env, settings), policy, concurrency)) as rollouts:
        yield from rollouts.play(plans)


def play(env, policy, tasks=range(6), concurrency=3, **settings):
    played = rollout(env, policy, tasks, concurrency, **settings)
    return sorted(played, key=lambda episode: episode.id)


class Recording(BatchedPolicy):
    def __init__(self, context=100):
        super().__init__()
        self.batches, self.context = [], context

    def sample(self, requests):
        self.batches.append("".join(request.messages[0]["content"] for request in requests))
        return [Reply(agent("Action: go")) if len(r.messages) < self.context else None for r in requests]


def test_an_episode_depends_on_its_seed_task_and_repeat_alone(tmp_path):
    def episodes(name, **settings):
        collect("helpdesk", "expert:0.5", tmp_path / name, group=2, **settings)
        return {(episode.task_id, episode.repeat): episode.messages for episode in Store(tmp_path / name)}

    few, many = episodes("few", tasks=10, concurrency=1), episodes("many", tasks=30, concurrency=7)
    assert few == {key: many[key] for key in few}
    assert any(few[task, 0] != few[task, 1] for task, _ in few)
    assert episodes("other", tasks=10, seed=1) != few


@pytest.mark.parametrize("env", ["test/Countdown-v0", "test/Slow-v0"])
def test_a_sampler_gets_all_live_episodes_in_order_whatever_the_timing(env):
    policy = Recording()
    assert all(episode.success for episode in play(env, policy))
    assert policy.batches == ["012", "123", "234", "345", "345", "45", "45", "5", "5"]


def test_other_policies_never_wait_for_each_other():
    class FirstIsStuck(Policy):
        async def act(self, messages, tools, env, rng):
            if messages[0]["content"] == "0":
                await asyncio.wait_for(last_started.wait(), 20)
            if messages[0]["content"] == "5":
                last_started.set()
            return Reply(agent("go"))

    last_started = asyncio.Event()
    assert all(episode.success for episode in play("test/Countdown-v0", FirstIsStuck(), concurrency=2))


def test_the_first_episodes_get_on_while_later_envs_are_made():
    class Counting(Policy):
        async def act(self, messages, tools, env, rng):
            await asyncio.sleep(0)
            made.append(len(Countdown.open_envs))
            return Reply(agent("go"))

    made = []
    play("test/Countdown-v0", Counting(), [5] * 6, concurrency=6)
    assert made[0] < made[-1] == 6


def test_blocking_envs_step_at_the_same_time():
    assert [episode.success for episode in play("test/Meeting-v0", Scripted(0), range(2))] == [True, True]


def test_running_out_of_steps_or_context_is_a_truncated_failure():
    out_of_steps = play("test/Countdown-v0", Scripted(0), [1, 2], max_steps=2)
    out_of_context = play("test/Countdown-v0", Recording(context=4), [1, 2])
    for episodes in (out_of_steps, out_of_context):
        assert [(e.status, e.success, len(e.turns)) for e in episodes] == [
            ("finished", True, 2),
            ("truncated", False, 2),
        ]


def test_a_policys_own_failure_stops_the_run():
    class Failing(BatchedPolicy):
        def sample(self, requests):
            raise MemoryError("too big")

    with pytest.raises(MemoryError, match="too big"):
        play("test/Countdown-v0", Failing())


def test_leaving_early_closes_the_envs():
    played = rollout("test/Slow-v0", Recording(), [5] * 10_000, concurrency=4)
    assert next(played).success
    assert len(Countdown.open_envs) == 4
    played.close()
    assert not Countdown.open_envs


def test_the_loop_waits_for_a_caller_that_falls_behind():
    class Counting(Scripted):
        def playing(self, order):
            started.append(order)
            return super().playing(order)

    started = []
    played = rollout("test/Countdown-v0", Counting(0), [0] * 5000, concurrency=2)
    next(played)
    time.sleep(0.5)
    played.close()
    assert len(started) < 300


def test_it_runs_inside_a_running_event_loop():
    async def notebook_cell():
        return evaluate("helpdesk", "expert", tasks=3)

    assert asyncio.run(notebook_cell()).overall.successes == 3


def test_a_broken_simulator_counts_in_no_rate_and_is_retried(tmp_path, caplog):
    Countdown.broken.add("2")
    first = collect("test/Countdown-v0", "expert", tmp_path, concurrency=1)
    assert (first.overall.episodes, first.overall.success_rate) == (5, 1.0)
    (failed,) = (episode for episode in Store(tmp_path) if episode.status == "error")
    assert "simulator died" in failed.error and "simulator died" in caplog.text
    assert "hunter2" not in failed.error + caplog.text
    assert f"(1 of {failed.kind})" in caplog.text and "leaving out 1 more" in first.summary()

    Countdown.broken = {"0", "1", "3", "4", "5"}  # playing any of these again would now fail
    assert collect("test/Countdown-v0", "expert", tmp_path).overall.successes == 6
    assert [episode.status for episode in Store(tmp_path)] == ["finished"] * 6


def test_a_simulator_that_breaks_in_its_expert_is_an_error_too(monkeypatch):
    monkeypatch.setattr(Countdown, "expert", lambda env: ["go"][env.task.id == "2"])
    failed, sound = play("test/Countdown-v0", Scripted(0), [2, 3])
    assert failed.error.startswith("IndexError: list index out of range (test_rollout.py, line ")
    assert sound.error is None


def test_episodes_are_saved_while_a_slow_one_holds_up_the_rest(tmp_path, monkeypatch):
    def start(env, task):
        started.append(task)
        deadline = time.monotonic() + 20
        while len(started) == 2 and not len(Store(tmp_path)) and time.monotonic() < deadline:
            time.sleep(0.05)
        saved.append(len(Store(tmp_path)))
        return Countdown.start(env, task)

    started, saved = [], []
    monkeypatch.setattr(Slow, "start", start)
    monkeypatch.setattr(resuming, "_SECONDS_BETWEEN_SAVES", 0.5)
    collect("test/Slow-v0", "expert", tmp_path, tasks=2, concurrency=1)
    assert saved == [0, 1]


def test_a_run_of_nothing_but_errors_says_why():
    Countdown.broken.update("012345")
    with pytest.raises(CopeError, match="simulator died"):
        evaluate("test/Countdown-v0", "expert")


def test_a_store_takes_more_tasks_but_no_other_settings(tmp_path):
    collect("helpdesk", "random", tmp_path, tasks=4)
    assert collect("cope/Helpdesk-v0", "random", tmp_path, tasks=6, group=2).overall.episodes == 12
    assert len(Store(tmp_path)) == 12
    with pytest.raises(InputError, match="policy was 'random', now 'expert'"):
        collect("helpdesk", "expert", tmp_path, tasks=6)


def test_an_equal_setting_spelt_otherwise_doubles_no_episode(tmp_path):
    for temperature, tasks in [(1, 2), (1.0, 3), (1, 3)]:
        collect("helpdesk", "random", tmp_path, tasks=tasks, temperature=temperature)
        assert len(Store(tmp_path)) == tasks


def test_mistakes_in_ones_own_env_are_named(monkeypatch):
    with pytest.raises(InputError, match="not its file: mine:Mine-v0"):
        evaluate("envs/mine.py:Mine-v0", "expert")
    with pytest.raises(InputError, match="several have 'a'"):
        draw_tasks([Task("a", "x"), Task("b", "x"), Task("a", "y")], None, seed=0)
    monkeypatch.setattr(gym.registry["test/Slow-v0"], "entry_point", type("Bare", (TextEnv,), {}))
    with pytest.raises(InputError, match="must define act and start"):
        evaluate("test/Slow-v0", "expert")


def test_evaluation_is_on_held_out_tasks_unless_told_otherwise(tmp_path):
    result = evaluate("helpdesk", "expert:0.3", tasks=50, repeats=3, out=tmp_path)
    assert all(int(episode.task_id) >= 6500 for episode in Store(tmp_path))
    assert "pass^3" in result.tables()[0].header
    assert 0 < result.overall.pass_k < result.overall.success_rate
    assert evaluate("helpdesk", "expert", tasks=1, env_settings={"split": "train"}).split == "train"


def test_a_policy_that_the_env_cannot_serve_is_refused():
    with pytest.raises(InputError, match="cannot list its actions"):
        evaluate("test/Countdown-v0", "random")


def test_envs_are_kept_from_one_batch_of_episodes_to_the_next():
    plans = [EpisodeSpec("1", Episode(id=str(n)), seed=0) for n in range(4)]
    with closing(RolloutPool(EnvSpec("test/Slow-v0"), Recording(), concurrency=2)) as rollouts:
        assert len(list(rollouts.play(plans))) == 4
        first = set(Countdown.open_envs)
        assert len(list(rollouts.play(plans))) == 4
        assert Countdown.open_envs == first != set()


def test_leaving_early_ends_a_step_that_is_stuck(monkeypatch):
    def act(env, action):
        if env.task.id == "1":
            stuck.set()
            released.append(closed.wait(20))
        stuck.wait(20)
        return Outcome("on", success=True)

    def close(env):
        if env.task.id == "1":
            closed.set()
        Countdown.close(env)

    stuck, closed, released = threading.Event(), threading.Event(), []
    monkeypatch.setattr(Slow, "act", act)
    monkeypatch.setattr(Slow, "close", close)
    played = rollout("test/Slow-v0", Scripted(0), [0, 1], concurrency=2)
    next(played)
    played.close()
    assert released == [True]


@pytest.mark.parametrize(("max_errors", "stored"), [(None, 11), (0, 1), (3, 4)])
def test_past_the_error_budget_a_run_stops_and_says_why(max_errors, stored, tmp_path):
    Countdown.broken.update("012345")
    with pytest.raises(CopeError, match=rf"Stopped: {stored} of {stored} .*--max-errors.*simulator died"):
        collect("test/Countdown-v0", "expert", tmp_path, group=50, max_errors=max_errors)
    assert len(Store(tmp_path)) == stored


def test_many_invalid_actions_get_a_warning(monkeypatch, caplog):
    assert evaluate("test/Countdown-v0", "expert").invalid_share == 0
    assert "invalid" not in caplog.text
    monkeypatch.setattr(Countdown, "act", lambda env, action: Outcome("?", valid=env.task.id < "3"))
    assert evaluate("test/Countdown-v0", "expert").invalid_share == 0.5
    assert "context" not in caplog.text  # these ran out of steps
    assert "50% of 60 actions were invalid, such as 'go'" in caplog.text


def test_domains_label_episodes_and_feed_the_benchmarks_own_aggregate(monkeypatch, tmp_path):
    def aggregates(attempts):
        return {"odd": fmean(attempt.success for attempt in attempts if attempt.domain == "odd")}

    monkeypatch.setattr(Countdown, "locate", lambda env, task: (task.kind, str(int(task.id) // 2)))
    monkeypatch.setattr(Countdown, "aggregates", aggregates)
    result = evaluate("test/Countdown-v0", "expert", out=tmp_path, env_settings={"max_steps": 3})
    assert (result.overall.tasks, result.overall.successes, result.aggregates) == (6, 3, {"odd": 1 / 3})
    assert ("test/Countdown-v0/odd", "2") in {(episode.env, episode.task_id) for episode in Store(tmp_path)}


def test_an_evaluation_records_what_decided_it(monkeypatch, tmp_path):
    result = evaluate("test/Countdown-v0", "expert", out=tmp_path, tasks=2, temperature=0.4).to_dict()
    assert sorted(result["task_ids"]) == sorted(episode.task_id for episode in Store(tmp_path))
    assert [result["record"]] == Store(tmp_path).settings()
    assert (result["record"]["max_steps"], result["record"]["temperature"]) == (10, 0.4)
    monkeypatch.setattr(Countdown, "prompt", Prompt("Count down."))
    with pytest.raises(InputError, match="prompt was"):
        evaluate("test/Countdown-v0", "expert", out=tmp_path, temperature=0.4)
