"""Loads a cluster with real clients: one writes a fixed count of records while another reads them."""

import functools
import itertools
import json
import os
import random
import time
from pathlib import Path

from cases import CPU, RECORDS, Case, Client, Contender
from clusters import Cluster, Topic
from programs import Process, RunError, kafka_class, wait_for
from results import Figures

PARTITIONS = 16
DISTINCT_RECORDS = 20_000  # Far more than a batch holds, so that repeats hardly help a codec.


def measure(cluster: Cluster, contender: Contender, case: Case, load: Client) -> Figures:
    count = round(load.records_per_second * case.seconds)
    topic = cluster.topic(f"clients.{case.name}", PARTITIONS, contender.topic_config)
    write, read = (_java if load.library == "java" else _kcat)(cluster, topic, load.setting, count)
    began, cpu_before = time.monotonic(), cluster.cpu_seconds()
    with Process("the consumer", *read) as consumer, Process("the producer", *write) as producer:
        wait_for("the clients", lambda: all([producer.has_ended(), consumer.has_ended()]), 60 + 5 * case.seconds)
        seconds, cpu = time.monotonic() - began, cluster.cpu_seconds() - cpu_before
        output = consumer.output(0)
    received = _java_count(output) if load.library == "java" else len(output)
    stored = sum(cluster.end_offsets(topic).values())
    if not count == stored == received:
        raise RunError(f"{count} records were sent, {stored} stored and {received} read")
    return {"seconds": seconds, RECORDS.key: count / seconds, CPU.key: cpu * 1e6 / count}


def _java(cluster: Cluster, topic: Topic, setting: str | None, count: int) -> tuple[list[str], list[str]]:
    common = ["--bootstrap-server", cluster.brokers, "--topic", topic.name, "--num-records", str(count)]
    write = [*kafka_class("org.apache.kafka.tools.ProducerPerformance", "-Xmx512M"), *common, "--throughput", "-1"]
    write += ["--payload-file", str(_payload_file(cluster.folder, DISTINCT_RECORDS))]
    write += ["--command-property", setting] if setting else []
    read = [*kafka_class("org.apache.kafka.tools.ConsumerPerformance", "-Xmx512M"), *common, "--group", topic.name]
    return write, [*read, "--timeout", "30000"]


def _java_count(output: str) -> int:
    """The tool prints a row of names and, last, a row of figures."""
    rows = [line.split(", ") for line in output.splitlines() if ", " in line]
    try:
        return int(rows[-1][rows[0].index("data.consumed.in.nMsg")])
    except (IndexError, ValueError) as error:
        raise RunError(f"the consumer printed no count: {output[-200:]!r}") from error


def _kcat(cluster: Cluster, topic: Topic, setting: str | None, count: int) -> tuple[list[str], list[str]]:
    common = ["kcat", "-b", cluster.brokers, "-t", topic.name]
    write = [*common, "-P", *(["-X", setting] if setting else []), "-l", str(_payload_file(cluster.folder, count))]
    return write, [*common, "-C", "-q", "-o", "beginning", "-c", str(count), "-f", "."]


def _payload_file(folder: Path, lines: int) -> Path:
    path = folder / f"payloads-{lines}"
    if not path.exists():
        with path.open("wb") as file:
            file.writelines(itertools.islice(itertools.cycle(_events()), lines))
        os.sync()
    return path


@functools.cache
def _events() -> list[bytes]:
    """Lines of about 300 bytes, like a shop's click stream: the same on every run."""
    dice = random.Random(0)
    agents = ("Mozilla/5.0 (X11; Linux x86_64)", "Mozilla/5.0 (iPhone; CPU iPhone OS 18_1)", "shop-android/7.4.2")

    def event(number: int) -> dict[str, object]:
        return {
            "id": f"{dice.getrandbits(64):016x}",
            "time": 1_750_000_000_000 + 7 * number + dice.randrange(7),
            "type": dice.choice(("page_view", "search", "add_to_cart", "checkout")),
            "user": dice.randrange(100_000),
            "country": dice.choice(("BR", "DE", "FR", "IN", "JP", "US")),
            "path": f"/catalog/{dice.choice(('books', 'garden', 'music', 'tools'))}/{dice.randrange(5000)}",
            "agent": dice.choice(agents),
            "items": [{"sku": dice.randrange(5000), "cents": dice.randrange(9999)} for _ in range(dice.randint(1, 5))],
        }

    return [json.dumps(event(number)).encode() + b"\n" for number in range(DISTINCT_RECORDS)]
