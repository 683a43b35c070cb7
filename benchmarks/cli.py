"""Measures Sortie beside Apache Kafka on throwaway local clusters, and regenerates docs/performance.md and the
README's headline."""

import argparse
import resource
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

import machine
import page
import runner
import tables
from cases import CASES, CONTENDERS, Bench, Case, ColdRead, Transactions, shrunk
from programs import WORK, RunError, go_program, java, kafka_jars, sortie
from results import Outcome, Results, number
from runner import Trial

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The widest topic has no retention, and keeps what all of its cases write.
WIDE_GIGABYTES = 45


def main() -> int:
    options = _parser().parse_args()
    for stop in STOP_SIGNALS:
        signal.signal(stop, _interrupt)
    try:
        cases = _select(options)
        if options.list:
            for case in cases:
                print(f"{case.group:12} {case.id:21} {tables.describe(case)}")
            return 0
        if options.render:
            page.render(Results.load(page.RESULTS))
            return 0
        return _compare(cases, options)
    except (RunError, OSError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("compare: interrupted", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    epilog = "Runs $SORTIE, or else target/release/sortie, and the java of $JAVA_HOME, or else of the path."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument("names", nargs="*", metavar="CASE-OR-GROUP", help="such as core, bulk or bulk/3; default: all")
    parser.add_argument("--list", action="store_true", help="list the cases, and run nothing")
    parser.add_argument("--render", action="store_true", help="only regenerate the pages from the results file")
    tuning = parser.add_argument_group("tuning", "With any of these, figures are printed and no file is changed.")
    tuning.add_argument("--dry", action="store_true", help="run the cases as they are")
    tuning.add_argument("--brokers", metavar="NAME,...", help=f"only these of {', '.join(c.name for c in CONTENDERS)}")
    tuning.add_argument("--seconds", type=_positive, help="the timed part of every case")
    tuning.add_argument("--nodes", type=_positive, help="the size of every cluster")
    tuning.add_argument("--smoke", action="store_true", help="tiny loads and no warm-up, to see that everything runs")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _interrupt(*_: object) -> None:
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)  # A second one would cut the cleaning up short.
    raise KeyboardInterrupt


def _select(options: argparse.Namespace) -> list[Case]:
    for name in options.names:
        if not any(name in (case.group, case.name, case.id) for case in CASES):
            raise RunError(f"there is no case or group {name!r}; see --list")
    cases = [case for case in CASES if not options.names or {case.group, case.name, case.id} & set(options.names)]
    cases = [shrunk(case) if options.smoke else case for case in cases]
    cases = [replace(c, nodes=options.nodes or c.nodes, seconds=options.seconds or c.seconds) for c in cases]
    return list({case.id: case for case in cases}.values())


def _trials(cases: Sequence[Case], brokers: str | None) -> list[Trial]:
    if brokers is None:
        return [Trial(case, contender) for case in cases for contender in case.contenders]
    known = {contender.name: contender for contender in CONTENDERS}
    names = dict.fromkeys(brokers.split(","))
    if unknown := [name for name in names if name not in known]:
        raise RunError(f"there is no broker {unknown[0]!r}; choose from {', '.join(known)}")
    if len({known[name].is_kafka for name in names}) < len(names) and any(case.shared_topic for case in cases):
        raise RunError("the cases with a shared topic take one kind of Sortie and one of Kafka at a time")
    return [Trial(case, known[name]) for case in cases for name in names]


def _prepare(trials: Sequence[Trial]) -> None:
    """Finds what is missing now, and not minutes into the run."""
    loads = [trial.case.load for trial in trials]
    libraries = {load.library for load in loads if not isinstance(load, Bench | ColdRead)}
    has_transactions = any(isinstance(load, Transactions) for load in loads)
    needs_java = "java" in libraries or any(trial.contender.is_kafka for trial in trials)
    needs = [
        (True, sortie(), "run `cargo build --release`, or set SORTIE"),
        (needs_java, java(), "install a JDK 17 or later, or set JAVA_HOME"),
        ("librdkafka" in libraries or has_transactions, "kcat", "install it"),
        (has_transactions, "go", "install it"),
    ]
    for is_needed, program, advice in needs:
        if is_needed and not shutil.which(program):
            raise RunError(f"cannot find {program}: {advice}")
    WORK.mkdir(parents=True, exist_ok=True)
    wide = [trial.case.name for trial in trials if isinstance(trial.case.load, Bench) and trial.case.load.is_wide]
    if wide and (free := shutil.disk_usage(WORK).free // 10**9) < WIDE_GIGABYTES:
        raise RunError(f"the case {wide[-1]} needs {WIDE_GIGABYTES} GB of free disk in {WORK}, which has {free} GB")
    if needs_java:
        kafka_jars()
    if has_transactions:
        go_program()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _results_to_update(cases: Sequence[Case]) -> Results:
    setup = machine.describe()
    old = Results.load(page.RESULTS) if page.RESULTS.exists() else Results(setup)
    if old.setup == setup:
        return Results(setup, {case.id: old.cases[case.id] for case in CASES if case.id in old.cases})
    if old.cases.keys() - {case.id for case in cases} and len(cases) < len(CASES):
        changed = ", ".join(key for key, value in setup.items() if old.setup.get(key) != value)
        raise RunError(f"the saved figures come from another setup ({changed}): run all cases, or add --dry")
    return Results(setup)


def _compare(cases: Sequence[Case], options: argparse.Namespace) -> int:
    trials = _trials(cases, options.brokers)
    _prepare(trials)
    is_tuning = options.dry or options.brokers or options.seconds or options.nodes or options.smoke
    saved = None if is_tuning else _results_to_update(cases)
    fresh, began = Results(), time.monotonic()

    def report(trial: Trial, outcome: Outcome, seconds: float) -> None:
        case = trial.case
        fresh.add(case, trial.contender, outcome)
        if isinstance(outcome, str):
            said = f"FAILED: {outcome}"
        else:
            said = ", ".join(f"{number(outcome[metric.key])} {metric.title}" for metric in case.metrics)
            said += fresh.shortfall(case, trial.contender)
            if "client_cores" in outcome:
                said += f"; cores: brokers {outcome.get('broker_cores', 0):.2f}, load {outcome['client_cores']:.2f}"
        clock = "{:2}:{:02}".format(*divmod(round(time.monotonic() - began), 60))
        print(f"[{clock}] {case.id:21} {trial.contender.name:15} {said} ({seconds:.1f} s)", flush=True)
        if saved and len(fresh.cases[case.id]) == len(case.contenders):
            # The whole case is replaced, so that no ratio is ever of figures from two runs.
            saved.cases[case.id] = fresh.cases[case.id]
            saved.save(page.RESULTS)

    try:
        runner.run(trials, not options.smoke, report)
        if len({trial.contender.is_kafka for trial in trials}) > 1:
            summary = [*tables.means(fresh, cases), *tables.losses(fresh, cases), *tables.details(fresh, cases)]
            print("", *summary, sep="\n\n")
    finally:
        if saved and page.RESULTS.exists():
            page.render(Results.load(page.RESULTS))
    return int(any(fresh.failure(trial.case, trial.contender) for trial in trials))
