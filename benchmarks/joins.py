"""Times how soon a new member of a large group on the consumer protocol is reading.

The program takes the brokers, the topic, its partitions, the members and the joins. For each join it prints the
nanoseconds from `subscribe` to the first record. It fails if a partition ever has two owners.
"""

import statistics

from cases import FIRST_RECORD, FIRST_RECORD_MAX, Case, Contender, Joins
from clusters import Cluster
from programs import Process, java_program
from results import Figures


def measure(cluster: Cluster, contender: Contender, case: Case, load: Joins) -> Figures:
    topic = cluster.topic(f"{case.group}.{case.name}.{contender.name}", load.partitions, contender.topic_config)
    arguments = cluster.brokers, topic.name, load.partitions, load.members, load.joins
    with Process("the members", *java_program("Joins"), *arguments) as members:
        times = [int(line) / 1e6 for line in members.output(180 + 30 * load.joins).splitlines()]
    return {FIRST_RECORD.key: statistics.median(times), FIRST_RECORD_MAX.key: max(times)}
