"""What is measured: the contenders, the loads, and the figures that count for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    is_kafka: bool
    topic_config: Mapping[str, int] = field(default_factory=dict)


UNSYNCED = {"flush.messages": 2**63 - 1}
SORTIE = Contender("sortie", "Sortie", False)
KAFKA = Contender("kafka", "Kafka", True)
SORTIE_UNSYNCED = Contender("sortie-unsynced", "Sortie, unsynced", False, UNSYNCED)
KAFKA_SYNCED = Contender("kafka-synced", "Kafka, synced", True, {"flush.messages": 1})
CONTENDERS = (SORTIE, KAFKA, SORTIE_UNSYNCED, KAFKA_SYNCED)


@dataclass(frozen=True)
class Pairing:
    title: str
    ours: Contender
    theirs: Contender


DEFAULTS = Pairing("on defaults", SORTIE, KAFKA)
NEITHER_SYNCS = Pairing("when neither syncs", SORTIE_UNSYNCED, KAFKA)
BOTH_SYNC = Pairing("when both sync", SORTIE, KAFKA_SYNCED)


@dataclass(frozen=True)
class Metric:
    key: str  # In the JSON of `sortie bench`, with a dot for each level.
    title: str
    more_is_better: bool = False


RECORDS = Metric("records_per_second", "records/s", True)
COLD_MEGABYTES = Metric("cold_megabytes_per_second", "MB/s read cold", True)
COMMITS = Metric("commits_per_second", "commits/s", True)
WORST_SECOND = Metric("worst_second_records", "records in the worst second", True)
CPU = Metric("broker_cpu_us_per_record", "CPU µs/record")
MEMORY = Metric("broker_memory_mib", "peak MiB")
ACK_P99 = Metric("ack_ms.p99", "ack p99 ms")
ACK_P999 = Metric("ack_ms.p999", "ack p99.9 ms")
ACK_MAX = Metric("ack_ms.max", "slowest ack ms")
END_TO_END_P99 = Metric("end_to_end_ms.p99", "end-to-end p99 ms")
COMMIT_P99 = Metric("commit_ms.p99", "commit p99 ms")
TRANSACTIONS = Metric("transactions_per_second", "transactions/s", True)
CPU_PER_TRANSACTION = Metric("broker_cpu_us_per_transaction", "CPU µs/transaction")
FIRST_RECORD = Metric("first_record_ms.median", "median ms to the first record")
FIRST_RECORD_MAX = Metric("first_record_ms.max", "slowest ms to the first record")


@dataclass(frozen=True)
class Bench:
    """A load from `sortie bench`. The fields are its flags."""

    partitions: int
    producers: int
    request_batches: int
    batch_records: int
    record_bytes: int
    readers: int = 1
    rate: int | None = None
    behind: int | None = None
    commit: bool = False

    @property
    def is_wide(self) -> bool:
        return self.partitions > 1000


@dataclass(frozen=True)
class ColdRead:
    """Reads a topic of this size from the disk, beside a load on another topic."""

    stored_bytes: int
    beside: Bench


@dataclass(frozen=True)
class Client:
    """A real client writes a fixed count of records, this many for each of the case's seconds, as another reads."""

    library: Literal["java", "librdkafka"]
    setting: str | None
    records_per_second: int


@dataclass(frozen=True)
class Transactions:
    """Each producer commits one transaction after another. Every record of one goes to another partition."""

    library: Literal["java", "franz-go"]
    producers: int
    partitions: int = 16
    records: int = 3
    record_bytes: int = 100


@dataclass(frozen=True)
class Joins:
    """Members are added one at a time to a settled group on the consumer protocol."""

    members: int
    partitions: int
    joins: int
    library: Literal["java"] = "java"


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    nodes: int
    load: Bench | ColdRead | Client | Transactions | Joins
    metrics: tuple[Metric, ...]
    warmup: float = 2
    seconds: float = 6
    # Cases that name a topic share it. They run last on their cluster, so that it is never deleted.
    shared_topic: str | None = None

    @property
    def id(self) -> str:
        return f"{self.name}/{self.nodes}"

    @property
    def rate(self) -> int | None:
        """The records a second that the producers are to keep to."""
        load = self.load.beside if isinstance(self.load, ColdRead) else self.load
        return load.rate if isinstance(load, Bench) else None

    @property
    def pairings(self) -> tuple[Pairing, ...]:
        several = {"core": (DEFAULTS, NEITHER_SYNCS, BOTH_SYNC), "transactions": (DEFAULTS, BOTH_SYNC)}
        return several.get(self.group, (DEFAULTS,))

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return tuple(each for each in CONTENDERS if any(each in (pair.ours, pair.theirs) for pair in self.pairings))


FLAT_OUT = {
    "single": Bench(16, 64, 1, 1, 200),
    "keyed": Bench(256, 8, 64, 2, 200),
    "batched": Bench(16, 4, 4, 16, 1000),
    "small": Bench(16, 4, 4, 150, 100),
    "bulk": Bench(6, 2, 1, 900, 1000),
    "fanout": Bench(32, 8, 8, 8, 500, readers=10),
}
_PACED = Bench(16, 16, 1, 1, 500, rate=2000)
_BATCHED = FLAT_OUT["batched"]
_STEADY = replace(_BATCHED, rate=50_000)
# Paced, since flat out the readers would fall behind and then poll and commit seldom.
_COMMITTING = Bench(16, 4, 1, 5, 200, readers=200, rate=5000, commit=True)
_COST = (RECORDS, CPU, MEMORY)
_COMMIT_COST = (TRANSACTIONS, CPU_PER_TRANSACTION)

CASES = (
    *(Case("core", name, nodes, load, _COST) for nodes in (1, 3) for name, load in FLAT_OUT.items()),
    *(Case("core", "paced", nodes, _PACED, (END_TO_END_P99,)) for nodes in (1, 3)),
    Case("clients", "java", 3, Client("java", None, 200_000), (RECORDS, CPU)),
    Case("clients", "java-lz4", 3, Client("java", "compression.type=lz4", 200_000), (RECORDS, CPU)),
    Case("clients", "java-zstd", 3, Client("java", "compression.type=zstd", 150_000), (RECORDS, CPU)),
    Case("clients", "java-acks1", 3, Client("java", "acks=1", 200_000), (RECORDS, CPU)),
    Case("clients", "librdkafka", 3, Client("librdkafka", None, 400_000), (RECORDS, CPU)),
    Case("clients", "librdkafka-lz4", 3, Client("librdkafka", "compression.type=lz4", 400_000), (RECORDS, CPU)),
    Case("clients", "librdkafka-zstd", 3, Client("librdkafka", "compression.type=zstd", 400_000), (RECORDS, CPU)),
    Case("clients", "librdkafka-acks1", 3, Client("librdkafka", "acks=1", 400_000), (RECORDS, CPU)),
    Case("readers", "steady", 3, _STEADY, (ACK_P99,)),
    Case("readers", "steady-behind", 3, replace(_STEADY, behind=3), (ACK_P99,), warmup=4),
    Case("readers", "full-behind", 3, replace(_BATCHED, behind=3), (RECORDS, ACK_P99), warmup=4),
    Case("readers", "cold", 3, ColdRead(2 * 10**9, _STEADY), (COLD_MEGABYTES, ACK_P99)),
    Case("scale", "partitions", 1, Bench(10_000, 8, 64, 2, 200), _COST, 5, 15, shared_topic="wide"),
    Case("scale", "partitions-batched", 1, Bench(10_000, 8, 64, 16, 1000), _COST, 3, 15, shared_topic="wide"),
    Case("scale", "connections", 1, Bench(16, 5000, 1, 1, 200), _COST),
    Case("scale", "groups", 3, _COMMITTING, (END_TO_END_P99, COMMIT_P99, COMMITS), warmup=5),
    Case("scale", "tiny-records", 3, Bench(16, 4, 4, 1000, 10), _COST),
    Case("scale", "huge-records", 3, Bench(6, 2, 1, 1, 900_000), _COST),
    Case("long", "five-minutes", 3, _BATCHED, (RECORDS, ACK_P999, ACK_MAX, WORST_SECOND, MEMORY), seconds=300),
    Case("transactions", "txn-java-1", 3, Transactions("java", 1), _COMMIT_COST, warmup=8),
    Case("transactions", "txn-java-64", 3, Transactions("java", 64), _COMMIT_COST, warmup=8),
    Case("transactions", "txn-franz-go-1", 3, Transactions("franz-go", 1), _COMMIT_COST),
    Case("transactions", "txn-franz-go-64", 3, Transactions("franz-go", 64), _COMMIT_COST),
    Case("rebalances", "new-member", 3, Joins(100, 1000, 5), (FIRST_RECORD, FIRST_RECORD_MAX)),
)
GROUPS = tuple(dict.fromkeys(case.group for case in CASES))


def jvm_warmup(nodes: int) -> list[Case]:
    """Three JVMs share the cores, so they need longer than one."""
    seconds = 10 if nodes == 1 else 20
    return [Case("warmup", name, nodes, FLAT_OUT[name], (), 0, seconds) for name in ("keyed", "batched", "single")]


def group_warmup(group: str, nodes: int, is_kafka: bool) -> list[Case]:
    """What runs on a cluster before its first case of the group."""
    if group == "clients":
        return _client_warmup(nodes, is_kafka)
    if group == "transactions":
        return [Case("warmup", "transactions", nodes, Transactions("franz-go", 64), (), 0, 45 if is_kafka else 1)]
    return []


def _client_warmup(nodes: int, is_kafka: bool) -> list[Case]:
    """The first group has the topic of offsets created, and a JVM has yet to compile its codecs."""
    loads = {"group": Client("java", None, 50_000)}
    if is_kafka:
        loads |= {codec: Client("librdkafka", f"compression.type={codec}", 600_000) for codec in ("lz4", "zstd")}
    return [Case("warmup", f"warmup-{name}", nodes, load, (), 0, 1) for name, load in loads.items()]


def shrunk(case: Case) -> Case:
    """The case at a size that only shows whether it runs."""

    def light(load: Bench) -> Bench:
        partitions = min(load.partitions, 8)
        return replace(
            load,
            partitions=partitions,
            producers=min(load.producers, 4),
            request_batches=min(load.request_batches, partitions),
            readers=min(load.readers, 3),
            rate=min(load.rate or 2000, 2000, 2_000_000 // load.record_bytes * 5),
            behind=load.behind and 1,
        )

    match case.load:
        case Bench():
            case = replace(case, load=light(case.load))
        case ColdRead():
            case = replace(case, load=ColdRead(10**8, light(case.load.beside)))
        case Client():
            case = replace(case, load=replace(case.load, records_per_second=5000))
        case Transactions():
            case = replace(case, load=replace(case.load, producers=min(case.load.producers, 4)))
        case Joins():
            case = replace(case, load=Joins(3, 12, 1))
    return replace(case, warmup=0, seconds=1)
