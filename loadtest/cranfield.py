"""How well small models judge the Cranfield collection. It gives the figures in docs/labels.md.

    python -m loadtest.cranfield DATA OUTPUT [--judge NAME] [--topics N]

DATA holds corpus.jsonl and queries.jsonl in BEIR's form, and qrels.txt. It needs torch, transformers and
scipy. The runs and the judges' answers are kept in OUTPUT, so a second run calls no model.
"""

import argparse
import json
import math
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy import stats

from evenhand_analysis.offline.paired import TIE
from evenhand_service.offline import trec
from evenhand_service.offline.judge import Judge, judge_runs
from evenhand_service.offline.score import score_run

DEPTH = 10
BM25 = {"bm25": (1.2, 0.75), "bm25-k1.5": (1.5, 0.75), "bm25-k0.9-b0.4": (0.9, 0.4)}
RUNS = [*BM25, "minilm"]
YES_OR_NO = "{document}\n\n{query}\n\nIs the document relevant to the query? Answer yes or no."


def read_texts(path):
    return {row["_id"]: row["text"] for row in map(json.loads, path.read_text().splitlines())}


def bm25(queries, documents, k1, b):
    counts = [Counter(re.findall(r"\w+", text)) for text in documents]
    lengths = np.array([each.total() for each in counts])
    postings = defaultdict(dict)
    for index, each in enumerate(counts):
        for word, count in each.items():
            postings[word][index] = count
    scores = np.zeros((len(queries), len(documents)))
    for row, query in zip(scores, queries, strict=True):
        for word in re.findall(r"\w+", query):
            if found := postings.get(word):
                where, tf = list(found), np.array(list(found.values()))
                idf = math.log(1 + (len(documents) - len(found) + 0.5) / (len(found) + 0.5))
                row[where] += idf * tf * (k1 + 1) / (tf + k1 * (1 - b + b * lengths[where] / lengths.mean()))
    return scores


@cache
def load(kind, name):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.bfloat16)
    return transformers.AutoTokenizer.from_pretrained(name), model.eval().requires_grad_(False)


def embed(texts):
    tokenizer, model = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    tokens = (tokenizer(text, truncation=True, max_length=256, return_tensors="pt") for text in texts)
    means = [model(**each).last_hidden_state[0].float().mean(0) for each in tokens]
    return torch.nn.functional.normalize(torch.stack(means)).numpy()


def make_runs(data, output):
    queries, documents = read_texts(data / "queries.jsonl"), read_texts(data / "corpus.jsonl")
    texts, names = (list(queries.values()), list(documents.values())), list(documents)
    for run in RUNS:
        if not (path := output / f"{run}.run").exists():
            scores = bm25(*texts, *BM25[run]) if run in BM25 else embed(texts[0]) @ embed(texts[1]).T
            path.write_text(
                "".join(
                    f"{topic} Q0 {names[index]} {rank} {row[index]:.6f} {run}\n"
                    for topic, row in zip(queries, scores, strict=True)
                    for rank, index in enumerate(np.argsort(-row)[:DEPTH], 1)
                )
            )


def cross_encoder(prompt):
    tokenizer, model = load("AutoModelForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2")
    pair = tokenizer(prompt.texts["query"], prompt.texts["document"], truncation=True, return_tensors="pt")
    return model(**pair).logits.float().sigmoid().item()


def flan_t5(prompt):
    """The 20 likeliest first tokens, as a server would give them."""
    tokenizer, model = load("AutoModelForSeq2SeqLM", "google/flan-t5-base")
    start = torch.tensor([[model.config.decoder_start_token_id]])
    logits = model(**tokenizer(str(prompt), return_tensors="pt"), decoder_input_ids=start).logits[0, 0]
    top = logits.float().softmax(0).topk(20)
    return dict(zip(tokenizer.convert_ids_to_tokens(top.indices.tolist()), top.values.tolist(), strict=True))


JUDGES = {
    "cross-encoder": (Judge(cross_encoder, "ms-marco-MiniLM-L6-v2", prompt=YES_OR_NO), ("no", "yes")),
    "flan-t5": (Judge(flan_t5, "flan-t5-base", prompt=YES_OR_NO, max_characters=1200), ("no", "yes")),
}


def grade(name, runs, queries, documents, output):
    """The files of whole and of expected grades. The second comes from the cache."""
    judge, grades = JUDGES[name]
    paths = {"whole": output / f"{name}.whole.qrels", "expected": output / f"{name}.qrels"}
    for kind, path in paths.items():
        report = judge_runs(
            runs, queries, documents, judge, path, grades=grades, whole_grades=kind == "whole"
        )
    print(f"{report.labels:,} grades, {report.labelled_by}")
    return paths


def agreement(paths, human):
    """Cranfield's assessors listed the relevant documents, so any other counts as not relevant."""
    whole, expected = (trec.read_qrels(path).grades for path in paths.values())
    truth = trec.read_qrels(human).grades
    pairs = [(topic, name) for topic, grades in expected.items() for name in grades]
    relevant = np.array([truth[topic].get(name, 0) > 0 for topic, name in pairs])
    stated, fine = (np.array([each[topic][name] for topic, name in pairs]) for each in (whole, expected))
    said = stated > stated.max() / 2
    chance = said.mean() * relevant.mean() + (1 - said.mean()) * (1 - relevant.mean())
    same = np.mean(said == relevant)
    print(f"Relevant: {relevant.mean():.1%} by the assessors, {said.mean():.1%} by the judge")
    print(f"They agree on {same:.1%}; Cohen's kappa {(same - chance) / (1 - chance):.2f}")
    for kind, grades in (("whole", stated), ("expected", fine)):
        wins = stats.mannwhitneyu(grades[relevant], grades[~relevant]).statistic
        print(f"AUC of {kind} grades: {wins / relevant.sum() / (~relevant).sum():.3f}")


def ties(paths, human, runs):
    """Of nDCG@10 between the first run and each other, topic by topic."""
    topics = list(trec.read_qrels(paths["expected"]).grades)
    scores = {}
    for kind, qrels in (paths | {"assessors": human}).items():
        per_topic = (score_run(qrels, run, [f"ndcg@{DEPTH}"]).per_topic for run in runs)
        scores[kind] = np.array([[each[topic][f"ndcg@{DEPTH}"] for topic in topics] for each in per_topic])
    lists = [trec.read_run(run) for run in runs]
    for index, run in enumerate(runs[1:], 1):
        same = sum(lists[0][topic] == lists[index][topic] for topic in topics)
        print(f"{run.stem} against {runs[0].stem}: {same} of {len(topics)} topics have the same list")
        differences = {kind: each[index] - each[0] for kind, each in scores.items()}
        for kind, each in differences.items():
            r = stats.pearsonr(each, differences["assessors"]).statistic
            print(f"  {kind}: {np.sum(np.abs(each) <= TIE)} ties, difference {each.mean():+.4f}, r = {r:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--judge", choices=JUDGES, default="cross-encoder")
    parser.add_argument("--topics", type=int, help="Judge only this many, from the first.")
    given = parser.parse_args()
    data, output = given.data, given.output
    output.mkdir(parents=True, exist_ok=True)
    make_runs(data, output)
    runs, documents = [output / f"{run}.run" for run in RUNS], data / "corpus.jsonl"
    queries = output / f"{given.judge}.queries.jsonl"
    queries.write_text("".join((data / "queries.jsonl").read_text().splitlines(True)[: given.topics]))
    paths = grade(given.judge, runs, queries, documents, output)
    agreement(paths, data / "qrels.txt")
    ties(paths, data / "qrels.txt", runs)


if __name__ == "__main__":
    main()
