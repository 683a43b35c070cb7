"""Finds the programs that a comparison needs, and runs them so that none hangs, fills the disk or is left behind."""

import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Self
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
POM = ROOT / "benchmarks/pom.xml"
GO_MODULE = ROOT / "benchmarks/go"
# Not the system's temporary folder, which may be in memory.
WORK = ROOT / "target/benchmarks"
LEAST_FREE_BYTES = 4 * 10**9


class RunError(Exception):
    """Why something could not be measured, in words for the user."""


def sortie() -> str:
    return os.environ.get("SORTIE", str(ROOT / "target/release/sortie"))


def java() -> str:
    home = os.environ.get("JAVA_HOME")
    return f"{home}/bin/java" if home else "java"


def kafka_version() -> str:
    return ElementTree.parse(POM).findtext("{*}properties/{*}kafka.version", "")


@functools.cache
def kafka_jars() -> Path:
    """The folder of Kafka's jars, which Maven fills the first time."""
    jars = WORK / f"kafka-{kafka_version()}"
    complete = jars / "complete"
    if not complete.exists():
        run("mvn", "-q", "-B", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={jars}", seconds=900)
        complete.touch()
    return jars


def kafka_class(name: str, *jvm_options: str) -> list[str]:
    """The command that runs one of Kafka's classes, to which its arguments can be added."""
    logging = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    return [java(), "--enable-native-access=ALL-UNNAMED", logging, *jvm_options, "-cp", f"{kafka_jars()}/*", name]


def java_program(name: str) -> list[str]:
    """The command that compiles and runs a file of `java/`."""
    return kafka_class(str(ROOT / f"benchmarks/java/{name}.java"), "-Xms1G", "-Xmx1G", "-XX:+UseParallelGC")


@functools.cache
def go_program() -> Path:
    program = WORK / "franz-go"
    run("go", "-C", GO_MODULE, "build", "-buildvcs=false", "-o", program, seconds=900)
    return program


def franz_go_version() -> str:
    return (GO_MODULE / "go.mod").read_text().partition("/franz-go v")[2].split()[0]


def wait_for(what: str, is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            raise RunError(f"waited {seconds:.0f} s for {what}")
        if shutil.disk_usage(WORK).free < LEAST_FREE_BYTES:
            raise RunError(f"the disk is nearly full, while waiting for {what}")
        time.sleep(0.05)


class Process:
    """A child whose output is kept in files. Leaving its `with` block kills it."""

    def __init__(self, name: str, *command: object) -> None:
        self.name = name
        self._stdout = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._stderr = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        words = [str(word) for word in command]
        try:
            self._child = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=self._stdout, stderr=self._stderr)
        except OSError as error:
            raise RunError(f"cannot run {words[0]}: {error.strerror}") from error
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._child.wait()
        self._stdout.close()
        self._stderr.close()

    def has_ended(self) -> bool:
        """Raises if it ended badly."""
        status = self._child.poll()
        if status:
            raise RunError(f"{self.name} ended with status {status}: {self._last_words()}")
        return status is not None

    def output(self, seconds: float) -> str:
        """Waits for a good end, and returns the standard output."""
        wait_for(f"{self.name} to end", self.has_ended, seconds)
        return _text(self._stdout)

    def lines(self) -> list[str]:
        """The whole lines of its standard output so far."""
        return _text(self._stdout).split("\n")[:-1]

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        user, system = fields[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def _last_words(self) -> str:
        lines = (_text(self._stderr) or _text(self._stdout)).splitlines()
        said = [line for line in lines if line.strip() and not line.startswith("\t")]  # Not Java's stack frames.
        return "".join(c if c.isprintable() else " " for c in " / ".join(said[-3:]))[-400:]


def run(*command: object, seconds: float = 60) -> str:
    with Process(Path(str(command[0])).name, *command) as process:
        return process.output(seconds)


def _text(file: IO[bytes]) -> str:
    """Leaves the file's position alone, since the child writes there."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
