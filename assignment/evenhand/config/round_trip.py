"""Rewrites a config's files to state another config, keeping their comments, order and style."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase, CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark, YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, FoldedScalarString, LiteralScalarString
from ruamel.yaml.tokens import CommentToken

from evenhand.config.directory import SPLIT_KEYS, Directory, in_file
from evenhand.config.fields import canonical
from evenhand.config.loading import ConfigFile, load_document
from evenhand.config.yaml_reader import Document
from evenhand.config.yaml_writer import concise, dump
from evenhand.errors import FieldPath, InvalidConfig

SHARED_FILE = "shared.yaml"
_PASSES = 8
_ABSENT: Any = object()


def rewrite(texts: Mapping[str, str], wanted: ConfigFile, *, split: bool) -> dict[str, str]:
    """The files' new texts, by name. If the config is `split` over a directory, a new layer gets a file."""
    texts, new, full = dict(texts), _stated(wanted), wanted.config.model_dump(mode="json")
    # Editing an anchored value also changes its aliases, which the next pass then writes out.
    for _ in range(_PASSES):
        directory = Directory(texts)
        old = _stated(load_document(directory, checked=False))
        if canonical(old) == canonical(new):
            return texts
        homes = _homes(directory, new) if split else dict.fromkeys([*_parts(old), *_parts(new)], *texts)
        for name in dict.fromkeys(homes.values()):
            before, after = (_part(each, homes, name) for each in (old, new))
            if canonical(before) != canonical(after):
                with in_file(name):
                    texts[name] = _edit(texts[name], before, after, full) if name in texts else dump(after)
    raise InvalidConfig.of("its aliases keep the changes from being written. Write some of them out.")


def _stated(file: ConfigFile) -> dict[str, Any]:
    return ({"version": file.version} if file.version else {}) | concise(file.config)


def _parts(tree: Mapping[str, Any]) -> Iterator[FieldPath]:
    for key, value in tree.items():
        yield from ((key, name) for name in value) if key in SPLIT_KEYS else [(key,)]


def _homes(directory: Directory, new: Mapping[str, Any]) -> dict[FieldPath, str]:
    """A new metric joins the other metrics, and a new setting the other settings."""
    homes = dict(directory.files)
    settings = next((name for path, name in homes.items() if path[0] != "layers"), SHARED_FILE)
    metrics = next((name for path, name in homes.items() if path[0] == "metrics"), settings)
    for path in _parts(new):
        homes.setdefault(path, {"layers": f"{path[-1]}.yaml", "metrics": metrics}.get(str(path[0]), settings))
    return homes


def _part(tree: Mapping[str, Any], homes: Mapping[FieldPath, str], name: str) -> dict[str, Any]:
    part = {key: value for key, value in tree.items() if homes.get((key,)) == name}
    for key in SPLIT_KEYS:
        if members := {each: v for each, v in tree.get(key, {}).items() if homes.get((key, each)) == name}:
            part[key] = members
    return part


def _edit(text: str, old: dict[str, Any], new: dict[str, Any], full: dict[str, Any]) -> str:
    mark, newline = "\ufeff" * text.startswith("\ufeff"), "\r\n" if "\r\n" in text else "\n"
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n") + "\n"
    try:
        editor = _JsonEditor(text)
    except json.JSONDecodeError:
        editor = _YamlEditor(text)
    unchanged = editor.text()
    for key in SPLIT_KEYS:
        if key in editor.root:
            old, new = {key: {}} | old, {key: {}} | new
    editor.update(editor.root, old, new, full, ())
    edited = editor.text() if editor.root else "layers: {}\n"
    return mark + _with_original_lines(text, unchanged, edited).replace("\n", newline)


def _with_original_lines(original: str, unchanged: str, edited: str) -> str:
    """Dumping normalises spaces and line breaks. This undoes that in the lines that were not edited."""
    theirs, base, ours = (each.splitlines(keepends=True) for each in (original, unchanged, edited))
    kept = {
        start + step: moved + step
        for start, moved, size in SequenceMatcher(None, base, ours).get_matching_blocks()
        for step in range(size)
    }
    for kind, start, end, first, last in SequenceMatcher(None, base, theirs).get_opcodes():
        if kind == "equal":
            continue
        if end - start == last - first:
            for step in range(end - start):
                if start + step in kept:
                    ours[kept[start + step]] = theirs[first + step]
        elif start == end and start in kept:
            ours[kept[start]] = "".join(theirs[first:last]) + ours[kept[start]]
        elif start < end and all(line in kept for line in range(start, end)):
            for line in range(start, end):
                ours[kept[line]] = "".join(theirs[first:last]) * (line == start)
    # Where the file's indentation is uneven, its lines do not fit among the dumped ones.
    with suppress(InvalidConfig):
        if canonical(Document(restored := "".join(ours)).root) == canonical(Document(edited).root):
            return restored
    return edited


def _get(tree: Any, key: str | int) -> Any:
    if isinstance(tree, dict):
        return tree.get(key, _ABSENT)
    return tree[key] if isinstance(tree, list) and isinstance(key, int) else _ABSENT


class _JsonEditor:
    def __init__(self, text: str) -> None:
        self.root = json.loads(text)
        self._indent = (found := re.search(r"\n([ \t]+)\S", text)) and found[1]

    def text(self) -> str:
        return json.dumps(self.root, indent=self._indent, ensure_ascii=False) + "\n"

    def update(self, node: Any, old: Any, new: Any, full: Any, path: FieldPath) -> None:
        """Changes `node`, which states `old`, to state `new`. `full` is `new` with its default values."""
        keys: list[Any] = list(new | old if isinstance(new, dict) else range(len(new)))
        for key in keys:
            before, after, default = _get(old, key), _get(new, key), _get(full, key)
            if after is _ABSENT:
                # Keeping the line keeps its comment.
                if isinstance(default, str | int | float) and default != "":
                    self.put(node, key, default)
                else:
                    self.remove(node, key)
            elif before is not _ABSENT and canonical(before) == canonical(after):
                continue
            elif self._can_update(_get(node, key), before, after, (*path, key)):
                self.update(node[key], before, after, default, (*path, key))
            else:
                self.put(node, key, after)

    def _can_update(self, node: Any, old: Any, new: Any, path: FieldPath) -> bool:
        if all(isinstance(each, dict) and each for each in (node, old, new)):
            return old.keys() <= set(node) and self.owns(node, path, removing=not old.keys() <= new.keys())
        lists = all(isinstance(each, list) for each in (node, old, new))
        return lists and len(node) == len(old) == len(new) and self.owns(node, path, removing=False)

    def owns(self, node: Any, path: FieldPath, *, removing: bool) -> bool:
        return True

    def put(self, node: Any, key: str | int, value: Any) -> None:
        node[key] = value

    def remove(self, node: Any, key: str) -> None:
        del node[key]


class _Verbatim(VersionedResolver):
    """Reads unquoted scalars as text, so that 007, 0.10 and dates are written back as they were."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        plain = kind is ScalarNode and value not in ("", "<<")
        return super().resolve(kind, value, (False, False) if plain else implicit)


class _YamlEditor(_JsonEditor):
    def __init__(self, text: str) -> None:
        self._yaml = yaml = YAML()
        yaml.Resolver, yaml.preserve_quotes, yaml.width = _Verbatim, True, 2**30
        yaml.brace_single_entry_mapping_in_flow_sequence = True
        nested = re.search(r"^( *)[\w\"'].*: *(?:#.*)?\n(?: *(?:#.*)?\n)*\1( +)[\w\"']", text, re.MULTILINE)
        listed = re.search(r"^( *)[\w\"'].*: *(?:#.*)?\n(?: *(?:#.*)?\n)*\1( *)(- +)", text, re.MULTILINE)
        offset, dash = (len(listed[2]), len(listed[3])) if listed else (2, 2)
        yaml.indent(mapping=len(nested[2]) if nested else 2, sequence=offset + dash, offset=offset)
        # ruamel.yaml drops the comments that come before a `---`.
        self._head = found[0] if (found := re.match(r"(?: *(?:[#%].*)?\n)*--- *(?:#.*)?\n", text)) else ""
        try:
            self.root = yaml.load(text.removeprefix(self._head))
        except YAMLError as error:
            raise InvalidConfig.of(
                f"this YAML cannot be rewritten: {getattr(error, 'problem', '')}."
            ) from None
        self._first_seen: dict[int, FieldPath] = {}
        self._index(self.root, ())

    def text(self) -> str:
        self._yaml.dump(self.root, stream := io.StringIO())
        return self._head + stream.getvalue()

    def _index(self, node: Any, path: FieldPath) -> None:
        if isinstance(node, dict | list) and self._first_seen.setdefault(id(node), path) == path:
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                self._index(child, (*path, key))

    def owns(self, node: Any, path: FieldPath, *, removing: bool) -> bool:
        """An alias must be written out to be changed, and so must a map in a `<<` to lose a key."""
        return self._first_seen.get(id(node)) == path and not (removing and (node.merge or node.anchor.value))

    def put(self, node: Any, key: str | int, value: Any) -> None:
        ((written, fresh),) = self._yaml.load(dump({"key" if isinstance(key, int) else key: value})).items()
        replaced = _get(node, key)
        if isinstance(value, str) and (isinstance(replaced, DoubleQuotedScalarString) or "\n" in value):
            fresh = DoubleQuotedScalarString(value)
        if isinstance(fresh, CommentedBase) and isinstance(replaced, CommentedBase) and replaced and fresh:
            if _is_flow(replaced):
                fresh.fa.set_flow_style()
            elif _is_flow(fresh):
                fresh.fa.set_block_style()
        if isinstance(key, int) or key in _keys(node):
            following = _take_following(node, key)
            node[key] = fresh
        else:
            following = _take_following(node, _keys(node)[-1]) if _keys(node) else ""
            node[written] = fresh
        _add_following(node, key, following)

    def remove(self, node: Any, key: str) -> None:
        following, keys = _take_following(node, key), _keys(node)
        node.ca.items.pop(key, None)
        del node[key]
        if position := keys.index(key):
            _add_following(node, keys[position - 1], following)
        elif following:
            node.ca.comment = node.ca.comment or [None, None]
            node.ca.comment[1] = node.ca.comment[1] or []
            node.ca.comment[1].append(CommentToken(following, CommentMark(0)))


def _is_flow(node: Any) -> bool:
    return bool(node.fa.flow_style())


def _is_block(node: Any) -> bool:
    return isinstance(node, CommentedMap | CommentedSeq) and bool(_keys(node)) and not _is_flow(node)


def _keys(node: Any) -> list[Any]:
    return (
        [key for key, _ in node.non_merged_items()]
        if isinstance(node, CommentedMap)
        else list(range(len(node)))
    )


def _last_comments(node: Any, key: str | int) -> tuple[list[Any], int, bool]:
    """ruamel.yaml keeps the comments that follow an entry with its innermost last value.

    Returns their list and index there, and whether the first is on that value's own line.
    """
    if _is_block(value := node[key]) and not _is_flow(node):
        return _last_comments(value, _keys(value)[-1])
    inline = not isinstance(value, LiteralScalarString | FoldedScalarString)
    return node.ca.items.setdefault(key, [None] * 4), 2 if isinstance(node, dict) else 0, inline


def _take_following(node: Any, key: str | int) -> str:
    """Removes the blank lines and comments between an entry and the next, which they describe."""
    comments, index, inline = _last_comments(node, key)
    following = ""
    if _is_flow(node):
        return following
    # After a flow collection, they are at the end of a block that holds it.
    while _is_block(node := node[key]):
        following = "".join(" " * each.column + each.value for each in node.ca.end) + following
        node.ca.end, key = [], _keys(node)[-1]
    if token := comments[index]:
        own, _, rest = token.value.partition("\n") if inline else ("", "", " " * token.column + token.value)
        comments[index] = CommentToken(own + "\n", token.start_mark) if own else None
        following = rest + following
    return following


def _add_following(node: Any, key: str | int, following: str) -> None:
    if following:
        comments, index, inline = _last_comments(node, key)
        if token := comments[index]:
            token.value += following
        else:
            comments[index] = CommentToken("\n" * inline + following, CommentMark(0))
