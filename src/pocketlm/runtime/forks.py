"""Where the reading of one window can go on from that of an earlier one."""

from collections.abc import Sequence

import numpy as np

_WORTH_A_COPY = 4  # tokens


def fork_points(
    windows: Sequence[np.ndarray], counts: Sequence[int], longest: int
) -> list[tuple[int, list[int]]]:
    """For each window, the tokens that it need not read, and after how many later windows will start.

    Only the unscored parts of windows of up to `longest` inputs are shared.
    """
    if not all(0 < count < len(window) for window, count in zip(windows, counts, strict=True)):
        raise ValueError("a window needs a token before those that it scores")
    given = [
        window[: (len(window) - 1 - count) * (len(window) <= longest + 1)]
        for window, count in zip(windows, counts, strict=True)
    ]
    points: list[tuple[int, list[int]]] = []
    wanted: list[int] = []
    for index in reversed(range(len(given))):
        ours, theirs = given[index], given[index - 1][: len(given[index]) * (index > 0)]
        shared = int(np.append(ours[: len(theirs)] != theirs, True).argmax())
        shared *= shared >= _WORTH_A_COPY
        points.append((shared, [depth for depth in wanted if depth > shared]))
        wanted = [*(depth for depth in wanted if depth < shared), shared]
    return points[::-1]
