"""Test error against the angle of rotation and of shear."""

from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def robustness_plot(result: dict[str, Any]) -> bytes:
    """A PNG with a line for each group of runs, in a band of one standard deviation."""
    figure = Figure(figsize=(10, 4), dpi=120, layout="constrained")
    angles, groups = result["angles"], result["groups"]
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), groups[0]["errors"], strict=True):
        lines = []
        for group in groups:
            mean = np.array(group["errors"][kind]["mean"])
            deviation = np.array([value or 0 for value in group["errors"][kind]["std"]])
            lines += axes.plot(angles, mean, marker="o", markersize=3)
            axes.fill_between(angles, mean - deviation, mean + deviation, color=lines[-1].get_color(), alpha=0.15, lw=0)
        axes.set(title=kind.capitalize(), xlabel="greatest angle (degrees)", xticks=angles)
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("test error (%)")
    for label in axes.legend(lines, [group["name"] for group in groups]).get_texts():
        label.set_parse_math(False)  # a run's name may hold dollar signs
    buffer = BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": "nas robustness"})
    return buffer.getvalue()
