"""Drawing, without pyplot, so that no display is needed."""

import io
import logging
import math
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from orbit_lite.cli._curves import Curve
from orbit_lite.cli._lettering import Lettering
from orbit_lite.cli._terminal import width_of

_PANEL_INCHES = (4.6, 3.1)
_LETTERS_PER_PANEL = 44
_GREY = "#444444"
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#999999",
    "axes.formatter.min_exponent": 4,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 9,
    "grid.color": "#e8e8e8",
    "savefig.dpi": 150,
    "svg.fonttype": "none",
    "text.usetex": False,
}
_NON_FINITE = {"linestyle": "", "marker": "x", "markersize": 5}


def render(panels: dict[str, list[Curve]], log: bool, file_format: str) -> tuple[bytes, list[str]]:
    """Returns the file's contents, and the characters that it has as escapes."""
    # It would report each use of a font whose one weight is not called "normal".
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        curves = [curve for each in panels.values() for curve in each]
        looks = _Looks(curves)
        lettering = Lettering([*panels, *looks.runs, *looks.sources], file_format == "svg")
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")

        columns = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
        rows = math.ceil(len(panels) / columns)
        width = max(columns * _PANEL_INCHES[0], 6.4)
        figure = Figure((width, rows * _PANEL_INCHES[1]), layout="constrained")
        ends = min(c.steps[0] for c in curves), max(c.steps[-1] for c in curves)
        for place, (name, each) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            lettering.write(axes.set_title(""), name, _LETTERS_PER_PANEL)
            _draw_panel(axes, each, looks, log)
            _lay_out_steps(axes, *ends)
        _add_legend(figure, looks.legend(), lettering)

        picture = io.BytesIO()
        figure.savefig(picture, format=file_format)
    return picture.getvalue(), lettering.escaped


class _Looks:
    """Colours tell runs apart or, in a single run, training from evaluation."""

    def __init__(self, curves: list[Curve]) -> None:
        self._curves = curves
        self.runs = list(dict.fromkeys(curve.run for curve in curves))
        sources = sorted({(curve.kind != "train", curve.source) for curve in curves})
        self.sources = {source: is_eval for is_eval, source in sources}
        count = len(self.runs if self.runs[1:] else self.sources)
        palette = matplotlib.colormaps["tab10" if count <= 10 else "turbo"]
        self._colours = palette(np.arange(count) if count <= 10 else np.linspace(0, 1, count))

    def line(self, source: str, run: str | None) -> dict[str, Any]:
        place = list(self.sources).index(source)
        look: dict[str, Any] = {"linewidth": 1.3, "marker": "", "markersize": 3.5}
        if self.sources[source]:
            look.update(marker="os^Dv"[(place - 1) % 5 if place else 0], zorder=3)
        if not self.runs[1:]:
            return {**look, "color": self._colours[place]}
        colour = _GREY if run is None else self._colours[self.runs.index(run)]
        return {**look, "color": colour, "linestyle": "--" if self.sources[source] else "-"}

    def legend(self) -> list[tuple[str, dict[str, Any]]]:
        entries = [(source, self.line(source, None)) for source in self.sources]
        if self.runs[1:]:
            colours = ({"color": colour, "linewidth": 4} for colour in self._colours)
            entries = [*zip(self.runs, colours, strict=True), *entries]
        if any(curve.band for curve in self._curves):
            entries.append(("least to greatest", {"color": _GREY, "alpha": 0.2, "linewidth": 8}))
        if any(len(curve.non_finite_steps) for curve in self._curves):
            entries.append(("NaN or infinite", {"color": _GREY, **_NON_FINITE}))
        return entries


def _draw_panel(axes: Any, curves: list[Curve], looks: _Looks, log: bool) -> None:
    if log:
        _use_log_scale(axes, curves)
    for curve in curves:
        look = looks.line(curve.source, curve.run)
        # A point between two gaps has no line, and would not be seen without a marker.
        is_drawn = np.pad(~np.isnan(curve.values), 1)
        is_marked = is_drawn[1:-1] & ~is_drawn[:-2] & ~is_drawn[2:]
        if look["marker"]:
            is_marked[:: math.ceil(len(is_marked) / 40)] = True
        look.update(marker=look["marker"] or ".", markevery=is_marked)
        if is_drawn.sum() == 1:
            look.update(markersize=7)
        axes.plot(curve.steps, curve.values, **look)
        if curve.band:
            shade = {"color": look["color"], "alpha": 0.2}
            axes.fill_between(curve.steps, *curve.band, linewidth=1.5, **shade)
        if len(steps := curve.non_finite_steps):
            on_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(steps, np.ones(len(steps)), color=look["color"], **on_top, **_NON_FINITE)


def _use_log_scale(axes: Any, curves: list[Curve]) -> None:
    """With zeros or negative values the scale is linear around zero, so that none is lost."""
    values = np.concatenate([each for c in curves for each in (c.values, *(c.band or ()))])
    values = values[~np.isnan(values)]
    if not values.any():
        return
    if values.min() > 0:
        axes.set_yscale("log")
        axes.grid(axis="y", which="minor", linewidth=0.4)
        return
    sizes = abs(values[values != 0])
    least = max(sizes.min(), sizes.max() * 1e-8, 1e-100)
    axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(least)))
    axes.yaxis.get_major_locator().set_params(numticks=8)


def _lay_out_steps(axes: Any, first: float, last: float) -> None:
    """All panels span the same steps."""
    margin = max(0.03 * (last - first), 1)
    axes.set_xlim(first - margin, last + margin)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes.set_xlabel("step")


def _add_legend(
    figure: Any, entries: list[tuple[str, dict[str, Any]]], lettering: Lettering
) -> None:
    line_width = 60
    widest = min(max(width_of(name) for name, _ in entries), line_width)
    columns = max(1, int(figure.get_figwidth() / (0.6 + 0.075 * widest)))
    legend = figure.legend(
        [Line2D([], [], **look) for _, look in entries],
        ["-"] * len(entries),  # A legend leaves out a label that starts with an underscore.
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        handlelength=2.6,
    )
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        lettering.write(text, name, line_width)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
