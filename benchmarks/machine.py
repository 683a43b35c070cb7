"""Describes what a comparison ran on."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from cases import KAFKA_SYNCED, SORTIE_UNSYNCED
from clusters import KAFKA_JVM_OPTIONS, KAFKA_SETTINGS, KAFKA_SYNCED_THREADS, KAFKA_THREADS, SETTINGS_OF_BOTH
from programs import WORK, java, kafka_version, run, sortie


def describe() -> dict[str, str]:
    librdkafka = re.search(r"librdkafka [\d.]+", run("kcat", "-V"))
    versions = [
        run(sortie(), "--version").strip(),
        f"Kafka and its Java client {kafka_version()}",
        run(java(), "--version").splitlines()[0],
        librdkafka[0] if librdkafka else "librdkafka of unknown version",
    ]
    return {
        "Hardware": _hardware(),
        "Versions": "; ".join(versions),
        "Both brokers": _listed(SETTINGS_OF_BOTH),
        "Kafka": _listed(KAFKA_THREADS | KAFKA_SETTINGS),
        "Kafka's JVM": f"`{' '.join(KAFKA_JVM_OPTIONS)}`",
        KAFKA_SYNCED.title: _listed({**KAFKA_SYNCED.topic_config, **KAFKA_SYNCED_THREADS}),
        SORTIE_UNSYNCED.title: _listed(SORTIE_UNSYNCED.topic_config),
    }


def _hardware() -> str:
    cpus = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpus)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = run("df", "--output=fstype", WORK).split()[-1]
    cores = f"{len(os.sched_getaffinity(0))} {'virtual ' if 'hypervisor' in cpus else ''}cores"
    return f"{cores} of {model[1] if model else os.uname().machine}, {memory:.0f} GiB of memory, {filesystem}"


def _listed(settings: Mapping[str, int]) -> str:
    return ", ".join(f"`{key}={value}`" for key, value in settings.items())
