"""Throwaway clusters on loopback, and the topics on them."""

import os
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from uuid import UUID

import admin
from cases import UNSYNCED
from programs import WORK, Process, RunError, kafka_class, sortie, wait_for
from wire import HOST

SETTINGS_OF_BOTH = {"log.retention.check.interval.ms": 3000, "group.initial.rebalance.delay.ms": 0}
KAFKA_SETTINGS = {
    "num.network.threads": 2,
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "replica.socket.receive.buffer.bytes": -1,
    "socket.listen.backlog.size": 4096,
    # Kafka also looks for deleted logs this often, so 0 would keep it awake. Every case waits this long for the last.
    "log.segment.delete.delay.ms": 100,
    "log.initial.task.delay.ms": 1000,
}
# A write that meets the last transaction's markers is tried again this often, and for this long. After Kafka's default
# of 100 ms it goes back to the client, which then waits far longer.
KAFKA_TRANSACTION_SETTINGS = {
    "add.partitions.to.txn.retry.backoff.ms": 20,
    "add.partitions.to.txn.retry.backoff.max.ms": 5000,
}
KAFKA_THREADS = {"num.io.threads": 2, "num.replica.fetchers": 1}
KAFKA_SYNCED_THREADS = {"num.io.threads": 16, "num.replica.fetchers": 4}
# The heap and the collector that Kafka's start script chooses.
KAFKA_JVM_OPTIONS = (
    "-Xmx1G",
    "-Xms1G",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
)


@dataclass(frozen=True)
class Node:
    id: int
    data: Path
    port: int
    peer_port: int
    http_port: int


@dataclass(frozen=True)
class Topic:
    name: str
    id: UUID
    partitions: int


class Cluster(ABC):
    """Runs inside its `with` block, and leaves neither processes nor files."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.replicas = min(size, 3)
        self.topics: dict[str, Topic] = {}
        self._deleted: list[Topic] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-", dir=WORK)))
            ports = _unused_ports(3 * self.size)
            self.nodes = [Node(n + 1, self.folder / f"node-{n + 1}", *ports[n :: self.size]) for n in range(self.size)]
            self.processes = [stack.enter_context(Process(f"node {n.id}", *self._prepare(n))) for n in self.nodes]
            wait_for("the cluster to form", self._has_formed, 120)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        os.sync()

    @property
    def brokers(self) -> str:
        return ",".join(f"{HOST}:{node.port}" for node in self.nodes)

    def cpu_seconds(self) -> float:
        return sum(process.cpu_seconds() for process in self.processes)

    def check_alive(self) -> None:
        for process in self.processes:
            if process.has_ended():
                raise RunError(f"{process.name} has stopped")

    def topic(self, name: str, partitions: int, config: Mapping[str, int], replicas: int | None = None) -> Topic:
        """Creates it if it is new, and returns once every partition is served."""
        if name not in self.topics:
            topic_id = admin.create_topic(self.nodes[0].port, name, partitions, replicas or self.replicas, config)
            self.topics[name] = Topic(name, topic_id, partitions)
        topic = self.topics[name]
        wait_for(f"the leaders of {name}", lambda: len(self.end_offsets(topic)) == partitions, 180)
        return topic

    def end_offsets(self, topic: Topic) -> dict[int, int]:
        answers = (admin.end_offsets(node.port, topic.name, topic.partitions) for node in self.nodes)
        return {partition: offset for answer in answers for partition, offset in answer.items()}

    def delete_topics(self, keep: str | None = None) -> None:
        self.check_alive()
        for name in [name for name in self.topics if name != keep]:
            admin.delete_topic(self.nodes[0].port, name)
            self._deleted.append(self.topics.pop(name))

    def clear(self, keep: str | None = None) -> None:
        """Deletes the topics and settles the disk, so that no case pays for the one before."""
        self.delete_topics(keep)
        wait_for("deleted topics to leave the disk", lambda: not any(map(self._folders, self._deleted)), 120)
        self._deleted.clear()
        os.sync()

    def drop_from_page_cache(self, topic: Topic) -> None:
        """Only what has been synced can be dropped."""
        files = [file for folder in self._folders(topic) for file in folder.iterdir()]
        if not files:
            raise RunError(f"found no files of {topic.name} to drop from the page cache")
        for file in files:
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _folders(self, topic: Topic) -> list[Path]:
        return [folder for node in self.nodes for folder in node.data.glob(self._folder_pattern(topic))]

    def _has_formed(self) -> bool:
        self.check_alive()
        try:
            return all(admin.count_brokers(node.port) == self.size for node in self.nodes)
        except RunError:
            return False

    @abstractmethod
    def _prepare(self, node: Node) -> list[str]:
        """Returns the command that runs the node."""

    @abstractmethod
    def _folder_pattern(self, topic: Topic) -> str:
        """Matches the folders of the topic's replicas, within a node's data."""


class Sortie(Cluster):
    def _prepare(self, node: Node) -> list[str]:
        flags: dict[str, object] = {
            "data-dir": node.data,
            "listen": f"{HOST}:{node.port}",
            "peer-listen": f"{HOST}:{node.peer_port}",
            "http-listen": f"{HOST}:{node.http_port}",
        }
        if self.size > 1:
            flags["peers"] = ",".join(f"{HOST}:{peer.peer_port}" for peer in self.nodes)
        flags |= {key.replace(".", "-"): value for key, value in SETTINGS_OF_BOTH.items()}
        return [sortie(), "serve", *(f"--{flag}={value}" for flag, value in flags.items())]

    def _folder_pattern(self, topic: Topic) -> str:
        return f"logs/{topic.id.hex}-*"


class Kafka(Cluster):
    """Each node is both a broker and a controller, as Sortie's are."""

    def resize_thread_pools(self, sizes: Mapping[str, int]) -> None:
        """Without a restart, which would lose the warm JVM. Kafka lets a pool at most double or halve at a time."""
        for key, wanted in sizes.items():
            size = admin.setting(self.nodes[0].port, admin.broker_resource(self.nodes[0].id), key)
            while size != wanted:
                size = min(wanted, size * 2) if wanted > size else max(wanted, size // 2)
                self._set(key, size)

    def configure_transaction_log(self, config: Mapping[str, int]) -> None:
        """Has it sync as a topic with these settings does."""
        ports = [node.port for node in self.nodes]
        wait_for("the log of transactions", lambda: all(map(admin.has_transaction_coordinator, ports)), 60)
        for key, value in {**UNSYNCED, **config}.items():
            self._set(key, value, admin.topic_resource("__transaction_state"))

    def _set(self, key: str, value: int, resource: bytes | None = None) -> None:
        """By default, on all brokers."""

        def is_applied(node: Node) -> bool:
            return admin.setting(node.port, resource or admin.broker_resource(node.id), key) == value

        admin.set_setting(self.nodes[0].port, resource or admin.broker_resource(), key, value)
        wait_for(f"{key} to become {value}", lambda: all(map(is_applied, self.nodes)), 30)

    def _prepare(self, node: Node) -> list[str]:
        settings = {
            "process.roles": "broker,controller",
            "node.id": node.id,
            "log.dirs": node.data,
            "listeners": f"PLAINTEXT://{HOST}:{node.port},CONTROLLER://{HOST}:{node.peer_port}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{peer.id}@{HOST}:{peer.peer_port}" for peer in self.nodes),
            "offsets.topic.replication.factor": self.replicas,
            "transaction.state.log.replication.factor": self.replicas,
            "min.insync.replicas": self.replicas // 2 + 1,
            "transaction.state.log.min.isr": self.replicas // 2 + 1,
            **SETTINGS_OF_BOTH,
            **KAFKA_SETTINGS,
            **KAFKA_TRANSACTION_SETTINGS,
            **KAFKA_THREADS,
        }
        file = node.data.with_suffix(".properties")
        file.write_text("\n".join(f"{key}={value}" for key, value in settings.items()))
        tool = kafka_class("kafka.tools.StorageTool", "-XX:TieredStopAtLevel=1")
        with Process("Kafka's format", *tool, "format", "--cluster-id", self.folder.name, "--config", file) as process:
            process.output(60)
        return [*kafka_class("kafka.Kafka", *KAFKA_JVM_OPTIONS), str(file)]

    def _folder_pattern(self, topic: Topic) -> str:
        return f"{topic.name}-[0-9]*"


def _unused_ports(count: int) -> list[int]:
    """Linux gives `bind` odd ports and `connect` even ones, so the first nodes' connections leave these alone."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]
