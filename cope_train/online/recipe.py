"""The settings of `train`. Each is a key of a recipe, of `--set`, and a keyword of the function."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from cope_data._util.arguments import Settings
from cope_data._util.errors import InputError
from cope_data.balance.weights import parse_balance
from cope_data.settings import Forecasting
from cope_envs.prompts.prompt_files import PromptFile, load_prompt
from cope_envs.specs import EnvSpec
from cope_train.engine.settings import TrainerSettings
from cope_train.online.recipe_tables import (
    Amount,
    Count,
    Factor,
    HeldOutSettings,
    PerEnvHeldOutSettings,
    PerEnvSettings,
    Positive,
    Share,
    WarmStartSettings,
)

T = TypeVar("T", "Recipe", HeldOutSettings)


@dataclass(frozen=True, kw_only=True)
class LossSettings(Settings):
    """The policy loss, and the auxiliary losses beside it."""

    method: Literal["grpo", "self-train"] = "grpo"
    """grpo, or self-train (rejection sampling, expert iteration): SFT on the successes, and no GRPO."""
    reward: Literal["success", "score"] = "success"
    """success is 1 or 0, and score the benchmark's partial credit. Forecasts always come from successes."""
    invalid_action_penalty: Amount = 0.0
    """Taken from the reward of each turn whose action was invalid. verl-agent's 0.1 against 10 is 0.01."""
    reduction: Literal["paper", "tokens"] = "paper"
    """paper sums over a turn's tokens, and tokens takes the mean over a sequence's, in every loss."""
    clip: Positive = 0.2
    """The probability ratio is clipped to within this of 1, as in PPO."""
    kl_coef: Amount = 0.001
    """The coefficient of the KL penalty to the reference model, which is the starting model. 0 loads none."""
    entropy_coef: Amount = 0.001
    """The coefficient of the entropy bonus."""
    importance_cap: Factor | None = None
    """Truncated importance sampling: weigh tokens by trainer over sampler probability, up to this."""
    auxiliary: Literal["forecast", "imitate", "observe", "none"] = "forecast"
    """The loss beside the method's: CoPE's forecasts, SFT on the successes' turns, or the observations."""
    auxiliary_coef: Amount = 0.01
    """Its coefficient, the paper's λ."""
    forecast_coef: Amount | None = None
    """The forecast loss's own coefficient. By default `auxiliary_coef` if `auxiliary` names it, or else 0."""
    imitation_coef: Amount | None = None
    """The same for SFT on the successes' own turns. Under self-train it is 1 by default."""
    observation_coef: Amount | None = None
    """The same for predicting the observations of all episodes."""
    update: Literal["joint", "separate"] = "joint"
    """joint sums the losses. separate gives the auxiliary ones their own optimizer steps, after GRPO's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        others = [name for name in self.auxiliary_coefs if self.method == "grpo" or name != "imitation"]
        if self.auxiliary == "none" and others:
            raise ValueError(f"auxiliary is none, so {others[0]}_coef must be 0")
        if self.method == "self-train" and not self.auxiliary_coefs:
            raise ValueError("self-train has no loss left to learn from, with imitation_coef at 0")

    @property
    def auxiliary_coefs(self) -> dict[str, float]:
        """The losses other than GRPO's that are on, by name."""
        named = {"imitate": "imitation", "observe": "observation"}.get(self.auxiliary, self.auxiliary)
        own = {
            "forecast": self.forecast_coef,
            "imitation": self.imitation_coef,
            "observation": self.observation_coef,
        }
        if self.method == "self-train" and self.imitation_coef is None:
            own["imitation"] = 1.0
        coefs = {
            name: self.auxiliary_coef if name == named and coef is None else coef
            for name, coef in own.items()
        }
        return {name: coef for name, coef in coefs.items() if coef}


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(Settings):
    """Which model plays which env, and how much in each step."""

    model: str
    """A folder, a name on the Hugging Face Hub, or tiny to make one by `warm_start`."""
    env: str | list[str]
    """A name from `cope envs`, or MODULE:ID. A list of them trains on a mix."""
    per_env: dict[str, PerEnvSettings] = field(default_factory=dict)
    """A table for each env of a mix that needs settings of its own."""
    env_settings: dict[str, Any] = field(default_factory=dict)
    """The env's own arguments, such as `max_steps` and `data_dir`."""
    prompt: str = "chat"
    """chat, react, windowed, or a prompt file. The held-out tasks are played with it too."""
    tasks: Count = 16
    """Groups in each step, each on a task of its own."""
    group: Count = 8
    """Episodes in each group."""
    task_list: str | None = None
    """Train on only the split's tasks that this file names, one id a line."""
    task_pool: Count | None = None
    """Train on only this many of the split's or the list's tasks, the same for every seed."""
    temperature: Positive = 1.0
    """The sampling temperature. The policy loss uses it too."""
    max_new_tokens: Count = 512
    """The most tokens in one turn."""
    max_episode_tokens: Count | None = None
    """An episode that reaches this length is cut off and fails. By default, the model's context."""
    sampler: Literal["hf", "vllm"] = "hf"
    """What generates the turns: transformers, or vLLM, which needs the `vllm` extra."""
    vllm: dict[str, Any] = field(default_factory=dict)
    """Keywords for `vllm.LLM`."""
    concurrency: Count | None = None
    """Episodes in flight on each rank. By default all, or the env's usual number if it blocks."""
    max_error_share: Share = 0.25
    """Stop when more than this share of a step's episodes end in an error."""


@dataclass(frozen=True, kw_only=True)
class CurriculumSettings(Forecasting):
    """Which forecasts are trained on, what they weigh, and help for a kind that seldom succeeds."""

    balance: str | dict[str, float] = "tasks"
    """The mix of kinds to restore: tasks (as tried), uniform, none, or a share for each kind."""
    sampling: Literal["uniform", "adaptive"] = "uniform"
    """uniform plays each task in turn. adaptive plays more of the tasks and kinds that seldom succeed."""
    window: Count = 10
    """How many recent steps decide the boosts, adaptive sampling and which kinds are starved."""
    starved_below: Share = 0.2
    """A kind is starved while it succeeds less often than this."""
    oversample: Factor = 1.0
    """Draw a starved kind's tasks with this many times the odds."""
    expert_share: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The share of a starved kind's groups in which the env's expert takes the first steps."""
    expert_steps: Count = 3
    """The most steps that the expert takes. Each such group draws its own number."""


@dataclass(frozen=True, kw_only=True)
class Recipe(TrainerSettings, CurriculumSettings, LossSettings, RolloutSettings):
    """The defaults are the paper's, but for rebalancing and for skipping rejected actions."""

    steps: Count = 100
    """Training steps. Each samples `tasks` groups and learns from them once."""
    lr: Amount = 1e-6
    """AdamW's learning rate, which is constant."""
    minibatch_tasks: Count | None = None
    """Groups in each optimizer step. By default, all of the step's."""
    save_every: Count = 10
    """Steps between checkpoints. One is also saved after the last."""
    trackers: list[str] = field(default_factory=list)
    """Experiment trackers: any that accelerate knows, such as tensorboard and wandb."""
    log_gradient_norms: bool = False
    """Measure each loss's gradient on a step's first mini-batch, at the cost of a pass for each."""
    eval: HeldOutSettings = field(default_factory=HeldOutSettings)
    """A table: evaluation on held-out tasks."""
    warm_start: WarmStartSettings = field(default_factory=WarmStartSettings)
    """A table: how the tiny model is made."""

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_balance(self.balance)
        if self.seed > 2**31:
            raise ValueError(f"seed must be at most {2**31}")
        if self.minibatch_groups > self.tasks:
            raise ValueError(f"minibatch_tasks is {self.minibatch_tasks}, but a step has {self.tasks} tasks")
        if self.group == 1 and self.mixed_groups_only:
            raise ValueError("mixed_groups_only keeps nothing when group is 1")
        if self.group == 1 and not self.auxiliary_coefs:
            raise ValueError(
                "a group of 1 has no advantage to learn from. Raise it, or set method to self-train"
            )
        if self.max_new_tokens >= (self.max_episode_tokens or 1e18):
            raise ValueError("max_episode_tokens must be more than max_new_tokens")
        if self.invalid_action_penalty and self.method != "grpo":
            raise ValueError("invalid_action_penalty acts through advantages, which only grpo has")
        if strangers := self.per_env.keys() - set(self.env_names):
            raise ValueError(f"per_env has {min(strangers)}, but env is {', '.join(self.env_names)}")
        if not 1 <= len(self.env_names) <= self.tasks:
            raise ValueError(f"env must name from 1 to {self.tasks} envs, since each gets one of the tasks")

    @property
    def env_names(self) -> list[str]:
        return [self.env] if isinstance(self.env, str) else self.env

    @cached_property
    def by_env(self) -> dict[str, "Recipe"]:
        """A recipe for each env alone, with its part of a step's `tasks`, by the label of its episodes."""
        tables = [self.per_env.get(name, PerEnvSettings()) for name in self.env_names]
        counts = _apportion(self.tasks, [table.share for table in tables])
        parts = {
            EnvSpec(name).label: replace(
                _overlaid(self, table),
                env=name,
                per_env={},
                tasks=count,
                minibatch_tasks=None,
                eval=_overlaid(self.eval, table.eval),
            )
            for name, table, count in zip(self.env_names, tables, counts, strict=True)
        }
        if len(parts) < len(tables):
            raise InputError(f"env names an env twice: {', '.join(self.env_names)}.")
        return parts

    @property
    def minibatch_groups(self) -> int:
        return self.minibatch_tasks or self.tasks

    @cached_property
    def prompt_file(self) -> PromptFile:
        """Read once, so that editing the file does not change a run that is under way."""
        return load_prompt(self.prompt)

    @property
    def training_env(self) -> EnvSpec:
        """Of a recipe with one env, such as each of `by_env`."""
        [name] = self.env_names
        return EnvSpec(name, self.env_settings, self.prompt_file)

    @property
    def held_out_env(self) -> EnvSpec:
        env = self.training_env.env_class
        inherited = {
            key: value for key, value in self.env_settings.items() if key not in env.training_settings
        }
        settings = inherited | ({"split": env.eval_split} if env.eval_split else {}) | self.eval.env_settings
        return replace(self.training_env, settings=settings)


def _overlaid(settings: T, table: PerEnvSettings | PerEnvHeldOutSettings) -> T:
    """With each key that the table sets. Its `env_settings` are merged."""
    own: dict[str, Any] = {
        key: value for key, value in vars(table).items() if key not in ("share", "eval") and value
    }
    own["env_settings"] = settings.env_settings | table.env_settings
    return replace(settings, **own)


def _apportion(total: int, shares: list[float]) -> list[int]:
    """One each, and then one by one to whichever is furthest below its share."""
    counts = [1] * len(shares)
    for _ in range(total - len(shares)):
        counts[max(range(len(shares)), key=lambda n: total * shares[n] / sum(shares) - counts[n])] += 1
    return counts


TABLES: dict[str, type] = {
    "": Recipe,
    "eval.": HeldOutSettings,
    "warm_start.": WarmStartSettings,
    "per_env.NAME.": PerEnvSettings,
    "per_env.NAME.eval.": PerEnvHeldOutSettings,
}
"""The class that declares the keys with each prefix."""
