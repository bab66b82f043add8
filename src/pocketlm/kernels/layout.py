"""Which token precedes which, in a batch of shape [batch, time]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

NO_PARENT = -(2**30)
T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """A forest over each row, parents before their children, every subtree contiguous."""

    parent: Tensor  # [batch, time]: the preceding token's index, -1 for the incoming state, or NO_PARENT
    depth: Tensor  # [batch, time]: ancestors within this call
    end: Tensor  # [batch, time]: token j is an ancestor of, or is, token t if j <= t < end[j]
    continues: Tensor  # [batch, time]: whether the token descends from the incoming state
    last: Tensor  # [batch]: the token whose state is returned; -1 for an empty row
    is_plain: bool = False
    branches: bool = False  # a token may have several children, and no root continues a state
    # For research on tries: each token's radix node, the gradient of earlier ones, one more key and value.
    edge: Tensor | None = None
    ancestor_gradient: str = "exact"
    slot: Tensor | None = None
    _derived: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def plain(cls, batch: int, time: int, device: torch.device) -> Self:
        """Each row is one sequence that continues the incoming state."""
        if time < 1:
            raise ValueError("a sequence needs at least one token")
        index = torch.arange(time, device=device).repeat(batch, 1)
        return cls(
            index - 1,
            index,
            torch.full_like(index, time),
            index >= 0,
            index.new_full([batch], time - 1),
            True,
        )

    @classmethod
    def packed(cls, starts: Tensor, lengths: Tensor | None = None) -> Self:
        """A new document begins wherever `starts` is true. Tokens past a row's length are padding."""
        batch, time = starts.shape
        index = torch.arange(time, device=starts.device).expand(batch, time)
        if lengths is None:
            lengths = index.new_full([batch], time)
        elif lengths.shape != (batch,) or lengths.min() < 0 or lengths.max() > time:
            raise ValueError(f"lengths must be {batch} numbers from 0 to {time}")
        starts = starts | (index >= lengths[:, None])
        begin = torch.where(starts, index, -1).cummax(1).values
        following = torch.where(starts, index, time).roll(-1, 1)
        following[:, -1] = time
        end = following.flip(1).cummin(1).values.flip(1)
        parent = torch.where(starts, NO_PARENT, index - 1)
        return cls(parent, index - begin.clamp(min=0), end, begin < 0, lengths - 1)

    @classmethod
    def padded(cls, lengths: Tensor | list[int], time: int) -> Self:
        """One sequence a row, padded on the right."""
        lengths = torch.as_tensor(lengths)
        return cls.packed(lengths.new_zeros((len(lengths), time), dtype=torch.bool), lengths)

    @classmethod
    def branching(cls, parent: Tensor, depth: Tensor, end: Tensor, last: Tensor) -> Self:
        """Tries in depth-first order. Tokens past `last` are padding."""
        return cls(parent, depth, end, torch.zeros_like(parent, dtype=torch.bool), last, branches=True)

    def remembered(self, derive: Callable[["Layout"], T]) -> T:
        """Computed once for all layers."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return self._derived[derive]

    def before(self, index: Tensor) -> Tensor:
        """Tokens' predecessors. -1, -2, ... count back into the incoming state; far below is nothing."""
        return torch.where(index >= 0, self.parent.gather(1, index.clamp(min=0)), index - 1)

    def tail(self, count: int) -> Tensor:
        """[batch, count]: the tokens that lead up to and include `last`, numbered as in `before`."""
        if count not in self._derived:
            chain = [self.last[:, None]]
            while len(chain) < count:
                chain.append(self.before(chain[-1]))
            self._derived[count] = torch.cat(chain[::-1], 1)
        return self._derived[count]

    def sees(self, queries: Tensor) -> Tensor:
        """[batch, queries, time]: the ancestors of each of the given tokens, itself included."""
        keys = torch.arange(self.end.shape[1], device=queries.device)
        return (keys <= queries[..., None]) & (queries[..., None] < self.end[:, None])

    def last_continues(self) -> Tensor:
        """[batch]: whether the returned state still holds the incoming one."""
        return (self.last < 0) | self.continues.gather(1, self.last.clamp(min=0)[:, None])[:, 0]

    def positions(self, seen: Tensor | None) -> Tensor:
        """Each token's place in its document, when the incoming state holds `seen` tokens a row."""
        return self.depth if seen is None else self.depth + self.continues * seen[:, None]
