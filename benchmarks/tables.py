"""Results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from cases import (
    BOTH_SYNC,
    CONTENDERS,
    CPU,
    DEFAULTS,
    FLAT_OUT,
    MEMORY,
    NEITHER_SYNCS,
    RECORDS,
    Bench,
    Case,
    Client,
    ColdRead,
    Contender,
    Joins,
    Metric,
    Pairing,
    Transactions,
)
from programs import franz_go_version
from results import Results, number

HEADINGS = {
    "clients": "Real clients",
    "readers": "Readers that are behind",
    "scale": "Extremes of scale",
    "long": "Full load with retention on",
    "transactions": "Transactions",
    "rebalances": "Joining a group",
}


def nodes_title(nodes: int) -> str:
    return {1: "One node", 3: "Three nodes"}.get(nodes, f"{nodes} nodes")


def core_by_size(cases: Sequence[Case]) -> dict[int, list[Case]]:
    core = [case for case in cases if case.group == "core"]
    return {nodes: [case for case in core if case.nodes == nodes] for nodes in sorted({case.nodes for case in core})}


def mean_ratio(results: Results, core: Sequence[Case], pairing: Pairing, metric: Metric) -> float | None:
    """Only of all the flat-out workloads: leaving out one that failed would flatter."""
    ratios = [ratio for case in core if case.name in FLAT_OUT and (ratio := results.ratio(case, pairing, metric))]
    return statistics.geometric_mean(ratios) if len(ratios) == len(FLAT_OUT) else None


def means(results: Results, cases: Sequence[Case]) -> list[str]:
    sizes = core_by_size(cases)
    lines = [("Throughput", pairing, RECORDS) for pairing in (DEFAULTS, NEITHER_SYNCS, BOTH_SYNC)]
    lines.append(("Broker CPU for each record", NEITHER_SYNCS, CPU))
    rows = [
        [f"{what} {pair.title}", *(number(mean_ratio(results, core, pair, metric)) for core in sizes.values())]
        for what, pair, metric in lines
    ]
    head = ["Sortie / Kafka, geometric mean of the flat-out core workloads", *map(nodes_title, sizes)]
    return [_table(head, rows)] if sizes else []


def losses(results: Results, cases: Sequence[Case]) -> list[str]:
    rows = [
        [f"`{case.id}` {pairing.title}", *_side_by_side(results, case, pairing, metric)]
        for case in cases
        for pairing in case.pairings
        for metric in case.metrics
        if results.is_lost(case, pairing, metric)
    ]
    failures = [
        f"- `{case.id}` failed for {contender.title}: `{cause.replace('`', ' ')}`"
        for case in cases
        for contender in case.contenders
        if (cause := results.failure(case, contender))
    ]
    table = _table(["Case/nodes", "Figure", "Sortie", "Kafka", "Ratio"], rows)
    parts = ["## Where Sortie loses", table if rows else "In none of the pairs of figures below."]
    return [*parts, "\n".join(failures)] if failures else parts


def details(results: Results, cases: Sequence[Case]) -> list[str]:
    parts = []
    for nodes, core in core_by_size(cases).items():
        legend = "Records a second, with the brokers' CPU in µs for each record."
        parts += [f"## Core workloads: {nodes_title(nodes).lower()}", legend, _core(results, core)]
    for group, heading in HEADINGS.items():
        rows = [
            [_title(case, pairing) if metric is case.metrics[0] else "", *_side_by_side(results, case, pairing, metric)]
            for case in cases
            if case.group == group
            for pairing in case.pairings
            for metric in case.metrics
        ]
        if rows:
            parts += [f"## {heading}", _table(["Case/nodes", "Figure", "Sortie", "Kafka", "Ratio"], rows)]
    return parts


def setup(results: Results) -> str:
    return _table(["What", "Was"], results.setup.items())


def loads(cases: Sequence[Case]) -> str:
    rows = {case.name: [case.group, f"`{case.name}`", describe(case)] for case in cases}
    return _table(["Group", "Case", "Load"], rows.values())


def describe(case: Case) -> str:
    timing = f"{case.warmup:g} + {case.seconds:g} s"
    match case.load:
        case Bench():
            return f"{_describe_bench(case.load)}; {timing}"
        case ColdRead():
            stored = f"{case.load.stored_bytes / 1e9:g} GB"
            return f"{stored} read from the disk, beside {_describe_bench(case.load.beside)}; {timing}"
        case Client():
            return f"{case.load.records_per_second * case.seconds:,.0f} records, {case.load.setting or 'defaults'}"
        case Transactions(library, producers, partitions, records, record_bytes):
            client = "Java" if library == "java" else f"franz-go {franz_go_version()}"
            who = f"{producers} {'producer' if producers == 1 else 'producers'} of {client}"
            return f"{partitions} partitions, {who}, transactions of {records} x 1 x {record_bytes} B; {timing}"
        case Joins(members, partitions, joins):
            return f"{partitions:,} partitions, {members} members, and {joins} more one at a time"


def _title(case: Case, pairing: Pairing) -> str:
    return f"`{case.id}`" + (f" {pairing.title}" if len(case.pairings) > 1 else "")


def _describe_bench(load: Bench) -> str:
    parts = [
        f"{load.partitions:,} partitions",
        f"{load.producers:,} producers",
        f"requests of {load.request_batches} x {load.batch_records:,} x {load.record_bytes:,} B",
        load.rate and f"{load.rate:,} records/s",
        load.readers > 1 and f"{load.readers} readers",
        load.commit and "a commit after every poll",
        load.behind and f"read {load.behind} s late",
    ]
    return ", ".join(part for part in parts if part)


def _core(results: Results, cases: Sequence[Case]) -> str:
    def cell(case: Case, contender: Contender) -> str:
        cpu = results.figure(case, contender, CPU)
        return _figure(results, case, contender, case.metrics[0]) + ("" if cpu is None else f" ({number(cpu)})")

    def most_memory(contender: Contender) -> str:
        return number(max(filter(None, (results.figure(case, contender, MEMORY) for case in cases)), default=None))

    rows = []
    for case in cases:
        title = f"`{case.name}`" + ("" if RECORDS in case.metrics else f", {case.metrics[0].title}")
        rows.append([title, *(cell(case, contender) for contender in CONTENDERS)])
    rows.append(["Most memory of a node, MiB", *map(most_memory, CONTENDERS)])
    return _table(["Workload", *(contender.title for contender in CONTENDERS)], rows)


def _side_by_side(results: Results, case: Case, pairing: Pairing, metric: Metric) -> list[str]:
    ratio = number(results.ratio(case, pairing, metric))
    figures = [_figure(results, case, contender, metric) for contender in (pairing.ours, pairing.theirs)]
    return [metric.title, *figures, f"**{ratio}**, lost" if results.is_lost(case, pairing, metric) else ratio]


def _figure(results: Results, case: Case, contender: Contender, metric: Metric) -> str:
    if results.failure(case, contender):
        return "failed"
    return number(results.figure(case, contender, metric)) + results.shortfall(case, contender)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])
