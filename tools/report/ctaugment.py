"""What CTAugment learned."""

from typing import Any

import numpy as np

from fastssl.pipelines.operations import BINS, OPS, bin_chances


def draw_weights(axes: Any, learned: dict[str, list[float]]) -> None:
    """A row for each op that was tried. A dot marks each level that strong views still draw."""
    weights = np.array([np.pad(np.array(learned[op]), (0, int(BINS.max()) - len(learned[op]))) for op in OPS])
    chances = bin_chances(weights)
    tried = [number for number, op in enumerate(OPS) if min(learned[op]) < 1]
    for row, op in enumerate(tried):
        edges = np.linspace(0, 1, BINS[op] + 1)
        mesh = axes.pcolormesh(
            edges, [row - 0.45, row + 0.45], [weights[op, : BINS[op]]], vmin=0, vmax=1, cmap="viridis"
        )
        drawn = (edges[:-1] + edges[1:])[chances[op, : BINS[op]] > 0] / 2
        axes.plot(drawn, np.full(len(drawn), row), "o", color="white", markeredgecolor="black", markersize=3.5)
    if tried:
        axes.figure.colorbar(mesh, label="the EMA model's probability of the true class")
    axes.set_yticks(range(len(tried)), [OPS[op] for op in tried])
    axes.set(xlabel="level, within the op's range (dots: still drawn)", ylim=(len(tried) - 0.5, -0.5))
    axes.grid(False)
