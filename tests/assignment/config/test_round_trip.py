"""Rewriting a file changes the lines that must change, and no others."""

import json

import pytest

from evenhand.config.directory import Directory
from evenhand.config.loading import ConfigFile, from_tree, load_config, load_document
from evenhand.config.round_trip import rewrite
from evenhand.errors import InvalidConfig

TEXT = """\
# Ask the platform team.
---
metrics:   # ctr is built in
  revenue: { sum: purchase, cap: 500 }

layers:
  ranking:
    defaults: {model: old, since: 2027-01-02, mode: no}  # served to the rest
    experiments:
      # The big bet.
      tower:
        hypothesis: Two towers find items
          that people click more.
        traffic: 0.10   # start small
        arms:
          - { name: control }
          - name: 'treatment'  # the new one
            params: {model: new}
        overrides: {007: treatment}
        description: |
          # Not a comment.

      # Next quarter.
      later:
        status: draft  # not yet
        traffic: .2
        arms: [{name: a}, {name: b}]

  # Owned by design.
  layout:
    defaults:
      columns: 2
# The end.
"""
NEW = {"traffic": 0.1, "arms": [{"name": "x"}, {"name": "y"}]}
TOWER, LATER = (f"layers.ranking.experiments.{name}" for name in ("tower", "later"))


def changed(config, changes):
    tree = config.model_dump()
    for path, value in changes.items():
        *parents, key = path.split(".")
        node = tree
        for parent in parents:
            node = node[int(parent) if parent.isdigit() else parent]
        node.pop(key) if value is ... else node.update({key: value})
    return ConfigFile(from_tree(tree))


def rewritten(text, changes):
    wanted = changed(load_config(text), changes)
    result = rewrite({"f": text}, wanted, split=False)["f"]
    assert load_config(result) == wanted.config
    return result


@pytest.mark.parametrize(
    ("changes", "old", "new"),
    [
        ({}, "", ""),
        ({f"{TOWER}.traffic": 0.25}, "0.10 ", "0.25 "),
        (
            {"layers.ranking.defaults.model": "1e3"},
            "old, since: 2027-01-02, mode: no}",
            "'1e3', since: 2027-01-02, mode: no}",
        ),
        ({f"{TOWER}.arms.1.params.model": "newer"}, "{model: new}", "{model: newer}"),
        ({f"{TOWER}.status": "stopped"}, "a comment.\n", "a comment.\n        status: stopped\n"),
        ({f"{LATER}.status": "running"}, "draft  #", "running #"),
        ({f"{LATER}.conclusion": "a: b\n# c"}, "b}]\n", 'b}]\n        conclusion: "a: b\\n# c"\n'),
        ({f"{LATER}.tags": ["007"]}, "b}]\n", "b}]\n        tags: ['007']\n"),
        ({"layers.layout.defaults.rows": 3}, "columns: 2\n", "columns: 2\n      rows: 3\n"),
        ({"metrics.buys": {"count": "buy"}}, "500 }\n", "500 }\n  buys: {count: buy}\n"),
        ({f"{TOWER}.description": ""}, "        description: |\n          # Not a comment.\n", ""),
        (
            {"layers.ranking.experiments.new": NEW},
            "b}]\n",
            "b}]\n      new:\n        traffic: 0.1\n"
            "        arms:\n          - {name: x}\n          - {name: y}\n",
        ),
    ],
)
def test_only_the_edited_lines_change(changes, old, new):
    def spaced(text):
        return text.replace("}  #", "} #").replace("g  #", "g #")

    assert spaced(rewritten(TEXT, changes)) == spaced(TEXT.replace(old, new))


def test_deleting_keeps_the_comments_of_what_follows():
    assert "# Next quarter.\n      later:" in rewritten(TEXT, {TOWER: ...})
    assert "\n\n  # Owned by design.\n  layout:" in rewritten(TEXT, {LATER: ...})
    assert "# Owned by design." in rewritten(TEXT, {TOWER: ..., LATER: ...})


def test_line_ends_a_byte_order_mark_wide_indentation_and_json_are_kept():
    change = {f"{TOWER}.traffic": 0.25}
    windows = "\ufeff" + TEXT.replace("\n", "\r\n")
    assert rewritten(windows, change) == windows.replace("0.10", "0.25")
    wide = "layers:\n    a:\n        defaults:\n            x: 1\n"
    assert rewritten(wide, {"layers.a.defaults.y": 2}) == wide + "            y: 2\n"
    text = json.dumps({"layers": {"ranking": {"experiments": {"tower": NEW}}}}, indent=4) + "\n"
    assert rewritten(text, change) == text.replace("0.1", "0.25")


ALIASED = """\
layers:
  ranking:
    experiments:
      tower: &base
        traffic: 0.1
        tags: [shared]
        arms: &arms [{name: a}, {name: b}]
      later:
        <<: *base
        mde: 0.1  # kept
      twin: *base
      other: {traffic: 0.1, arms: *arms}
"""


@pytest.mark.parametrize("name", ["tower", "later", "twin", "other"])
@pytest.mark.parametrize("change", [(".traffic", 0.2), (".arms.1.name", "c"), (".tags", []), ("", ...)])
def test_a_change_to_one_use_of_an_anchor_leaves_the_others(name, change):
    rewritten(ALIASED, {f"layers.ranking.experiments.{name}{change[0]}": change[1]})


def test_a_directory_gets_each_change_in_the_file_that_has_it():
    texts = {
        "a.yaml": "layers:\n  a: {defaults: {x: 1}} # ours\n",
        "m.yml": "metrics:\n  m: {count: e}\n",
        "z.yaml": "layers: { z: {} }\n",
    }
    config = load_document(Directory(texts)).config
    changes = {"layers.a.defaults.x": 2, "layers.b": {}, "metrics.n": {"any": "e"}, "retention": "9d"}
    assert rewrite(texts, changed(config, changes), split=True) == texts | {
        "a.yaml": texts["a.yaml"].replace("1", "2"),
        "m.yml": texts["m.yml"] + "  n: {any: e}\nretention: 9d\n",
        "b.yaml": "layers:\n  b: {}\n",
    }


@pytest.mark.parametrize(
    ("second", "error"),
    [
        ("\nlayers:\n  a: {}", 'b.yaml, line 3: layers.a: "a" is already defined at a.yaml:2. '),
        ("dimensions: [y]", 'b.yaml, line 1: dimensions: "dimensions" is already defined at a.yaml:3. '),
        ("layers:\n  b:\n    default: {}", "b.yaml, line 3: layers.b.default: "),
        (
            "layers:\n  b:\n    defaults: {x: 2}",
            'b.yaml, line 3: layers.b.defaults.x: "x" belongs to layer a',
        ),
        ("layers: [", "b.yaml, line 2: this is not YAML"),
        ("layers:", "b.yaml, line 1: layers: null is not a map"),
        ("- a", "b.yaml, line 1: this file is not a map"),
        ("# nothing", "b.yaml: this file is empty"),
    ],
)
def test_a_directorys_errors_name_the_file_and_line(second, error):
    with pytest.raises(InvalidConfig) as raised:
        load_document(
            Directory({"a.yaml": "layers:\n  a: {defaults: {x: 1}}\ndimensions: [x]", "b.yaml": second})
        )
    assert str(raised.value).startswith(error)
