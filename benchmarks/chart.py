"""The chart of throughput on defaults, as SVG. It has no background, and its colours read on white and on black."""

from collections.abc import Sequence

from cases import DEFAULTS, KAFKA, RECORDS, SORTIE, Case
from results import Results, number
from tables import core_by_size, nodes_title

INK = "#757d87"
COLOURS = {SORTIE.name: "#2f81f7", KAFKA.name: "#9a9a9a"}
PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR = 420, 70, 220
TOP, ROW_HEIGHT, BAR_HEIGHT = 90, 42, 15


def draw(results: Results, cases: Sequence[Case]) -> str | None:
    """Workloads differ a hundredfold, so in each the bars are scaled to make Kafka's the same length."""
    panels = {
        nodes: rows
        for nodes, core in core_by_size(cases).items()
        if (rows := [(c, ratio) for c in core if not c.rate and (ratio := results.ratio(c, DEFAULTS, RECORDS))])
    }
    if not panels:
        return None
    unit = LONGEST_BAR / max(1, *(ratio for rows in panels.values() for _, ratio in rows))
    title = "Records a second on default settings, relative to Kafka"
    shapes = [f"<title>{title}</title>", _text(0, 16, title, bold=True)]
    shapes += _bar(0, 28, BAR_HEIGHT, COLOURS[SORTIE.name], "Sortie, which syncs")
    shapes += _bar(170, 28, BAR_HEIGHT, COLOURS[KAFKA.name], "Kafka, which does not")
    for column, (nodes, rows) in enumerate(panels.items()):
        left = column * PANEL_WIDTH
        shapes.append(_text(left, TOP - 14, nodes_title(nodes), bold=True))
        for row, (case, ratio) in enumerate(rows):
            x, y = left + LABEL_WIDTH, TOP + row * ROW_HEIGHT
            ours, theirs = (number(results.figure(case, contender, RECORDS)) for contender in (SORTIE, KAFKA))
            shapes.append(_text(left, y + BAR_HEIGHT + 5, case.name))
            shapes += _bar(x, y, unit * ratio, COLOURS[SORTIE.name], f"{ours} ({ratio:.1f}x)")
            shapes += _bar(x, y + BAR_HEIGHT + 1, unit, COLOURS[KAFKA.name], theirs)
    width, height = PANEL_WIDTH * len(panels), TOP + ROW_HEIGHT * max(map(len, panels.values()))
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>', *shapes, "</svg>\n"])


def _bar(x: float, y: float, length: float, colour: str, label: str) -> list[str]:
    bar = f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
    return [bar, _text(x + length + 6, y + BAR_HEIGHT - 3, label)]


def _text(x: float, y: float, words: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}"{weight}>{words}</text>'
