"""Small integer codes for the names in records, bounded however many names clients invent."""

from collections.abc import Sequence

import mmh3
import numpy as np

from evenhand_analysis.aggregates.arrays import Ints

LISTED_TYPES = 200


def unit_type_bits(codes: Ints) -> Ints:
    """For sets of unit types. Past 32 of them, some share a bit."""
    return np.left_shift(1, codes.astype(np.int64) % 32)


class Codes:
    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = list(names)
        self.codes = {name: code for code, name in enumerate(names)}
        self._ranks = np.zeros(0, dtype=np.int64)

    def code(self, name: str) -> int:
        if name not in self.codes:
            self.codes[name] = len(self.names)
            self.names.append(name)
        return self.codes[name]

    def code_or_hash(self, name: str) -> int:
        """Past the listed names the code is a hash: still fit for comparing, but with no name kept."""
        if name in self.codes or len(self.names) < LISTED_TYPES:
            return self.code(name)
        return mmh3.hash(name, signed=False) >> 2 | 1 << 30

    @property
    def ranks(self) -> Ints:
        """Each code's place in the order of names, which unlike the code does not depend on arrival order."""
        if len(self._ranks) != len(self.names):
            self._ranks = np.argsort(sorted(range(len(self.names)), key=self.names.__getitem__))
        return self._ranks


class Vocabulary:
    def __init__(self) -> None:
        self.types = Codes(["exposure", "latency"])
        self.unit_types = Codes()
        self.labels = Codes()
        """`experiment:phase:arm`."""
        self._phases = Codes()
        self._phase_of_label = np.zeros(0, dtype=np.int64)

    def type_code(self, name: str) -> int:
        return self.types.code_or_hash(name)

    def unit_type_code(self, name: str) -> int:
        return self.unit_types.code_or_hash(name)

    def linked_label_code(self, label: str) -> int:
        return self.labels.code(f"linked {label}")

    @property
    def phase_of_label(self) -> Ints:
        if unseen := self.labels.names[len(self._phase_of_label) :]:
            phases = [self._phases.code(label.rpartition(":")[0]) for label in unseen]
            self._phase_of_label = np.append(self._phase_of_label, phases)
        return self._phase_of_label
