"""Sampling an episode as one sequence of tokens, which is all that TRL can train on."""

from collections.abc import Sequence
from functools import cached_property
from random import Random
from weakref import WeakKeyDictionary

from cope_data._util.errors import InputError
from cope_data.episode import Message, Tool
from cope_envs.policies.base import Reply
from cope_envs.policies.batching import Request
from cope_train.samplers.hf import TransformersPolicy
from cope_train.tokenize.adapting import ANSWERED, ASKED
from cope_train.tokenize.chat_template import ChatTemplate


class AppendingPolicy(TransformersPolicy):
    """Each turn reads the last one's prompt and sample as they were, and then the env's answer.

    Rendering the history anew would respell replies: other tokens for the same text, or a tidied tool call.
    """

    @cached_property
    def _last(self) -> WeakKeyDictionary[Random, tuple[int, tuple[int, ...]]]:
        """By each live episode's generator: its last reply's index, and the tokens up to that reply's end."""
        return WeakKeyDictionary()

    def sample(self, requests: Sequence[Request]) -> list[Reply | None]:
        replies = super().sample(requests)
        for request, reply in zip(requests, replies, strict=True):
            if reply and reply.sample:
                tokens = reply.sample.prompt_ids + reply.sample.token_ids
                self._last[request.rng] = len(request.messages), tokens
        return replies

    def _render(self, request: Request) -> str:
        """In a later turn, only the text from the mark that ends the last reply."""
        if request.rng not in self._last:
            return super()._render(request)
        reply_at, _ = self._last[request.rng]
        return "".join(after_reply(self._encoder.template, request.messages, reply_at, request.tools))

    def _encode(self, text: str, request: Request) -> list[int]:
        if request.rng not in self._last:
            return super()._encode(text, request)
        (_, tokens), encode = self._last[request.rng], self._encoder.encode
        mark = encode(max(filter(text.startswith, self._encoder.template.closings), key=len))
        is_closed = list(tokens[-len(mark) :]) == mark  # or it was cut off, or stopped at another token
        return [*tokens, *encode(text)[len(mark) if is_closed else 0 :]]


def check_template(template: ChatTemplate) -> None:
    """Refuse one under which a later turn would not see an earlier one as it was written."""
    reply = ANSWERED | ({"reasoning_content": "Let me see."} if template.adapter.takes_thoughts else {})
    asking, later = (template.render(chat, (), to_reply=True) for chat in ([ASKED], [ASKED, reply, ASKED]))
    written, [(_, end)] = template.locate([ASKED], [reply], ())
    if not (later.startswith(asking) and later.startswith(written[:end])):
        raise _rewrites_history(template)
    after_reply(template, [ASKED, ANSWERED, ASKED], 1, ())


def after_reply(
    template: ChatTemplate, messages: Sequence[Message], reply_at: int, tools: Sequence[Tool]
) -> tuple[str, str]:
    """The mark that ends a reply, and the text from there to where the model writes its next."""
    earlier, (reply, *answers) = messages[:reply_at], messages[reply_at:]
    # Its own words may hold anything, and only its calls can change what follows.
    reply = reply | {"content": "", "reasoning_content": ""} if reply.get("tool_calls") else ANSWERED
    written, [(_, end)] = template.locate(earlier, [reply], tools)
    whole = template.render([*earlier, reply, *answers], tools, to_reply=True)
    if not whole.startswith(written[:end]):
        raise _rewrites_history(template)
    return max(filter(written[:end].endswith, template.closings), key=len), whole[end:]


def _rewrites_history(template: ChatTemplate) -> InputError:
    return InputError(
        f"The chat template of {template.name} rewrites earlier turns, such as their thoughts, and TRL "
        "trains on an episode as one sequence. Give the tokenizer a template that keeps them, such as "
        "trl.chat_template_utils.get_training_chat_template(tokenizer), or use `cope train`."
    )
