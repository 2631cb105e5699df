"""`build` reads only the first step of a failure, which must change nothing else."""

import pytest

from cope_data.logs.chat import read_chat

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
START = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "look"}]
RESULT = {"role": "tool", "content": "A room.", "tool_call_id": "1"}


@pytest.mark.parametrize(
    ("logged", "turns"),
    [
        (START * 3, 1),
        ([*START, {"role": "assistant", "content": None, "tool_calls": [CALL]}, RESULT], 1),
        ([*START, {"role": "assistant", "content": '<tool_call>{"name": "look"}</tool_call>'}], 2),
        ([*START, {"role": "Assistant", "content": "look", "mood": "calm"}], 2),
        ([{"role": "assistant", "content": "Hello!"}, *START * 2], 1),
        (START[:1], 0),
    ],
)
def test_the_messages_and_the_first_turn_are_those_of_a_whole_reading(logged, turns):
    brief, whole = read_chat(logged, (), brief=True), read_chat(logged, ())
    assert (brief.messages, brief.turns) == (whole.messages, whole.turns[:turns])


def test_a_fault_after_the_first_step_is_still_reported():
    with pytest.raises(ValueError, match=r"messages\[2\]"):
        read_chat([*START, {"role": "narrator", "content": "Later."}], (), brief=True)
