"""What `offline compare --trusted` covers and saves where humans labelled every topic, so the truth is known.

    python -m loadtest.trusted HUMAN_QRELS MODEL_QRELS CONTROL_RUN TREATMENT_RUN

Each draw resamples the topics, and trusts the first few. Beside the model's labels it tries a biased judge,
which halves each true difference and adds a preference and noise, and a random one.
"""

import sys

import numpy as np

from evenhand_analysis.offline.paired import TIE
from evenhand_analysis.offline.prediction_powered import powered_mean, trusted_mean
from evenhand_analysis.offline.trusted import MIN_DIFFERING
from evenhand_service.offline.score import score_run

DRAWS = 4000


def differences(qrels: str, runs: list[str]) -> dict[str, float]:
    control, treatment = (score_run(qrels, run, ["ndcg@10"]).per_topic for run in runs)
    return {topic: treatment[topic]["ndcg@10"] - control[topic]["ndcg@10"] for topic in control}


def main(human_qrels: str, model_qrels: str, *runs: str) -> None:
    by_human, by_model = (differences(qrels, list(runs)) for qrels in (human_qrels, model_qrels))
    human, model = (np.array([each[topic] for topic in by_human]) for each in (by_human, by_model))
    print(f"Humans give {human.mean():+.3f}, and the model {model.mean():+.3f}, over {len(human)} topics.")
    rng, total = np.random.default_rng(0), len(human)
    judges = {
        "model": lambda topics: model[topics],
        "biased": lambda topics: human[topics] / 2 + 0.1 + rng.normal(0, human.std() / 2, total),
        "random": lambda _: rng.permutation(model),
    }
    for count in (10, 20, 50, 100):
        for name, judge in judges.items():
            covered, widths = [], []
            for topics in rng.integers(total, size=(DRAWS, total)):
                trusted = np.where(np.arange(total) < count, human[topics], np.nan)
                if (np.abs(trusted) > TIE).sum() >= MIN_DIFFERING:
                    mean = powered_mean(trusted, judge(topics))
                    covered.append(abs(mean.estimate - human.mean()) <= mean.margin)
                    widths.append(mean.margin / trusted_mean(trusted).margin)
            print(
                f"{count:3} trusted, {name:6}: covers {np.mean(covered):.1%}, widest {max(widths):.2f},"
                f" worth {np.mean(count / np.square(widths)):.1f} topics"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
