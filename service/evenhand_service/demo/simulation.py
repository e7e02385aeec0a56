"""Simulated users who differ in activity and click rate, and each ranking model's true effect on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from evenhand.durations import DAY_MS

USERS = 40_000
_COUNTRIES = ("US", "US", "DE", "JP", "BR")
_SURFACES = ("home", "search")


class Effect(NamedTuple):
    clicks: float = 0.0
    latency: float = 0.0
    top: float = 0.4
    """The chance that a click is on the first result, and else on the next, and so on."""


MODELS = {"gbdt": Effect(), "two-tower": Effect(0.10, 0.02, top=0.5), "clickbait": Effect(0.20, 0.40)}
TRUTH = {"two-tower": MODELS["two-tower"], "clickbait": MODELS["clickbait"], "large-thumbnails": Effect()}
FADING, FIRST_DAY, LATER_DAYS = "confetti", 0.40, -0.08
"""An experiment of the last six days, with its effect on clicks in a user's first day and after it."""


@dataclass(frozen=True)
class Visits:
    """Requests to the recommender. Their randomness is drawn first, so only the arm changes an outcome."""

    users: list[int]
    click_threshold: list[float]
    """The visit ends in a click if 1 plus the model's click effect exceeds this."""
    latency_ms: list[float]
    numbers: list[int]
    depth: list[float]
    """Uniform from 0 to 1. The larger, the further down the list a click is."""

    def __len__(self) -> int:
        return len(self.users)

    def batches(self, size: int) -> Iterator["Visits"]:
        for start in range(0, len(self), size):
            part = slice(start, start + size)
            yield Visits(*(column[part] for column in vars(self).values()))

    def requests(self) -> list[dict[str, Any]]:
        return [
            {
                "unit": f"user-{user}",
                "attributes": {"country": _COUNTRIES[user % len(_COUNTRIES)]},
                "properties": {"surface": _SURFACES[number % 2]},
            }
            for user, number in zip(self.users, self.numbers, strict=True)
        ]

    def outcomes(self, models: Sequence[str]) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        for user, threshold, latency_ms, number, depth, model in zip(
            self.users, self.click_threshold, self.latency_ms, self.numbers, self.depth, models, strict=True
        ):
            unit, effect = f"user-{user}", MODELS[model]
            events.append({"type": "latency", "unit": unit, "value": latency_ms * (1 + effect.latency)})
            if threshold < 1 + effect.clicks:
                position = 1 + int(math.log1p(-depth) / math.log1p(-effect.top))
                properties = {"surface": _SURFACES[number % 2], "position": position}
                events.append(
                    {"type": "click", "unit": unit, "request": f"r{number}", "properties": properties}
                )
        return events


def two_periods(seed: int = 1) -> tuple[Visits, Visits]:
    """The same users' visits before the experiments, and during them."""
    rng, depths = np.random.default_rng(seed), np.random.default_rng(seed + 1)
    activity = rng.lognormal(0, 0.8, USERS)
    click_rate = rng.beta(1.5, 7, USERS)
    distance = rng.lognormal(0, 0.2, USERS)

    def period(count: int) -> Visits:
        users = rng.choice(USERS, count, p=activity / activity.sum())
        latency_ms = distance[users] * rng.lognormal(np.log(40), 0.3, count)
        thresholds, depth = rng.random(count) / click_rate[users], depths.random(count)
        return Visits(
            users.tolist(), thresholds.tolist(), latency_ms.tolist(), list(range(count)), depth.tolist()
        )

    return period(150_000), period(200_000)


def fading_events(now_ms: int, viewers: int = 8_000, seed: int = 1) -> Iterator[dict[str, Any]]:
    """The exposures and clicks of `FADING`, whose users browse most on their first day."""
    rng = np.random.default_rng(seed)
    for viewer in range(viewers):
        unit, arm, age_days = f"viewer-{viewer}", ("control", FADING)[rng.integers(2)], rng.uniform(0.1, 6)
        days = [0, *rng.uniform(0, 0.1, 2), *rng.uniform(0, age_days, rng.poisson(age_days))]
        click_rate = rng.beta(5, 15)
        for day in days:
            time_ms = now_ms - round((age_days - day) * DAY_MS)
            yield {"type": "exposure", "unit": unit, "time": time_ms, "arms": [f"{FADING}:1:{arm}"]}
            effect = 0 if arm == "control" else FIRST_DAY if day < 1 else LATER_DAYS
            if rng.random() < click_rate * (1 + effect):
                yield {"type": "click", "unit": unit, "time": time_ms}
