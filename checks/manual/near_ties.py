"""Finds where a reference's routers or indexers nearly tie, and can make them choose the other way.

With narrower arithmetic, a correct server sometimes takes the runner-up. That excuses a token only
if the reference gives the server's answer once it takes the runner-up too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
import torch

# The widest gap that counts as a tie, in standard deviations of the token's scores.
NEAR = 0.1
# The gap that the order of a sum in f32 can close.
F32_TIE = 1e-5


class Tie(NamedTuple):
    # The choices of a forward pass are counted from its start.
    choice: int
    row: int
    gap: float


@contextmanager
def watching(rows: int, swapped: list[Tie]) -> Iterator[list[Tie]]:
    """Collects the near ties of one forward pass, and breaks the `swapped` ones the other way."""
    ties: list[Tie] = []
    choices = 0
    top_k, partition = torch.topk, mx.argpartition

    def adjust(all_scores: np.ndarray, width: int, cut: int) -> np.ndarray:
        """In ascending order, the scores before `cut` are parted from the rest."""
        nonlocal choices
        choices += 1
        if all_scores.size != rows * width or cut in (0, width):
            return all_scores
        table = all_scores.reshape(rows, width).copy()
        for row, scores in enumerate(table):
            below, above = np.argsort(scores)[cut - 1 : cut + 1]
            if not np.isfinite(scores[below]):
                continue
            gap = (scores[above] - scores[below]) / scores[np.isfinite(scores)].std()
            if gap < NEAR:
                ties.append(Tie(choices, row, float(gap)))
            if any((tie.choice, tie.row) == (choices, row) for tie in swapped):
                scores[[below, above]] = scores[[above, below]]
        return table.reshape(all_scores.shape)

    def watched_top_k(scores: torch.Tensor, k: int, **options: Any) -> Any:
        width = scores.shape[-1]
        _, chosen = top_k(torch.from_numpy(adjust(scores.numpy(), width, width - k)), k, **options)
        return scores.gather(-1, chosen), chosen

    def watched_partition(scores: mx.array, kth: int, axis: int) -> mx.array:
        width = scores.shape[axis]
        cut = width + kth if kth < 0 else kth + 1
        return partition(mx.array(adjust(np.array(scores), width, cut)), kth, axis)

    with (
        mock.patch("torch.topk", watched_top_k),
        mock.patch.object(torch.Tensor, "topk", watched_top_k),
        mock.patch.object(mx, "argpartition", watched_partition),
    ):
        yield ties
