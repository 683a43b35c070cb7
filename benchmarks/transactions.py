"""Commits small transactions with a real client, and then checks what a `read_committed` reader is given.

A program takes the brokers, the topic, its partitions, the producers, the records in a transaction, the bytes in a
record, and the milliseconds of warm-up and of the timed part. At the start and at the end of the timed part it prints
its clock in nanoseconds, and the commits so far. Last it prints how many each producer made. A record's key is the
number of its producer and that of its transaction.
"""

from collections import Counter
from collections.abc import Sequence

from cases import CPU_PER_TRANSACTION, TRANSACTIONS, Case, Contender, Transactions
from clusters import Cluster, Kafka, Topic
from programs import Process, RunError, go_program, java_program, run, wait_for
from results import Figures

# Beyond the warm-up and the timed part: for every producer's first transaction, and for its last.
GRACE_SECONDS = 120


def measure(cluster: Cluster, contender: Contender, case: Case, load: Transactions) -> Figures:
    topic = cluster.topic(f"{case.group}.{case.name}.{contender.name}", load.partitions, contender.topic_config)
    if isinstance(cluster, Kafka):
        cluster.configure_transaction_log(contender.topic_config)
    program = java_program("Transactions") if load.library == "java" else [str(go_program())]
    sizes = load.partitions, load.producers, load.records, load.record_bytes
    times = round(1000 * case.warmup), round(1000 * case.seconds)
    patience = case.warmup + case.seconds + GRACE_SECONDS
    with Process("the producers", *program, cluster.brokers, topic.name, *sizes, *times) as producers:

        def mark(number: int) -> tuple[float, int, float]:
            wait_for("the timed part", lambda: producers.has_ended() or len(producers.lines()) > number, patience)
            nanoseconds, commits = map(int, producers.lines()[number].split())
            return nanoseconds / 1e9, commits, cluster.cpu_seconds()

        seconds, commits, cpu = (end - start for start, end in zip(mark(0), mark(1), strict=True))
        counts = [int(line) for line in producers.output(GRACE_SECONDS).splitlines()[2:]]
    if not commits:
        raise RunError("no transaction was committed in the timed part")
    _check(cluster, topic, load, counts)
    return {TRANSACTIONS.key: commits / seconds, CPU_PER_TRANSACTION.key: cpu * 1e6 / commits}


def _check(cluster: Cluster, topic: Topic, load: Transactions, counts: Sequence[int]) -> None:
    keys = (f"{producer} {serial}" for producer, count in enumerate(counts) for serial in range(count))
    expected = Counter(dict.fromkeys(keys, load.records))
    reader = ["kcat", "-b", cluster.brokers, "-t", topic.name, "-C", "-e", "-q", "-X", "isolation.level=read_committed"]

    def has_all() -> bool:
        """The last commits may be acknowledged before their markers are written."""
        read = Counter(run(*reader, "-f", "%k\n").splitlines())
        if excess := read - expected:
            raise RunError(f"{excess.total()} records were read beyond those committed")
        return read == expected

    wait_for(f"a reader to get all of {len(expected)} transactions", has_all, 30)
