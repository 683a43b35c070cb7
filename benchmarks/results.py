"""The figures of a comparison, and the file that keeps them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from cases import RECORDS, Case, Contender, Metric, Pairing

Figures = dict[str, float]
Outcome = Figures | str  # A string says why there are no figures.

LEAST_SHARE_OF_RATE = 0.9


@dataclass
class Results:
    setup: dict[str, str] = field(default_factory=dict)
    cases: dict[str, dict[str, Outcome]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n")
        draft.replace(path)

    def add(self, case: Case, contender: Contender, outcome: Outcome) -> None:
        """Keeps only the figures that count for the case, to five digits."""
        if not isinstance(outcome, str):
            metrics = (*case.metrics, RECORDS) if case.rate else case.metrics
            outcome = {metric.key: float(f"{outcome[metric.key]:.5g}") for metric in metrics}
        self.cases.setdefault(case.id, {})[contender.name] = outcome

    def failure(self, case: Case, contender: Contender) -> str | None:
        outcome = self.cases.get(case.id, {}).get(contender.name)
        return outcome if isinstance(outcome, str) else None

    def figure(self, case: Case, contender: Contender, metric: Metric) -> float | None:
        outcome = self.cases.get(case.id, {}).get(contender.name)
        return outcome.get(metric.key) if isinstance(outcome, dict) else None

    def shortfall(self, case: Case, contender: Contender) -> str:
        """Words to follow the figures of a paced case that did not keep to its rate, and otherwise none."""
        reached = self.figure(case, contender, RECORDS)
        if not case.rate or reached is None or reached >= LEAST_SHARE_OF_RATE * case.rate:
            return ""
        return f", at only {int(100 * reached / case.rate)}% of the rate"

    def ratio(self, case: Case, pairing: Pairing, metric: Metric) -> float | None:
        ours, theirs = self.figure(case, pairing.ours, metric), self.figure(case, pairing.theirs, metric)
        return ours / theirs if ours is not None and theirs else None

    def is_lost(self, case: Case, pairing: Pairing, metric: Metric) -> bool:
        """Figures within half a percent are a tie, as their ratio is printed as 1.00."""
        ours, theirs = self.figure(case, pairing.ours, metric), self.figure(case, pairing.theirs, metric)
        if ours is None or theirs is None:
            return False
        return ours < 0.995 * theirs if metric.more_is_better else ours > 1.005 * theirs


def number(value: float | None) -> str:
    """About three digits, and never an exponent."""
    if value is None:
        return "-"
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 0.1 else 3
    return f"{value:,.{decimals}f}"
