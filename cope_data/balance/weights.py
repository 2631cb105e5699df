"""Weights that give each kind of task the share it had before the failures were dropped."""

import math
from collections.abc import Collection, Mapping

import polars as pl

from cope_data._util.errors import InputError, first_few
from cope_data.balance.outcomes import IMPORTANCE, group_mass
from cope_data.episode import UNKNOWN_KIND
from cope_data.logs.kinds import kind_key

Balance = str | Mapping[str, float]
"""`tasks`, `uniform`, `none`, or shares by kind: a mapping, or text such as `change=0.7,no_change=0.3`."""

_MODES = ("tasks", "uniform", "none")


def parse_balance(balance: Balance) -> Balance:
    """A mode's name, or a checked mapping."""
    if isinstance(balance, str) and balance in _MODES:
        return balance
    try:
        pairs = (
            [pair.rsplit("=", 1) for pair in balance.split(",") if pair.strip()]
            if isinstance(balance, str)
            else list(balance.items())
        )
        shares = {str(kind).strip(): float(str(share).strip().removesuffix("%")) for kind, share in pairs}
    except ValueError:
        raise InputError(
            f"--balance must be {', '.join(_MODES)}, or shares such as change=0.7,no_change=0.3; "
            f"got {balance!r}."
        ) from None
    if (
        len(set(map(kind_key, shares))) < len(pairs)
        or not shares
        or not all(0 < share < math.inf for share in shares.values())
    ):
        raise InputError(f"--balance must give each kind one share, above 0; got {balance!r}.")
    return shares


def balanced_kinds(balance: Balance, kinds: Collection[str]) -> list[str]:
    """Episodes without a kind are no kind of their own beside real ones, unless they are given a share."""
    has_share = not isinstance(balance, str) and UNKNOWN_KIND in balance
    return [kind for kind in kinds if kind != UNKNOWN_KIND or has_share] or list(kinds)


def check_shares(balance: Balance, kinds: Collection[str]) -> None:
    """Shares must name exactly the kinds there are: a typo must not pass for a choice."""
    if not isinstance(balance, str) and set(map(kind_key, balance)) != set(
        map(kind_key, balanced_kinds(balance, kinds))
    ):
        raise InputError(
            f"--balance gives shares for {first_few(sorted(balance), 30)}, "
            f"but the kinds are {first_few(sorted(kinds), 30)}."
        )


def weigh(
    outcomes: pl.DataFrame,
    *,
    balance: Balance = "tasks",
    max_boost: float = 10.0,
    mixed_groups_only: bool = False,
) -> pl.DataFrame:
    """Add `kept`, `base`, `target`, `boost`, `capped` and `weight` to the outcomes of one split.

    base   = 1 / kept successes in the episode's group, and 0 for an episode that is not kept
    mass   = the kind's groups with a kept success
    boost  = min(max_boost, target × the mass of all kinds / mass), and null for a kind with no mass
    weight = base × boost

    Episodes without a kind have a boost of 1, and the kinds are balanced among themselves.
    A group of an adaptive draw counts by its importance weight, in `base` and in every count.
    The order of the episodes changes no figure by a bit.
    """
    kept = pl.col("success") & (pl.col("rows") > 0)
    if mixed_groups_only:
        kept &= ~pl.col("success").all().over("group_id")
    outcomes = outcomes.with_columns(IMPORTANCE, kept=kept).with_columns(
        base=pl.when("kept").then(pl.col("importance") / pl.col("kept").sum().over("group_id")).otherwise(0.0)
    )
    kinds = outcomes.group_by("kind").agg(groups=group_mass(), mass=group_mass("kept")).sort("kind")
    is_balanced = pl.col("kind").is_in(balanced_kinds(balance, kinds["kind"].to_list()))
    mass, share = pl.col("mass"), pl.col("share")
    balanced_mass = (mass * is_balanced).sum()
    needed = pl.when(is_balanced).then(share * balanced_mass / mass).otherwise(1.0)
    wanted = pl.when(mass > 0).then(1.0 if balance == "none" else needed)
    left_alone = ((mass * ~is_balanced).sum() / mass.sum()).fill_nan(0.0)
    sizes = _sizes(balance, kinds["kind"]) * is_balanced
    kinds = kinds.with_columns(share=sizes / sizes.sum()).select(
        "kind",
        target=pl.when(is_balanced).then(share * (1 - left_alone)).otherwise(left_alone),
        boost=wanted.clip(None, max_boost),
        capped=(wanted > max_boost).fill_null(False),
    )
    return outcomes.join(kinds, on="kind", maintain_order="left").with_columns(
        weight=pl.col("base") * pl.col("boost").fill_null(0.0)
    )


def _sizes(balance: Balance, kinds: pl.Series) -> pl.Expr:
    """A starved kind keeps its share: handing it to the others would hide that it is missing."""
    if isinstance(balance, str):
        return pl.lit(1) if balance == "uniform" else pl.col("groups")
    shares = {kind_key(kind): share for kind, share in balance.items()}
    by_kind = {kind: shares.get(kind_key(kind), 0.0) for kind in kinds}
    return pl.col("kind").replace_strict(by_kind, return_dtype=pl.Float64)
