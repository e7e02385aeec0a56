"""Simulated bandit logs and paired scores, whose true values are known."""

import numpy as np

PAYS = np.array([[0.1, 0.2, 0.3, 0.7], [0.3, 0.1, 0.2, 0.5]])
"""The chance of a reward, by context and action."""
TARGET = np.array([[0.1, 0.1, 0.2, 0.6], [0.3, 0.1, 0.1, 0.5]])
TRUTH = (PAYS * TARGET).sum(axis=1).mean()
GOOD = np.array([0.4, 0.25, 0.2, 0.15])
POOR = np.array([0.5, 0.3, 0.195, 0.005])
MISSING = np.array([0.4, 0.3, 0.3, 0])


def bandit(rng, rows=5000, logging=GOOD):
    """A log's columns. Its reward model is right where the log can teach it, and ignorant elsewhere."""
    context, action = rng.integers(2, size=rows), rng.choice(4, rows, p=logging)
    q = np.where(logging > 0, PAYS, 0.2)
    return {
        "context": context,
        "action": action,
        "reward": (rng.random(rows) < PAYS[context, action]).astype(float),
        "propensity": logging[action],
        "target_propensity": TARGET[context, action],
        "q_logged": q[context, action],
        "q_target": (q * TARGET).sum(axis=1)[context],
    }


def judged(wins, losses, ties):
    """Control and treatment scores of 0 or 1."""
    counts = [wins, losses, ties]
    return np.repeat([0.0, 1, 1], counts), np.repeat([1.0, 0, 1], counts)
