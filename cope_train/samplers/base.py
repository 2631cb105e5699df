"""What local samplers share: messages become prompt tokens, and sampled tokens a message."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from cope_data.episode import Sample, Tool
from cope_envs.policies.base import Reply
from cope_envs.policies.batching import BatchedPolicy, Request
from cope_envs.settings import Sampling
from cope_train.engine.models import DivergedError
from cope_train.tokenize.encoder import Encoder


class Job(NamedTuple):
    prompt: list[int]
    room: int
    """The most tokens to write."""
    seed: int


class Sampler(BatchedPolicy):
    """Samples at the given temperature and nothing else: the model's own top-k or penalties do not apply."""

    def __init__(
        self, encoder: Encoder, sampling: Sampling, context: int | None, own_stops: int | list[int] | None
    ) -> None:
        super().__init__()
        self.sampling = sampling
        self._encoder, self._context = encoder, context
        stops = [*(own_stops if isinstance(own_stops, list) else [own_stops]), encoder.tokenizer.eos_token_id]
        stops += map(encoder.tokenizer.get_added_vocab().get, encoder.template.stops)
        self.stops = sorted({token for token in stops if token is not None})

    @abstractmethod
    def generate(self, jobs: Sequence[Job]) -> list[Sample]:
        """Each job's tokens, up to and including one of `stops`."""

    def forget(self) -> None:
        """Drop any cache of earlier turns, so that how later sums are rounded does not depend on them."""

    def rest(self) -> None:
        """Free its memory for training."""
        self.forget()

    def try_out(self) -> None:
        """Raise if the model's logits are not finite."""
        _check_finite(*self.generate([Job(self._encoder.encode("Hello there."), room=1, seed=0)]))
        self.forget()

    def sample(self, requests: Sequence[Request]) -> list[Reply | None]:
        self._encoder.replies.check(tools=any(request.tools for request in requests))
        # A group's episodes often have one history, which is then rendered once.
        keys = [msgspec.json.encode((each.messages, each.tools)) for each in requests]
        texts = {key: self._render(each) for key, each in dict(zip(keys, requests, strict=True)).items()}
        prompts = [texts[key] for key in keys]
        jobs = {index: job for index, job in enumerate(map(self._job, prompts, requests)) if job.room > 0}
        samples = dict(zip(jobs, self.generate(list(jobs.values())) if jobs else [], strict=True))
        return [
            self._reply(prompts[index], samples[index], request.tools) if index in samples else None
            for index, request in enumerate(requests)
        ]

    def _render(self, request: Request) -> str:
        return self._encoder.template.render(request.messages, request.tools, to_reply=True)

    def _encode(self, text: str, request: Request) -> list[int]:
        return self._encoder.encode(text)

    def _job(self, text: str, request: Request) -> Job:
        prompt, most = self._encode(text, request), self.sampling.max_new_tokens
        room = most if self._context is None else min(most, self._context - len(prompt))
        return Job(prompt, room, request.rng.getrandbits(63))

    def _reply(self, prompt: str, sample: Sample, tools: Sequence[Tool]) -> Reply:
        _check_finite(sample)
        said = [token for token in sample.token_ids if token not in self.stops]
        text, stopped = self._encoder.decode(said), len(said) < len(sample.token_ids)
        return Reply(
            self._encoder.replies.read(prompt, text, tools, stopped=stopped), sample, cut_off=not stopped
        )


def _check_finite(sample: Sample) -> None:
    if not math.isfinite(sum(sample.logprobs)):
        raise DivergedError("The model's logits are not finite.")
