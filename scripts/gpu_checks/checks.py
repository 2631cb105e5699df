"""What a check is, and what it finds."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

COPE = ("accelerate", "gymnasium", "msgspec", "polars")
"""Where these are installed, the rest of CoPE[train] is taken to be too."""


class Finding(NamedTuple):
    result: str
    verdict: Literal["ok", "FAILED", "under target", "not run"]

    @classmethod
    def of(cls, result: str, *conditions: bool) -> "Finding":
        return cls(result, "ok" if all(conditions) else "FAILED")


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding]
    needs: tuple[str, ...] = ()
    """Modules other than torch and transformers."""


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])
