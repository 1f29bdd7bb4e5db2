"""Picks a few series from a page in Prometheus's text format."""

import re
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from serving.node.capacity.readers.base import MAX_COUNT

# Parsing blocks the node agent, so a page with more of the wanted lines, or a longer one, is not read.
MAX_LINES = 2048
MAX_LINE_BYTES = 8192
# The ranks of one engine each report the whole engine's figure.
RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")


def series_named(prefix: str, *names: str) -> re.Pattern[bytes]:
    """Some exporters turn the colon after the prefix into an underscore."""
    return re.compile(rf"\n{prefix}[:_]({'|'.join(names)})([{{ ].{{1,{MAX_LINE_BYTES}}})(?=\n)".encode())


class MetricsPage:
    """The wanted series of one model, by their names without the prefix."""

    def __init__(self, page: bytes | None, wanted: re.Pattern[bytes], model: str) -> None:
        lines = list(islice(wanted.finditer(b"\n%b\n" % (page or b"")), MAX_LINES + 1))
        samples: list[Sample] = []
        for line in lines if len(lines) <= MAX_LINES else ():
            with suppress(ValueError, IndexError, OverflowError):
                for family in text_string_to_metric_families((line[1] + line[2]).decode()):
                    samples += family.samples
        # One model's series are taken under any name: a LoRA adapter or an alias has its base model's.
        several = len({each.labels.get("model_name") for each in samples} - {None}) > 1
        self._samples: dict[str, list[Sample]] = defaultdict(list)
        for each in samples:
            # SGLang repeats its totals for each priority.
            if not each.labels.get("priority") and (not several or each.labels.get("model_name") == model):
                self._samples[each.name].append(each)

    def __contains__(self, name: str) -> bool:
        return name in self._samples

    def labels(self, name: str) -> list[dict[str, str]]:
        return [each.labels for each in self._samples.get(name, ())]

    def total(self, *names: str) -> int | None:
        """The sum over the engines behind the port."""
        values = self._values(names)
        return round(sum(values)) if values else None

    def share(self, *names: str) -> float | None:
        """The mean over the engines behind the port, whose caches have one size."""
        values = self._values(names)
        return fmean(values) if values and max(values) <= 1 else None

    def _values(self, names: tuple[str, ...]) -> list[float]:
        """Reads the first of the names that the page has. One bad value makes the whole figure unknown."""
        by_engine: dict[frozenset[tuple[str, str]], float] = {}
        for each in next((self._samples[name] for name in names if name in self), []):
            if not 0 <= each.value <= MAX_COUNT:
                return []
            engine = frozenset(label for label in each.labels.items() if label[0] not in RANK_LABELS)
            by_engine[engine] = max(each.value, by_engine.get(engine, 0))
        return list(by_engine.values())
