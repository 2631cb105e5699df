"""Envs with tools, against a server on loopback."""

import json
import pkgutil
import socket
from dataclasses import dataclass
from typing import Literal

import gymnasium as gym
import numpy as np
import pytest

from cope_data import Store
from cope_data._util.errors import InputError
from cope_envs import Outcome, Prompt, Task, TextEnv, ToolEnv, collect
from tests.envs.servers import chat_server, in_turn, says
from tests.logs import TOOLS, agent, result, user


@dataclass
class Crate:
    size: int


def weigh(crate: Crate, unit: Literal["kg", "lb"] = "kg") -> dict[str, int]:
    """Weigh a crate.

    Args:
        unit: Of the result.
    """
    return {unit: 12 // crate.size}


class Depot(ToolEnv):
    def __init__(self, tools=(weigh,), max_steps=4):
        super().__init__([Task("0", "any")], max_steps, [*tools, self.ship2, self.phone])

    def start(self, task):
        self.prompt = Prompt("Ship three.")
        return "Go."

    def ship2(self, count: int) -> Outcome:
        return Outcome("Shipped.\n\nBye.", done=True, success=count == 3)

    def phone(self) -> str:
        raise ConnectionError("The line is down.")

    def respond(self, text):
        return Outcome("Use a tool.", valid=False)


class Counter(TextEnv):
    prompt = Prompt("Count.", tuple(TOOLS))

    def __init__(self, max_steps=3):
        super().__init__([Task("0", "any")], max_steps)

    def start(self, task):
        return "Go."

    def act(self, action):
        return Outcome("\n\n".join(map(str, range(action.count("<tool_call>")))) or "Heard.")


gym.register("test/Depot-v0", Depot)
gym.register("test/Counter-v0", Counter)


def calling(*calls):
    return says(tool_calls=agent("", *calls)["tool_calls"])


def played(env, folder, *replies, **settings):
    with chat_server(in_turn(*replies)) as server:
        collect(f"test/{env}-v0", "openai:m", folder, base_url=server.url, **settings)
    [episode] = Store(folder)
    return server.requests, episode


def test_a_prompt_with_tools_answers_calls_with_tool_messages_and_counts_written_ones(tmp_path):
    calls = ("hang_up", {}), ("find_order", {"order": "1"})
    written = '<tool_call>{"name": "hang_up", "arguments": {}}</tool_call>'
    requests, episode = played("Counter", tmp_path, calling(*calls), written, "hang_up")
    assert requests[1]["messages"][2:] == [agent("", *calls), result("0"), result("1", "c1")]
    assert [turn.calls for turn in episode.turns] == [("hang_up", "find_order"), ("hang_up",), ()]
    assert episode.messages[-1] == user("Heard.")


def test_functions_become_schemas_and_their_results_tool_messages(tmp_path):
    weighing = [("weigh", {"crate": {"size": size}}) for size in ("4", 0, "big")]
    replies = calling(*weighing, ("fly", {})), "Done?", "weigh({'size': 6}, unit=lb)"
    requests, episode = played("Depot", tmp_path, *replies, calling(("ship2", {"count": 3})))
    assert requests[0]["tools"][0]["function"] == {
        "name": "weigh",
        "description": "Weigh a crate.",
        "parameters": {
            "type": "object",
            "properties": {
                "crate": {"$ref": "#/$defs/Crate"},
                "unit": {"enum": ["kg", "lb"], "default": "kg", "description": "Of the result."},
            },
            "required": ["crate"],
            "$defs": {
                "Crate": {
                    "title": "Crate",
                    "type": "object",
                    "properties": {"size": {"type": "integer"}},
                    "required": ["size"],
                }
            },
        },
    }
    assert [
        (each["role"], each["content"]) for each in episode.messages[3:] if each["role"] != "assistant"
    ] == [
        ("tool", '{"kg":3}'),
        ("tool", "Error: ZeroDivisionError: integer division or modulo by zero"),
        ("tool", "Error: ValidationError: Expected `int`, got `str` - at `$.crate.size`"),
        ("tool", "Error: There is no tool 'fly', only weigh, ship2, phone."),
        ("user", "Use a tool."),
        ("user", '<tool_response>{"lb":2}</tool_response>'),
        ("tool", "Shipped.\n\nBye."),
    ]
    assert [(len(turn.calls), turn.valid) for turn in episode.turns] == [(4, 0), (0, 0), (1, 1), (1, 1)]
    assert episode.success


def test_no_call_runs_after_the_one_that_ends_the_episode(tmp_path):
    _, episode = played("Depot", tmp_path, calling(("ship2", {"count": 1}), ("ship2", {"count": 3})))
    assert (episode.status, episode.success) == ("finished", False)


def test_a_window_never_parts_a_call_from_its_result(tmp_path):
    (tmp_path / "last.toml").write_text("history = 1")
    calls = [("weigh", {"crate": {"size": size}}) for size in (1, 2, 3)]
    requests, _ = played(
        "Depot", tmp_path / "store", *map(calling, calls), "So.", prompt=tmp_path / "last.toml"
    )
    assert requests[3]["messages"][1:] == [user("Go."), agent("", calls[2]), result('{"kg":4}')]


def test_a_broken_connection_is_not_the_agents_fault():
    env = Depot()
    env.reset()
    with pytest.raises(ConnectionError):
        env.step("phone()")


@pytest.mark.parametrize("client", ["requests.get", "httpx.get", "httpx2.get", "urllib.request.urlopen"])
def test_nor_is_an_http_clients_though_a_bad_address_is(client, monkeypatch):
    def fetch(url: str):
        return get(url, timeout=0.1)

    get = pkgutil.resolve_name(client)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    env = Depot([fetch])
    env.reset()
    assert not env.step('fetch(url="no address")')[4]["valid"]
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        call = f'fetch(url="http://127.0.0.1:{server.getsockname()[1]}")'
        with pytest.raises(Exception, match="refused"):
            env.step(call)
        server.listen()
        with pytest.raises(Exception, match="timed out"):
            env.step(call)


def untyped(count): ...
def many(*counts: int): ...
def odd(env: TextEnv): ...
async def waiting(count: int): ...


@pytest.mark.parametrize("tools", [[untyped], [many], [odd], [waiting], [lambda: 1], [weigh, weigh]])
def test_a_function_that_cannot_be_a_tool_is_refused(tools):
    with pytest.raises(InputError, match="tool"):
        Depot(tools)


def test_arrays_and_generators_are_shown_whole_and_a_default_may_be_a_list():
    def survey(aisles: list[str] = ["a"]):  # noqa: B006
        return {"aisles": dict.fromkeys(aisles).keys(), "top": np.int64(3), "bins": np.arange(2000)}

    def count(down_to: int):
        yield from (6 // n for n in range(2, down_to - 1, -1))

    env = Depot((survey, count))
    assert json.loads(env.act("survey()").observation) == {"aisles": ["a"], "top": 3, "bins": [*range(2000)]}
    assert env.act("count(1)") == Outcome("[3,6]")
    assert not env.act("count(0)").valid
