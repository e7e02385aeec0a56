"""Where the config's history names an erased unit."""

from evenhand.config.loading import load_config
from evenhand.versions import edits
from evenhand_service.history.config_mentions import ConfigMentions
from evenhand_service.state.erasures import ErasureRequest

NAMING = """
exclude_units: [bot]
layers:
  ranking:
    experiments:
      x:
        traffic: 1
        arms: [{name: a}, {name: b}]
        overrides: {qa: a}
        targeting: {account: [7, vip], user: {not_in: [banned]}, plan: solo, premium: true}
"""


def test_overrides_exclusions_and_targeting_are_found_even_after_they_were_removed():
    mentions, version = ConfigMentions(), None
    for text in ("layers: {}", NAMING, "layers: {}"):
        mentions.add([version := edits.apply(version, load_config(text), author="a", now_ms=0)])
    units = ["nobody", "qa", "bot", "7", "banned", "solo", "True"]

    def found(unit_type):
        request = ErasureRequest.of(unit_type, units, None, 0)
        return {units[each.index]: (each.field, each.version) for each in mentions.of(request)}

    x = "layers.ranking.experiments.x"
    of_any_type = {"bot": ("exclude_units", 2), "7": (f"{x}.targeting.account", 2)}
    of_any_type |= {"banned": (f"{x}.targeting.user", 2), "solo": (f"{x}.targeting.plan", 2)}
    assert found("device") == of_any_type
    assert found("user") == of_any_type | {"qa": (f"{x}.overrides", 2)}
