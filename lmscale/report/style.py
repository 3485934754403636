"""The look that all plots share."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib import cm, colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lmscale.report import notation

INK, GREY = "#222222", "#888888"
# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#009E73", "#E69F00", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
SIZE_COLOURS = colors.ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0.0, 0.82, 256)))
CHANCE: dict[str, Any] = {"color": GREY, "linestyle": (0, (4, 3)), "linewidth": 1}
HELD_OUT: dict[str, Any] = {
    "marker": "*",
    "markersize": 11,
    "linestyle": "",
    "mec": INK,
    "mew": 0.7,
    "zorder": 5,
}
LOSS, COMPUTE = "Validation loss (nats per token)", "Training compute (FLOPs)"
MAX_PANELS = 36
MAX_LEGEND_SIZES = 10

RC: dict[Any, Any] = {
    "font.size": 9.5,
    "text.parse_math": False,  # a $ in a run's name is a dollar
    "mathtext.default": "regular",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#555555",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 8.5,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes
    is_wide: bool
    width: int  # in the page's pixels


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(RC)
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def panels(titles: Sequence[str], share_y: bool = False) -> tuple[Figure, list[Axes]]:
    """One set of axes for each of the first MAX_PANELS titles."""
    count = min(len(titles), MAX_PANELS)
    columns = count if count <= 3 else 2 if count == 4 else 3 if count in (5, 6, 9) else 4
    rows = math.ceil(count / columns)
    size = {1: (6.4, 4.0), 2: (9.6, 3.6)}.get(count, (1.5 + 3.1 * columns, 0.4 + 2.6 * rows))
    figure = Figure(figsize=size, layout="constrained")
    axes: list[Axes] = []
    for index, title in enumerate(titles[:count]):
        axes.append(
            figure.add_subplot(rows, columns, index + 1, sharey=axes[0] if share_y and axes else None)
        )
        axes[-1].set_title(textwrap.fill(title, 60 if count == 1 else 36, max_lines=3), y=1.0)
    return figure, axes


def label(axes: Sequence[Axes], x: str, y: str = "") -> None:
    """Labels the grid's outer edges only."""
    columns = axes[0].get_gridspec().ncols  # type: ignore[union-attr]
    for ax in axes[-columns:]:
        ax.set_xlabel(x)
    for ax in axes[::columns] if y else ():
        ax.set_ylabel(y)


def log_axis(ax: Axes, which: Literal["x", "y"], write: Callable[[float], str]) -> None:
    """Call after drawing: picks round ticks for whatever range the data has."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    ax.autoscale_view()
    least, most = axis.get_data_interval()
    if which == "x" and least == most:
        ax.set_xlim(least / 4, most * 4)
    low, high = axis.get_view_interval()
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1,), (1, 3), (1, 2, 5), (1, 2, 3, 5) if which == "x" else (1, 1.5, 2, 3, 4, 5, 6, 8)):
        ticks = [
            step * 10.0**power for power in decades for step in steps if low <= step * 10.0**power <= high
        ]
        if len(ticks) >= (3 if which == "x" else 4):
            break
    else:
        even = ticker.MaxNLocator(4 if which == "x" else 6, steps=[1, 2, 5, 10]).tick_values(low, high)
        ticks = [float(tick) for tick in even if low <= tick <= high]
    axis.set_major_locator(ticker.FixedLocator(ticks[:: math.ceil(len(ticks) / 7)]))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: write(value)))
    axis.set_minor_locator(ticker.NullLocator())


def draw_chance(ax: Axes, level: float) -> None:
    ax.axhline(level, zorder=1, **CHANCE)
    ax.autoscale(axis="y")  # or a level just inside the limits would lie on the axis


def key(text: str, **look: Any) -> Line2D:
    """A legend entry."""
    return Line2D([], [], label=textwrap.fill(text, 26, max_lines=3), **look)


def shot_looks(counts: Iterable[int | None]) -> dict[int | None, dict[str, Any]]:
    """A colour and a marker for each number of demonstrations, fewest first."""
    wanted = set(counts)
    looks: dict[int | None, dict[str, Any]] = {None: {"color": INK, "marker": "o"}} if None in wanted else {}
    for index, shots in enumerate(sorted(shots for shots in wanted if shots is not None)):
        looks[shots] = {"color": PALETTE[index % 7], "marker": MARKERS[(index + index // 7) % 7]}
    return looks


class SizeColours:
    """One colour per size, the same in every plot, running from dark (small) to light (large)."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self._ends = min(sizes.values(), default=1), max(sizes.values(), default=1)
        self.scale = colors.LogNorm(*self._ends)
        self.is_continuous = len(sizes) > MAX_LEGEND_SIZES and self.scale.vmin != self.scale.vmax

    def __call__(self, size: str) -> Any:
        if self.is_continuous:
            least, most = self._ends  # calling the scale is slow, and a table has thousands of sizes
            return SIZE_COLOURS(math.log(self.sizes[size] / least, most / least))
        return SIZE_COLOURS(
            list(self.sizes).index(size) / (len(self.sizes) - 1) if len(self.sizes) > 1 else 0.35
        )

    def explain(self, figure: Figure, shown: set[str]) -> list[Line2D]:
        """Legend entries, largest first; or none and a colour bar, where the sizes are too many to list."""
        if self.is_continuous:
            bar = figure.colorbar(
                cm.ScalarMappable(self.scale, SIZE_COLOURS),
                ax=figure.axes,
                label="Parameters",
                aspect=30,
                pad=0.02,
            )
            log_axis(bar.ax, "y", notation.count)
            bar.ax.spines["outline"].set_visible(False)
            return []
        return [
            key(self._name(size), color=self(size), marker="o")
            for size in reversed(list(self.sizes))
            if size in shown
        ]

    def _name(self, size: str) -> str:
        params = notation.count(self.sizes[size])
        return size if size.lower() == params.lower() else f"{size} ({params})"


def finish(figure: Figure, legend: Sequence[Any], name: str, title: str, caption: str) -> Plot:
    panel_count = sum(ax.get_label() != "<colorbar>" for ax in figure.axes)
    if legend:
        below = panel_count < len(figure.axes)  # a colour bar has the right-hand side
        place: Any = "outside lower center" if below else "outside right center"
        figure.legend(legend, [entry.get_label() for entry in legend], loc=place, ncols=3 if below else 1)
    if panel_count == MAX_PANELS:
        caption += f" At most {MAX_PANELS} panels are drawn; results.csv has everything."
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    figure.set_layout_engine(None)  # or each file would be laid out and drawn twice more
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=200 if panel_count == 1 else 160)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    width = round(100 * figure.get_figwidth())
    return Plot(name, title, caption, png.getvalue(), pdf.getvalue(), panel_count > 1, width)
