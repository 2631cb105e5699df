"""The `vllm:` policy: token ids in and token ids out, with prefix caching and weights that can be renewed.

The engine runs in this process, so a trainer hands it tensors, and no script is imported a second time.
"""

import gc
import inspect
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel

from cope_data._util.errors import InputError, first_few, needs_extra
from cope_data.episode import Sample
from cope_envs.settings import Sampling
from cope_train.engine.memory import free_share
from cope_train.engine.models import best_device, load_tokenizer, use_bfloat16
from cope_train.engine.saving import checkpoint_weights
from cope_train.samplers.base import Job, Sampler
from cope_train.tokenize.encoder import Encoder

with needs_extra("vllm"):
    import vllm
    from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

# Without the first two, log-probabilities ignore the temperature, and the model's own top-k applies.
_FIXED = {"logprobs_mode": "processed_logprobs", "generation_config": "vllm", "skip_tokenizer_init": True}
_SHARE_OF_FREE = {"cuda": 0.9, "cpu": 0.5}  # on a CPU it cannot sleep, and other programs need memory too


class VLLMPolicy(Sampler):
    def __init__(self, model: str, sampling: Sampling, **engine: Any) -> None:
        """Other keywords go to `vllm.LLM`."""
        encoder, device = Encoder(load_tokenizer(model)), best_device()
        encoder.replies.check(tools=sampling.with_tools)
        gc.collect()  # an earlier policy's engine, which must shut down before this one starts
        among_ranks = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        defaults = {
            "enable_prefix_caching": True,
            "dtype": torch.bfloat16 if use_bfloat16(device) else torch.float32,
            "gpu_memory_utilization": _SHARE_OF_FREE[device.type] * free_share(device),
            "distributed_executor_backend": "external_launcher" if among_ranks else None,
        }
        try:
            with _in_this_process():
                self._llm = vllm.LLM(model, **defaults | engine | _FIXED)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"vLLM did not start with {model}: {error}") from error
        self.shut_down = weakref.finalize(self, _shut_down, self._llm, among_ranks)
        """Call it to free the engine's memory at once, rather than when the policy is collected."""
        # Episodes are played on other threads, which would start on the first GPU and its default stream.
        self._stream = torch.cuda.current_stream() if device.type == "cuda" else None
        config = self._llm.llm_engine.model_config
        stops = config.try_get_generation_config().get("eos_token_id")
        super().__init__(encoder, sampling, config.max_model_len, stops)
        self._sleeps, self._asleep = config.enable_sleep_mode, False

    def generate(self, jobs: Sequence[Job]) -> list[Sample]:
        shared = {"temperature": self.sampling.temperature, "stop_token_ids": self.stops, "logprobs": 0}
        prompts = [{"prompt_token_ids": job.prompt} for job in jobs]
        settings = [
            vllm.SamplingParams(max_tokens=job.room, seed=job.seed, detokenize=False, **shared)
            for job in jobs
        ]
        with torch.cuda.stream(self._stream):
            answers = self._llm.generate(prompts, settings, use_tqdm=False)
        samples = []
        for job, answer in zip(jobs, answers, strict=True):
            tokens, scores = answer.outputs[0].token_ids, answer.outputs[0].logprobs
            logprobs = (score[token].logprob for token, score in zip(tokens, scores, strict=True))
            samples.append(Sample(tuple(job.prompt), tuple(tokens), tuple(logprobs)))
        return samples

    def rest(self) -> None:
        """Asleep, it holds no weights: call `take_weights` before it samples again."""
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=2)
            self._asleep = True

    def take_weights(self, model: PreTrainedModel) -> None:
        """Copy them from a model in training. If that is sharded, all ranks must call this together."""
        self.rest()  # so that the room of its KV cache is free for gathering and merging them
        self._wake("weights")
        # Where vLLM's model has a tied head, that can keep a packed copy, which only its own name renews.
        [has_head] = self._llm.apply_model(
            lambda own: any("lm_head" in name for name, _ in own.named_modules())
        )
        weights = checkpoint_weights(model, untied=has_head)
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self._wake("kv_cache")
        self._asleep = False
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept a prefix cache that was computed with the earlier weights.")

    def _wake(self, part: str) -> None:
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=[part])


def check_engine(keywords: Mapping[str, Any]) -> None:
    known = {*inspect.signature(vllm.LLM).parameters, *inspect.signature(vllm.EngineArgs).parameters}
    if unknown := sorted(set(keywords) - known):
        raise InputError(f"vllm.LLM has no keyword {first_few(map(repr, unknown))}.")


@contextmanager
def _in_this_process() -> Iterator[None]:
    """Start an engine here, and undo what it does to a process that it takes for its own."""
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    try:
        with patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
            yield
    finally:
        torch.set_num_threads = set_threads
        set_threads(threads)
        gc.unfreeze()


def _release_layers(model: torch.nn.Module) -> None:
    """What vLLM notes for reloading weights keeps them alive, and a GPU's next engine would not start."""
    for layer in model.modules():
        LAYERWISE_INFO.pop(layer, None)


def _shut_down(llm: "vllm.LLM", among_ranks: bool) -> None:
    llm.apply_model(_release_layers)
    # It would also destroy the process group, which is the trainer's if there are several ranks.
    with (
        patch("vllm.distributed.parallel_state.destroy_distributed_environment")
        if among_ranks
        else nullcontext()
    ):
        llm.llm_engine.engine_core.shutdown()
