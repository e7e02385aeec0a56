"""OpenAPI links: which part of each reply can go into which next request."""

from typing import Any

Link = dict[str, Any]

_SUCCESSES = ("200", "201", "202")
_BODY = "$response.body"


def _given(**parameters: str) -> Link:
    return {"parameters": {name: f"{_BODY}#/{pointer}" for name, pointer in parameters.items()}}


_SAME_CONFIG: Link = {"requestBody": _BODY}
_NEW_VERSION = {
    "get_version": _given(version="version"),
    "roll_back": {"requestBody": {"version": f"{_BODY}#/version"}},
    "get_experiments": {},
}
_CONTROL_ARM = _given(name="experiment") | {"requestBody": {"arm": f"{_BODY}#/control"}}
_UNCHANGED = {"parameters": {"if-none-match": "$response.header.etag"}}

_LINKS: dict[str, dict[str, Link]] = {
    "assign": {"events": {"requestBody": {"events": [{"type": "click", "unit": "$request.body#/unit"}]}}},
    "evaluate_flags": {"evaluate_flag": _given(key="flags/0/key") | {"requestBody": "$request.body"}},
    "get_snapshot": {"get_snapshot": _UNCHANGED},
    "get_weights": {"get_weights": _UNCHANGED},
    "get_config": dict.fromkeys(("plan_config", "pull_config", "apply_config"), _SAME_CONFIG),
    "list_versions": {
        "get_version": _given(version="versions/0/version"),
        "roll_back": {"requestBody": {"version": f"{_BODY}#/versions/0/version"}},
    },
    "get_version": dict.fromkeys(("plan_config", "apply_config"), _SAME_CONFIG),
    **dict.fromkeys(("apply_config", "roll_back", "halt", "ship"), _NEW_VERSION),
    "get_experiments": dict.fromkeys(
        ("get_results", "halt", "pause_ramp"), _given(name="experiments/0/experiment")
    ),
    "get_results": {"plan_ship": _CONTROL_ARM, "ship": _CONTROL_ARM, "halt": _given(name="experiment")},
    "pause_ramp": {"resume_ramp": {"parameters": {"name": "$request.path.name"}}},
    "create_token": {"revoke_token": _given(name="name")},
    "list_tokens": {"revoke_token": _given(name="tokens/0/name")},
    "get_audit_log": {"get_audit_log": _given(before="next")},
    "erase": {"get_erasure": _given(id="id")},
}
"""By the operation that replies, and then by the one that follows."""


def add_links(operation: dict[str, Any]) -> None:
    following = _LINKS.get(operation["operationId"], {})
    for status, response in operation["responses"].items():
        if following and status in _SUCCESSES:
            response["links"] = {name: {"operationId": name, **link} for name, link in following.items()}
