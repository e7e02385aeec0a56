"""Labels from a model: `judge_runs` grades pooled results, and `judge_lists` and `judge_answers` compare two.

`prompts` builds each question, `asking` puts it to the judge or finds it in `cache`, and `answers` reads the
reply. Only `endpoint` knows HTTP.
"""

from evenhand_service.offline.judge.answers import Reply, Token
from evenhand_service.offline.judge.asking import CallFailed, Judge, RetryLater
from evenhand_service.offline.judge.endpoint import ChatEndpoint
from evenhand_service.offline.judge.grades import judge_runs
from evenhand_service.offline.judge.pairwise import judge_answers, judge_lists

__all__ = [
    "CallFailed",
    "ChatEndpoint",
    "Judge",
    "Reply",
    "RetryLater",
    "Token",
    "judge_answers",
    "judge_lists",
    "judge_runs",
]
