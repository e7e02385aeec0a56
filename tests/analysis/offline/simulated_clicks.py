"""Searches whose true relevance and position bias are known."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from evenhand.interleaving import merge
from evenhand_analysis.offline.click_counts import ClickCounts

SHOWN = 10
CURVE = 1 / np.arange(1, SHOWN + 1)


@dataclass
class World:
    """Queries by Zipf's law, some clicked more than others, and rankers that sort by quality plus noise."""

    rng: np.random.Generator
    quality: np.ndarray
    attractiveness: np.ndarray
    popularity: np.ndarray

    @classmethod
    def seeded(cls, seed, queries=300, items=20, skew=1.0):
        rng = np.random.default_rng(seed)
        quality = rng.normal(size=(queries, items))
        # Even a useless item is clicked by mistake.
        attractiveness = (0.03 + 0.8 / (1 + np.exp(1.5 - 1.5 * quality))) * rng.uniform(0.4, 1, (queries, 1))
        popularity = 1 / np.arange(1, queries + 1) ** skew
        return cls(rng, quality, attractiveness, popularity / popularity.sum())

    def scores(self, noise):
        return self.quality + self.rng.normal(0, noise, self.quality.shape)

    def ranker(self, noise):
        return top(self.scores(noise))

    def counts(self, rankers, shares, searches, curve=CURVE, block=0, boost=1):
        """Rows of query, item, block, ranker, position, impressions and clicks."""
        parts = []
        for number, (ranking, share) in enumerate(zip(rankers, shares, strict=True)):
            query, place = np.indices(ranking.shape).reshape(2, -1)
            item = ranking.ravel()
            shown = self.rng.poisson(searches * share * self.popularity)[query]
            chance = (self.attractiveness * boost).clip(0, 1)[query, item] * curve[place]
            columns = query, item, block, number, place + 1, shown, self.rng.binomial(shown, chance)
            parts.append(np.column_stack(np.broadcast_arrays(*columns))[shown > 0])
        return np.concatenate(parts)

    def personalised(self, rankers, searches, taste=1.0, jitter=0.0):
        """The same from scores, plus a user's `taste`, which draws clicks, and random `jitter`."""
        query = self.rng.choice(len(self.popularity), searches, p=self.popularity)
        ranker = self.rng.integers(len(rankers), size=searches)
        liking, noise = self.rng.normal(size=(2, searches, self.quality.shape[1]))
        item = top(np.array(rankers)[ranker, query] + taste * liking + jitter * noise)
        chance = self.attractiveness[query] * (2 / (1 + np.exp(-2 * taste * liking))) * 0.6
        clicked = self.rng.random(item.shape) < np.take_along_axis(chance, item, 1) * CURVE
        columns = query[:, None], item, 0, ranker[:, None], np.arange(1, SHOWN + 1), 1, clicked
        return np.stack(np.broadcast_arrays(*columns), axis=-1).reshape(-1, 7)


def top(scores):
    return np.argsort(-scores, axis=1)[:, :SHOWN]


def interleaved(one, other):
    """The two lists that the coin chooses between."""
    lists = [{"a": a.tolist(), "b": b.tolist()} for a, b in zip(one, other, strict=True)]
    return [np.array([merge(each, first, SHOWN).items for each in lists]) for first in "ab"]


def summed(rows, rankers=True):
    """Without `rankers`, each position stands for one."""
    keys = rows[:, [0, 1, 2, 3 if rankers else 4, 4]].T
    shape = keys.max(axis=1) + 1
    cells, index = np.unique(np.ravel_multi_index(keys, shape), return_inverse=True)
    query, item, block, ranker, position = np.unravel_index(cells, shape)
    pair = np.unique(query * shape[1] + item, return_inverse=True)[1]
    return ClickCounts(
        query, pair, block, ranker, position, *(np.bincount(index, rows[:, c]) for c in (5, 6))
    )


def as_table(rows):
    """Each block is a day."""
    query, item, day, ranker, position, impressions, clicks = rows.T
    columns = {"query": query, "item": item, "position": position, "ranker": ranker}
    return pa.table(
        columns | {"impressions": impressions, "clicks": clicks, "time": 1_800_000_000 + day * 86_400}
    )


def write_run(path, ranking):
    lines = (
        f"{query} Q0 {item} {rank} {-rank} run\n"
        for query, items in enumerate(ranking)
        for rank, item in enumerate(items)
    )
    path.write_text("".join(lines))
    return path


def true_ndcg(world, ranking):
    discount = 1 / np.log2(np.arange(SHOWN) + 2)
    found, ideal = (
        np.take_along_axis(world.attractiveness, each, 1) for each in (ranking, top(world.attractiveness))
    )
    return float(np.mean(found @ discount / (ideal @ discount)))
