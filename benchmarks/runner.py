"""Runs cases so that each cluster is started and warmed once, and only one cluster runs at a time."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import bench
import clients
import joins
import transactions
from cases import (
    KAFKA,
    KAFKA_SYNCED,
    Bench,
    Case,
    Client,
    ColdRead,
    Contender,
    Joins,
    Transactions,
    group_warmup,
    jvm_warmup,
)
from clusters import KAFKA_SYNCED_THREADS, KAFKA_THREADS, Cluster, Kafka, Sortie
from programs import RunError
from results import Figures, Outcome


@dataclass(frozen=True)
class Trial:
    case: Case
    contender: Contender

    @property
    def cluster(self) -> tuple[int, bool]:
        return self.case.nodes, self.contender.is_kafka


Report = Callable[[Trial, Outcome, float], None]


def run(trials: Sequence[Trial], warm: bool, report: Report) -> None:
    """Reports each trial as it ends, with the seconds that it took."""
    ordered = sorted(trials, key=lambda t: (t.cluster, t.case.shared_topic is not None, t.contender.name))
    for (nodes, is_kafka), on_cluster in itertools.groupby(ordered, key=lambda trial: trial.cluster):
        waiting, is_retry = deque(on_cluster), False
        while waiting:
            try:
                with (Kafka if is_kafka else Sortie)(nodes) as cluster:
                    if is_kafka and warm:
                        print("warming up Kafka", flush=True)
                        _warm_up(cluster, KAFKA, jvm_warmup(nodes))
                    is_retry = False
                    _run_while_sound(cluster, waiting, warm, report)
            except (RunError, OSError) as error:
                print(f"the cluster failed: {error}", flush=True)
                while is_retry and waiting:
                    report(waiting.popleft(), f"no cluster: {error}", 0)
                is_retry = True


def _warm_up(cluster: Cluster, contender: Contender, cases: Sequence[Case]) -> None:
    for case in cases:
        _measure(cluster, Trial(case, contender))
        cluster.delete_topics()
    cluster.clear()


def _warm_up_for(group: str, cluster: Cluster, contender: Contender) -> None:
    cases = group_warmup(group, cluster.size, contender.is_kafka)
    if not cases:
        return
    print(f"warming up for the {group}", flush=True)
    try:
        _warm_up(cluster, contender, cases)
    except (RunError, OSError) as error:
        print(f"warming up again: {error}", flush=True)
        cluster.clear()
        _warm_up(cluster, contender, cases)


def _run_while_sound(cluster: Cluster, waiting: deque[Trial], warm: bool, report: Report) -> None:
    """Takes at least one trial, and leaves the rest to a new cluster if this one breaks."""
    warmed: set[str] = set()
    while waiting:
        trial, began = waiting.popleft(), time.monotonic()
        outcome: Outcome
        try:
            if warm and trial.case.group not in warmed:
                _warm_up_for(trial.case.group, cluster, trial.contender)
                warmed.add(trial.case.group)
            outcome = _measure(cluster, trial)
        except (RunError, OSError) as error:
            outcome = str(error)
        try:
            cluster.check_alive()
        except RunError as error:
            outcome = str(error)
        report(trial, outcome, time.monotonic() - began)
        try:
            if waiting:
                cluster.clear(keep=waiting[0].case.shared_topic)
        except (RunError, OSError) as error:
            print(f"replacing the cluster: {error}", flush=True)
            return


def _measure(cluster: Cluster, trial: Trial) -> Figures:
    case, contender = trial.case, trial.contender
    if isinstance(cluster, Kafka):
        cluster.resize_thread_pools(KAFKA_SYNCED_THREADS if contender is KAFKA_SYNCED else KAFKA_THREADS)
    match case.load:
        case Bench():
            figures = bench.measure(cluster, contender, case, case.load)
        case ColdRead():
            figures = bench.measure_cold_read(cluster, contender, case, case.load)
        case Client():
            figures = clients.measure(cluster, contender, case, case.load)
        case Transactions():
            figures = transactions.measure(cluster, contender, case, case.load)
        case Joins():
            figures = joins.measure(cluster, contender, case, case.load)
    if missing := [metric.title for metric in case.metrics if metric.key not in figures]:
        raise RunError(f"the timed part gave no figure for {', '.join(missing)}")
    return figures
