"""Puts results into docs/performance.md, between its marker comments, and writes its chart."""

import chart
import tables
from cases import CASES
from programs import ROOT, RunError
from results import Results

PAGE = ROOT / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
RESULTS = PAGE.with_suffix(".json")


def render(results: Results) -> None:
    cases = [case for case in CASES if case.id in results.cases]
    figures = tables.means(results, cases)
    if drawing := chart.draw(results, cases):
        CHART.write_text(drawing)
        figures.append(f"![Sortie's throughput beside Kafka's, on default settings]({CHART.name})")
    figures += [*tables.losses(results, cases), *tables.details(results, cases)]
    text = PAGE.read_text()
    text = _fill(text, "figures", "\n\n".join(figures))
    text = _fill(text, "setup", tables.setup(results))
    text = _fill(text, "loads", tables.loads(CASES))
    PAGE.write_text(text)


def _fill(text: str, name: str, content: str) -> str:
    start, end = f"<!-- benchmarks/compare writes the {name} from here -->", f"<!-- end of the {name} -->"
    before, _, rest = text.partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise RunError(f"{PAGE} needs the line {start}, and later {end}")
    return f"{before}{start}\n\n{content}\n\n{end}{after}"
