"""A config with one of everything that decides what an exposure logs."""

DEFAULTS = {"model": "fallback", "only_ours": 1}
CONFIG = """
dimensions: [country, premium]
metrics:
  revenue: {sum: purchase}
holdout: {name: kept-back, traffic: 0.2, params: {model: old}}
layers:
  ranking:
    defaults: {model: gbdt, depth: 3, boost: 1, weights: {fresh: [1, 2]}}
    experiments:
      two-tower:
        traffic: 0.7
        arms: [{name: control}, {name: treatment, params: {model: tower, boost: 1.5, rerank: true}}]
        overrides: {qa-1: treatment, qa-2: control}
  layout:
    unit_type: device
    defaults: {columns: 2}
    experiments:
      grid:
        traffic: 1
        arms: [{name: narrow}, {name: wide, params: {columns: 4}}]
        targeting: {country: DE, build: {gte: 400}}
  search:
    defaults: {searcher: bm25}
    experiments:
      blend:
        kind: interleaving
        traffic: 0.8
        arms: [{name: sparse}, {name: dense, params: {searcher: vectors}}]
"""


def visit(number):
    """Requests of every form, for 150 users who each come several times."""
    user = ["qa-1", "Zoë", 77][number % 150] if number % 150 < 3 else f"u{number % 150}"
    forms = [
        {"unit": user},
        {"unit": user, "attributes": {"country": "DE", "email": "a@example.com"}},
        {
            "units": {"user": user, "device": f"d{number}"},
            "attributes": {"country": "DE", "build": 320 + number},
        },
        {"unit": user, "attributes": {"country": "é" * 80, "premium": True}, "layers": ["ranking"] * 2},
        {"units": {"device": number}, "attributes": {"country": "DE", "build": "500", "premium": 3.0}},
        {"unit": user, "layers": [], "id": f"r{number}"},
        {"unit": user, "units": {"session": "s"}, "layers": ["layout"], "attributes": {"country": None}},
    ]
    return forms[number % len(forms)]


def without(records, *fields):
    return [{key: value for key, value in record.items() if key not in fields} for record in records]
