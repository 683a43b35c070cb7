"""Loads a cluster with `sortie bench`."""

import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import replace

from cases import COLD_MEGABYTES, Bench, Case, ColdRead, Contender
from clusters import Cluster, Topic
from programs import Process, RunError, sortie, wait_for
from results import Figures

# Beyond its warm-up and timed part: for connecting, and for the readers to finish.
GRACE_SECONDS = 90
# At full load, a longer run would write more than 20 GB.
LONGEST_WITHOUT_RETENTION = 11
RETAINED_BYTES = 6 * 2**30


def measure(cluster: Cluster, contender: Contender, case: Case, load: Bench) -> Figures:
    config = {**contender.topic_config, **_retention(cluster, case, load)}
    topic = cluster.topic(case.shared_topic or f"{case.group}.{case.name}.{contender.name}", load.partitions, config)
    with _start(cluster, topic, load, case.warmup, case.seconds) as process:
        return _figures(process, case.warmup + case.seconds)


def measure_cold_read(cluster: Cluster, contender: Contender, case: Case, load: ColdRead) -> Figures:
    """Sortie reads the stored topic again and again, each time cold, for as long as the producers are timed.

    Kafka reads it once. Its reads fill the page cache, and emptying that would take the cores from its producers.
    """
    # Only leaders are read, so more replicas would only take longer to fill.
    config = {**contender.topic_config, "min.insync.replicas": 1}
    stored = cluster.topic("cold.stored", load.beside.partitions, config, replicas=1)
    live = cluster.topic("cold.live", load.beside.partitions, contender.topic_config)
    _fill(cluster, stored, load)
    os.sync()
    cluster.drop_from_page_cache(stored)
    passes: list[Figures] = []
    with _start(cluster, live, load.beside, case.warmup, case.seconds) as producers:
        time.sleep(case.warmup)
        while not passes or not (contender.is_kafka or producers.has_ended()):
            if passes:
                cluster.drop_from_page_cache(stored)  # It holds nothing, unless the disk has no direct I/O.
            with _start(cluster, stored, replace(load.beside, producers=0, rate=None), 0, case.seconds) as reader:
                wait_for("the cold read", lambda: reader.has_ended() or producers.has_ended(), GRACE_SECONDS)
                if reader.has_ended() or not passes:
                    passes.append(_figures(reader, 0))
        figures = _figures(producers, case.seconds)
    megabytes = sum(each["megabytes_per_second"] * each["seconds"] for each in passes)
    return figures | {COLD_MEGABYTES.key: megabytes / sum(each["seconds"] for each in passes)}


def _fill(cluster: Cluster, topic: Topic, load: ColdRead) -> None:
    """`sortie bench` stops by time, so a first second shows how long the rest will take. A rate prevents excess."""
    wanted = load.stored_bytes / load.beside.record_bytes
    written, seconds = 0.0, 1
    while written < 0.95 * wanted:
        writers = replace(load.beside, readers=0, rate=math.ceil((wanted - written) / seconds))
        with _start(cluster, topic, writers, 0, seconds) as process:
            added = _figures(process, seconds)["written"]
        if not added:
            raise RunError("nothing could be written for the cold reader")
        written += added
        seconds = min(10, max(1, round((wanted - written) * seconds / added)))


def _retention(cluster: Cluster, case: Case, load: Bench) -> dict[str, int]:
    """None for the widest topics: every segment that rolled would cost Kafka one more open file."""
    if case.warmup + case.seconds <= LONGEST_WITHOUT_RETENTION or load.rate or load.behind or load.is_wide:
        return {}
    each = RETAINED_BYTES // (load.partitions * cluster.replicas)
    return {"retention.bytes": each, "segment.bytes": each // 2}


def _start(cluster: Cluster, topic: Topic, load: Bench, warmup: float, seconds: float) -> Process:
    flags = {
        "brokers": cluster.brokers,
        "topic": topic.name,
        "partitions": load.partitions,
        "producers": load.producers,
        "request-batches": load.request_batches,
        "batch-records": load.batch_records,
        "record-bytes": load.record_bytes,
        "readers": load.readers,
        "rate": load.rate,
        "behind": load.behind and f"{load.behind}s",
        "warmup": f"{warmup:.0f}s",
        "duration": f"{seconds:.0f}s",
    }
    words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    words += [f"--pid={process.pid}" for process in cluster.processes]
    words += ["--commit"] if load.commit else []
    return Process("sortie bench", sortie(), "bench", "--json", "--append", *words)


def _figures(process: Process, seconds: float) -> Figures:
    return _flatten(json.loads(process.output(seconds + GRACE_SECONDS)))


def _flatten(report: Mapping[str, object], prefix: str = "") -> Figures:
    figures: Figures = {}
    for key, value in report.items():
        if isinstance(value, dict):
            figures |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            figures[prefix + key] = value
    return figures
