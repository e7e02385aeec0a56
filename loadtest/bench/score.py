"""`evenhand offline score` on 7 million run lines beside pytrec_eval and ranx, as whole processes.

The run has the shape of MS MARCO's development set: 7,000 topics of 1,000 documents, from 8.8 million.
"""

import json
import math
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np

from loadtest.bench.command import evenhand
from loadtest.bench.rig import Bench, Row, WrongAnswer

TOPICS, DEPTH, DOCUMENTS = 7_000, 1_000, 8_841_823
JUDGED = 30
METRICS = ("ndcg@10", "precision@10", "recall@100", "mrr", "map")
PEERS = {
    "pytrec_eval": """
import json, sys, pytrec_eval
names = "ndcg_cut_10", "P_10", "recall_100", "recip_rank", "map"
with open(sys.argv[1]) as qrels, open(sys.argv[2]) as run:
    evaluator = pytrec_eval.RelevanceEvaluator(pytrec_eval.parse_qrel(qrels), names)
    topics = evaluator.evaluate(pytrec_eval.parse_run(run)).values()
print(json.dumps([sum(topic[name] for topic in topics) / len(topics) for name in names]))
""",
    "ranx": f"""
import json, sys
from ranx import Qrels, Run, evaluate
qrels, run = Qrels.from_file(sys.argv[1], kind="trec"), Run.from_file(sys.argv[2], kind="trec")
print(json.dumps(list(evaluate(qrels, run, {list(METRICS)}).values())))
""",
}


def measure(bench: Bench) -> Iterator[Row]:
    if not (peers := [name for name in PEERS if find_spec(name)]):
        raise WrongAnswer("neither pytrec_eval nor ranx is installed")
    small = write(bench.scratch, 50, shuffled=False)
    for name in peers:
        bench.say(f"score: warming {name}, as ranx compiles its functions on first use")
        peer(name, small)
    seconds = median(ours(small)[1] for _ in range(bench.rounds))
    yield Row("`offline score`, 50,000 run lines", f"{seconds:.2f} s")
    for order, shuffled in (("in order", False), ("shuffled", True)):
        bench.say(f"score: 7 million lines, {order}")
        files = write(bench.scratch, TOPICS, shuffled)
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in ("evenhand", *peers)}
        for _ in range(bench.rounds):
            for name, taken in times.items():
                began_s = _children_cpu_s()
                if name == "evenhand":
                    scores, seconds, peak_bytes = ours(files)
                else:
                    theirs, seconds = peer(name, files)
                    if not all(
                        math.isclose(*pair, rel_tol=1e-9) for pair in zip(scores, theirs, strict=True)
                    ):
                        raise WrongAnswer(f"Evenhand gave {scores}, and {name} {theirs}")
                taken.append((seconds, _children_cpu_s() - began_s))
        wall, cpu = ({name: median(t[i] for t in taken) for name, taken in times.items()} for i in (0, 1))
        bench.say("CPU seconds: " + ", ".join(f"{name} {each:.1f}" for name, each in cpu.items()))
        ratio = min(wall[name] for name in peers) / wall["evenhand"]
        others = " and ".join(f"{name}'s {wall[name]:.1f} s" for name in peers)
        yield Row(
            f"`offline score`, 7 million run lines, {order}",
            f"{wall['evenhand']:.1f} s and {peak_bytes / 1e6:,.0f} MB, against {others}: {ratio:.1f}x",
            "2x",
            ratio >= 2,
        )


def ours(files: tuple[Path, Path]) -> tuple[list[float], float, int]:
    done = evenhand("offline", "score", *files, *(f"--metric={name}" for name in METRICS))
    return [done.report[name] for name in METRICS], done.seconds, done.peak_bytes


def peer(name: str, files: tuple[Path, Path]) -> tuple[list[float], float]:
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-c", PEERS[name], *files], capture_output=True, timeout=1800)
    if done.returncode:
        raise WrongAnswer(done.stderr.decode())
    return json.loads(done.stdout), time.monotonic() - began


def write(folder: Path, topics: int, shuffled: bool) -> tuple[Path, Path]:
    """No scores tie, even as 32-bit floats, because the three tools break ties differently."""
    rng, qrels, run = np.random.default_rng(0), [], []
    for topic in rng.choice(1_200_000, topics, replace=False).tolist():
        documents = rng.choice(DOCUMENTS, DEPTH + JUDGED, replace=False)
        scores = np.cumsum(rng.uniform(0.001, 0.05, DEPTH))[::-1].tolist()
        ranked = enumerate(zip(documents[:DEPTH].tolist(), scores, strict=True), 1)
        run += [f"{topic} Q0 {name} {rank} {score:.6f} bench\n" for rank, (name, score) in ranked]
        judged = documents[np.unique((len(documents) * rng.random(JUDGED) ** 3).astype(int))]
        qrels += [f"{topic} 0 {name} {3 - n % 4}\n" for n, name in enumerate(rng.permutation(judged))]
    if shuffled:
        rng.shuffle(run)
    files = folder / "qrels.txt", folder / "run.txt"
    for path, lines in zip(files, (qrels, run), strict=True):
        path.write_text("".join(lines))
    return files


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
