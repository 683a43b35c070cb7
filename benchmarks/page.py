"""Puts results into docs/performance.md and README.md, between their marker comments, and writes the chart."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import chart
import tables
from cases import CASES, DEFAULTS, FLAT_OUT, RECORDS, SORTIE, Case
from programs import ROOT, RunError
from results import Results

PAGE = ROOT / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
RESULTS = PAGE.with_suffix(".json")
README = ROOT / "README.md"


def render(results: Results) -> None:
    cases = [case for case in CASES if case.id in results.cases]
    figures = tables.means(results, cases)
    if drawing := chart.draw(results, cases):
        CHART.write_text(drawing)
        figures.append(f"![Sortie's throughput beside Kafka's, on default settings]({CHART.name})")
    figures += [*tables.losses(results, cases), *tables.details(results, cases)]
    _fill(PAGE, {"figures": "\n\n".join(figures), "setup": tables.setup(results), "loads": tables.loads(CASES)})
    _fill(README, {"headline": textwrap.fill(_headline(results, cases), 120, break_on_hyphens=False)})


def _headline(results: Results, cases: Sequence[Case]) -> str:
    core = tables.core_by_size(cases)
    one, three = (tables.mean_ratio(results, core.get(nodes, []), DEFAULTS, RECORDS) for nodes in (1, 3))
    small = next((results.figure(case, SORTIE, RECORDS) for case in cases if case.id == "small/3"), None)
    if not (one and three and small):
        return "The last comparison with Kafka, on one machine, did not complete all of the core workloads."
    cores = results.setup["Hardware"].partition(" of ")[0]
    return (
        f"On a machine with {cores}, Sortie takes {one:.1f} times Kafka's throughput on one node and {three:.1f} times"
        f" on three, as the geometric mean of {len(FLAT_OUT)} workloads on defaults, where it syncs and Kafka does not."
        f" Three nodes there take {small / 1e6:.1f} million {FLAT_OUT['small'].record_bytes}-byte records a second,"
        " synced."
    )


def _fill(file: Path, contents: Mapping[str, str]) -> None:
    text = file.read_text()
    for name, content in contents.items():
        start, end = f"<!-- benchmarks/compare writes the {name} from here -->", f"<!-- end of the {name} -->"
        before, _, rest = text.partition(start)
        _, found, after = rest.partition(end)
        if not found:
            raise RunError(f"{file} needs the line {start}, and later {end}")
        text = f"{before}{start}\n\n{content}\n\n{end}{after}"
    file.write_text(text)
