"""The `hf:` policy: a transformers model, sampled in batches, with its cache kept from turn to turn."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from random import Random

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel

from cope_data.episode import Sample
from cope_envs.settings import Sampling
from cope_train.engine.models import (
    attention_for_any_length,
    context_length,
    load_for_inference,
    load_tokenizer,
    mixed_precision,
)
from cope_train.samplers.base import Job, Sampler
from cope_train.samplers.kv_cache import KeyValueCache
from cope_train.tokenize.encoder import Encoder
from cope_train.tree import attention


class TransformersPolicy(Sampler):
    """Plays with a model that is in memory. `load` makes one from a name."""

    def __init__(
        self,
        model: PreTrainedModel,
        encoder: Encoder,
        sampling: Sampling,
        *,
        context: int | None = None,
        bfloat16: bool = False,
    ) -> None:
        """`context` may be shorter than the model's own."""
        super().__init__(
            encoder, sampling, context_length(model, context), model.generation_config.eos_token_id
        )
        self.model, self._bfloat16 = model, bfloat16
        self._cache = KeyValueCache(model)
        # A config may ask for them, and the router's loss then fails on a mask that covers the cache too.
        routes = getattr(model.config.get_text_config(), "output_router_logits", False)
        self._options = {"output_router_logits": False} if routes else {}

    @classmethod
    def load(cls, name: str, sampling: Sampling) -> "TransformersPolicy":
        encoder = Encoder(load_tokenizer(name))
        encoder.replies.check(tools=sampling.with_tools)
        return cls(load_for_inference(name), encoder, sampling)

    def forget(self) -> None:
        self._cache.forget()

    @torch.no_grad()
    def generate(self, jobs: Sequence[Job]) -> list[Sample]:
        drafts = [_Draft(job, self.stops) for job in jobs]
        self.model.eval()
        with (
            mixed_precision(self.model.device, self._bfloat16),
            attention_for_any_length(),
            attention.borrowed(self.model),
        ):
            if self._cache.suits():
                # In inference mode, autocast would cast every weight again for each token.
                with nullcontext() if self._bfloat16 else torch.inference_mode():
                    self._write_with_kept_cache(drafts)
            else:
                self._write_afresh(drafts)
        return [Sample(tuple(each.job.prompt), tuple(each.tokens), tuple(each.logprobs)) for each in drafts]

    def _write_with_kept_cache(self, drafts: list["_Draft"]) -> None:
        """Drafts share a row of the cache for as long as they have the same tokens."""
        by_prompt: dict[tuple[int, ...], list[_Draft]] = defaultdict(list)
        for draft in drafts:
            by_prompt[tuple(draft.job.prompt)].append(draft)
        groups = list(by_prompt.values())
        rows, logits = self._cache.read([group[0].job.prompt for group in groups], most_rows=len(drafts))
        while True:
            self._choose(logits, groups)
            going_on: dict[tuple[int, int], list[_Draft]] = defaultdict(list)
            for row, group in zip(rows, groups, strict=True):
                for draft in group:
                    if not draft.done:
                        going_on[row, draft.tokens[-1]].append(draft)
            if not going_on:
                return
            groups, (rows, logits) = list(going_on.values()), self._cache.append(going_on)

    def _write_afresh(self, drafts: list["_Draft"]) -> None:
        """Through `generate`, which knows every kind of cache. It is left no token to take but ours."""

        def only_ours(tokens: Tensor, logits: Tensor) -> Tensor:
            chosen = self._choose(logits, [[draft] for draft in drafts])
            return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

        prompts = pad_sequence(
            [torch.tensor(draft.job.prompt) for draft in drafts], True, -1, padding_side="left"
        ).to(self.model.device)
        # Swapped rather than passed, since `generate` fills in whatever is unset from the model's own.
        own = self.model.generation_config
        self.model.generation_config = GenerationConfig(eos_token_id=self.stops, pad_token_id=self.stops[0])
        try:
            self.model.generate(
                input_ids=prompts.clamp(min=0),
                attention_mask=(prompts >= 0).long(),
                max_new_tokens=max(draft.job.room for draft in drafts),
                logits_processor=[only_ours],
                **self._options,
            )
        finally:
            self.model.generation_config = own

    def _choose(self, logits: Tensor, groups: Sequence[list["_Draft"]]) -> Tensor:
        """Add a token to each draft. From `[groups, vocabulary]` to `[groups, the largest's drafts]`."""
        temperature, width = self.sampling.temperature, max(map(len, groups))
        logprobs = (logits.double() / (temperature or 1.0)).log_softmax(dim=-1)
        if temperature:
            cumulative = logprobs.exp().cumsum(dim=-1)
            draws = cumulative.new_tensor(
                [[1 - draft.rng.random() for draft in group] + [0] * (width - len(group)) for group in groups]
            )
            chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:])
            chosen.clamp_(max=logits.shape[1] - 1)  # logits that are not finite are refused later
        else:
            chosen = logprobs.argmax(dim=-1, keepdim=True).expand(-1, width)
        scores = logprobs.gather(1, chosen).float()
        for group, tokens, own in zip(groups, chosen.tolist(), scores.tolist(), strict=True):
            for draft, token, logprob in zip(group, tokens, own, strict=False):
                draft.add(token, logprob)
        return chosen


class _Draft:
    """A reply being written. It draws from a generator of its own, so that its batch cannot change it."""

    def __init__(self, job: Job, stops: Sequence[int]) -> None:
        self.job, self._stops = job, stops
        self.rng = Random(job.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.done = False

    def add(self, token: int, logprob: float) -> None:
        if not self.done:
            self.tokens.append(token)
            self.logprobs.append(logprob)
            self.done = token in self._stops or len(self.tokens) == self.job.room
