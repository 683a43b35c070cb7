"""Runs cases so that each cluster is started and warmed once, and only one cluster runs at a time."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import bench
import clients
from cases import KAFKA, KAFKA_SYNCED, Bench, Case, Client, ColdRead, Contender, jvm_warmup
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
        waiting = deque(on_cluster)
        while waiting:
            try:
                with (Kafka if is_kafka else Sortie)(nodes) as cluster:
                    if is_kafka and warm:
                        _warm_up(cluster)
                    _run_while_sound(cluster, waiting, report)
            except RunError as error:
                while waiting:
                    report(waiting.popleft(), f"no cluster: {error}", 0)


def _warm_up(cluster: Cluster) -> None:
    print("warming up Kafka", flush=True)
    for case in jvm_warmup(cluster.size):
        _measure(cluster, Trial(case, KAFKA))
        cluster.clear()


def _run_while_sound(cluster: Cluster, waiting: deque[Trial], report: Report) -> None:
    """Takes at least one trial, and leaves the rest to a new cluster if this one breaks."""
    while waiting:
        trial, began = waiting.popleft(), time.monotonic()
        outcome: Outcome
        try:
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
        except RunError as error:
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
    if missing := [metric.title for metric in case.metrics if metric.key not in figures]:
        raise RunError(f"the timed part gave no figure for {', '.join(missing)}")
    return figures
