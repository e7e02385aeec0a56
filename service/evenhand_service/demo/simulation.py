"""Simulated users who differ in activity and click rate, and each ranking model's true effect on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

USERS = 40_000
_COUNTRIES = ("US", "US", "DE", "JP", "BR")


class Effect(NamedTuple):
    clicks: float = 0.0
    latency: float = 0.0


MODELS = {"gbdt": Effect(), "two-tower": Effect(0.10, 0.02), "clickbait": Effect(0.20, 0.40)}
TRUTH = {"two-tower": MODELS["two-tower"], "clickbait": MODELS["clickbait"], "large-thumbnails": Effect()}


@dataclass(frozen=True)
class Visits:
    """Requests to the recommender. Their randomness is drawn first, so only the arm changes an outcome."""

    users: list[int]
    click_threshold: list[float]
    """The visit ends in a click if 1 plus the model's click effect exceeds this."""
    latency_ms: list[float]

    def __len__(self) -> int:
        return len(self.users)

    def batches(self, size: int) -> Iterator["Visits"]:
        for start in range(0, len(self), size):
            part = slice(start, start + size)
            yield Visits(self.users[part], self.click_threshold[part], self.latency_ms[part])

    def requests(self) -> list[dict[str, Any]]:
        return [
            {"unit": f"user-{user}", "attributes": {"country": _COUNTRIES[user % len(_COUNTRIES)]}}
            for user in self.users
        ]

    def outcomes(self, models: Sequence[str]) -> list[dict[str, Any]]:
        events: list[dict[str, Any]] = []
        for user, click_threshold, latency_ms, model in zip(
            self.users, self.click_threshold, self.latency_ms, models, strict=True
        ):
            unit, effect = f"user-{user}", MODELS[model]
            events.append({"type": "latency", "unit": unit, "value": latency_ms * (1 + effect.latency)})
            if click_threshold < 1 + effect.clicks:
                events.append({"type": "click", "unit": unit})
        return events


def two_periods(seed: int = 1) -> tuple[Visits, Visits]:
    """The same users' visits before the experiments, and during them."""
    rng = np.random.default_rng(seed)
    activity = rng.lognormal(0, 0.8, USERS)
    click_rate = rng.beta(1.5, 7, USERS)
    distance = rng.lognormal(0, 0.2, USERS)

    def period(count: int) -> Visits:
        users = rng.choice(USERS, count, p=activity / activity.sum())
        latency_ms = distance[users] * rng.lognormal(np.log(40), 0.3, count)
        return Visits(users.tolist(), (rng.random(count) / click_rate[users]).tolist(), latency_ms.tolist())

    return period(150_000), period(200_000)
