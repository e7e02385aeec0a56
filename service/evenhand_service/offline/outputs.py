"""Where labels are written. A command replaces only what it wrote itself, and can make again."""

import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from evenhand.errors import InvalidInput
from evenhand_analysis.offline.model import LabelSource
from evenhand_service.offline import trec
from evenhand_service.offline.trec import ByTopic, File
from evenhand_service.tables.reader import Files, expand


def output_path(output: File, inputs: Sequence[Files], is_own: Callable[[Path], bool]) -> Path:
    """Checks the path before the work is done, or any call is paid for."""
    path = Path(output)
    nearest = next(each for each in path.absolute().parents if each.exists()) if path.name else path
    if (path.exists() and not path.is_file()) or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvalidInput(f"{path} cannot be written. Give --output a file in a directory that can.")
    if not path.exists():
        return path
    if any(path.samefile(each) for files in inputs for each in expand(files)):
        raise InvalidInput(f"{path} is both an input and the output. Give another --output.")
    with suppress(InvalidInput):
        if not path.stat().st_size or is_own(path):
            return path
    raise InvalidInput(
        f"{path} exists, and is not this command's output, or has been edited since. Delete it, or give"
        " another --output."
    )


def qrels_path(output: File, inputs: Sequence[Files], source: LabelSource) -> Path:
    def is_own(path: Path) -> bool:
        qrels = trec.read_qrels(path)
        labels = qrels.labels
        return (
            labels is not None and labels.source == source and labels.detail.endswith(_checksum(qrels.grades))
        )

    trec.check_output(output)
    return output_path(output, inputs, is_own)


def write_labels(path: File, grades: ByTopic, source: LabelSource, detail: str) -> None:
    """The checksum tells `qrels_path` whether somebody has since corrected a grade, or added one."""
    trec.write_qrels(path, grades, source, f"{detail}; {_checksum(grades)}")


def _checksum(grades: ByTopic) -> str:
    """Neither the order of the lines nor their spacing changes it."""
    lines = (f"{topic} {name} {grade:.6f}" for topic, each in grades.items() for name, grade in each.items())
    return f"checksum {sum(zlib.crc32(line.encode()) for line in lines) % (1 << 32):08x}"
