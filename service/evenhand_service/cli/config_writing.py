"""Writes a pulled config to its file or directory."""

import stat
from pathlib import Path

from evenhand.config.loading import ConfigFile
from evenhand.config.round_trip import rewrite
from evenhand.config.yaml_writer import to_yaml
from evenhand.errors import InvalidInput
from evenhand_service.runtime.disk import write_atomically
from evenhand_service.state.config_sync.config_files import ConfigFiles


def write_config(path: Path, files: ConfigFiles | None, wanted: ConfigFile) -> list[Path]:
    """Returns the files that changed. Each is replaced whole, and only once every new text is known."""
    if files is None:
        write_atomically(path, to_yaml(wanted.config).encode())
        return [path]
    texts = rewrite(files.texts, wanted, split=files.split)
    if ConfigFiles(path).texts != files.texts:
        raise InvalidInput(f"{path} was edited meanwhile, and is left as it is. Pull again.")
    changed = {
        path / name if files.split else path: text
        for name, text in texts.items()
        if text != files.texts.get(name)
    }
    for file, text in changed.items():
        mode = stat.S_IMODE(file.stat().st_mode) if file.exists() else 0o644
        write_atomically(file.resolve(), text.encode(), mode=mode)
    return list(changed)
