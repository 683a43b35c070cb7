"""Admin requests. Kafka's own tools would cost the start of a JVM for each."""

from collections.abc import Mapping
from uuid import UUID

from wire import NULL, array, ask, pack, string, structs

LIST_OFFSETS, METADATA, FIND_COORDINATOR, CREATE_TOPICS, DELETE_TOPICS = 2, 3, 10, 19, 20
DESCRIBE_CONFIGS, CREATE_PARTITIONS, INCREMENTAL_ALTER_CONFIGS = 32, 37, 44
TIMEOUT = pack("i", 60_000)
FALSE = pack("?", False)
TOPIC_RESOURCE, BROKER_RESOURCE = pack("b", 2), pack("b", 4)
TRANSACTION_KEY = pack("b", 1)
# Kafka makes no more in one request.
MOST_NEW_PARTITIONS = 9_999


def count_brokers(port: int) -> int:
    return ask(port, METADATA, 12, structs([]) + FALSE + FALSE).count()


def create_topic(port: int, name: str, partitions: int, replicas: int, config: Mapping[str, int]) -> UUID:
    first = min(partitions, MOST_NEW_PARTITIONS)
    entries = structs(string(key) + string(str(value)) for key, value in config.items())
    topic = string(name) + pack("ih", first, replicas) + structs([]) + entries
    reply = ask(port, CREATE_TOPICS, 7, structs([topic]) + TIMEOUT + FALSE)
    reply.count(), reply.string()
    topic_id = UUID(bytes=reply.read(16))
    reply.check(f"create {name}")
    if first < partitions:
        grown = string(name) + pack("i", partitions) + NULL
        reply = ask(port, CREATE_PARTITIONS, 3, structs([grown]) + TIMEOUT + FALSE)
        reply.count(), reply.string()
        reply.check(f"add partitions to {name}")
    return topic_id


def delete_topic(port: int, name: str) -> None:
    reply = ask(port, DELETE_TOPICS, 5, array([string(name)]) + TIMEOUT)
    reply.count(), reply.string()
    reply.check(f"delete {name}")


def end_offsets(port: int, name: str, partitions: int) -> dict[int, int]:
    """For those of the partitions that this node leads."""
    latest = structs(pack("iiq", partition, -1, -1) for partition in range(partitions))
    reply = ask(port, LIST_OFFSETS, 6, pack("ib", -1, 0) + structs([string(name) + latest]))
    reply.count(), reply.string()
    answers = [reply.numbers("ihqqi") for _ in reply.structs()]
    return {partition: offset for partition, error, _, offset, _ in answers if not error}


def has_transaction_coordinator(port: int) -> bool:
    """Asking has Kafka create the topic of transactions."""
    return ask(port, FIND_COORDINATOR, 3, string("any") + TRANSACTION_KEY).numbers("h") == (0,)


def broker_resource(broker_id: int | None = None) -> bytes:
    """Without an id, all of them."""
    return BROKER_RESOURCE + string("" if broker_id is None else str(broker_id))


def topic_resource(name: str) -> bytes:
    return TOPIC_RESOURCE + string(name)


def set_setting(port: int, resource: bytes, key: str, value: int) -> None:
    change = string(key) + pack("b", 0) + string(str(value))
    reply = ask(port, INCREMENTAL_ALTER_CONFIGS, 1, structs([resource + structs([change])]) + FALSE)
    reply.count()
    reply.check(f"set {key}")


def setting(port: int, resource: bytes, key: str) -> int:
    reply = ask(port, DESCRIBE_CONFIGS, 4, structs([resource + array([string(key)])]) + FALSE + FALSE)
    reply.count()
    reply.check(f"read {key}")
    reply.numbers("b"), reply.string(), reply.count(), reply.string()
    return int(reply.string())
