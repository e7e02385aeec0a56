"""`evenhand ope`: off-policy evaluation of target policies on a log of decisions."""

from collections.abc import Sequence
from typing import Unpack

from evenhand.errors import InvalidInput
from evenhand_analysis.aggregates.numbering import Numbering
from evenhand_analysis.offline.model import PolicyReport
from evenhand_analysis.offline.policy_report import policy_report
from evenhand_analysis.offline.policy_sums import DEFAULT_CLIP, Reduction, Rows
from evenhand_analysis.offline.reward_model import FOLDS
from evenhand_service.offline import LARGEST, Progress, silent
from evenhand_service.offline.cross_fit import CrossFit
from evenhand_service.offline.decision_log import Log, Policy
from evenhand_service.tables.options import ReadOptions
from evenhand_service.tables.reader import Data, Table


def evaluate_policies(
    files: Data,
    *,
    reward: str = "reward",
    propensity: str = "propensity",
    targets: Sequence[str] = (),
    target_actions: Sequence[str] = (),
    uniform: int | None = None,
    unit: str | None = None,
    q_logged: str | None = None,
    q_targets: Sequence[str] = (),
    action: str | None = None,
    context: Sequence[str] = (),
    clip: float = DEFAULT_CLIP,
    progress: Progress = silent,
    **options: Unpack[ReadOptions],
) -> PolicyReport:
    """Estimate the reward that other policies would have earned on a log with one row per decision.

    A policy is one of `targets` (a column of its probability of the logged action), one of
    `target_actions` (a column of the action that it would take), or `uniform` over that many actions.
    The default is the column `target_propensity`. The columns `unit`, `q_logged` and `q_target` are used
    if the log has them. Without a reward model, naming the `action` column cross-fits one from it and the
    `context` columns, which reads the log twice. `options` say how the files are written.
    """
    if not 0 < clip <= LARGEST:
        raise InvalidInput(f"--clip is {clip}. Give a weight above 0 and at most {LARGEST:g}.")
    if not action and (target_actions or context):
        raise InvalidInput("--target-action and --context need --action, the column of logged actions.")
    policies = _policies(targets, target_actions, uniform)
    table = Table(files, [reward, propensity], options)
    if not (action or uniform or q_targets) and _has_default_model(table, targets):
        q_targets = ["q_target"]
    predictions = [q_logged or "q_logged", *q_targets] if q_logged or q_targets else []
    if predictions and len(q_targets) != len(policies):
        raise InvalidInput(
            f"--q-target is given for {len(q_targets)} of {len(policies)} policies. Give one for each:"
            " first those of --target, then of --target-action, then of --uniform."
        )
    if predictions and context:
        raise InvalidInput("--context is for fitting a reward model. Leave out either it or --q-target.")
    unit = unit or ("unit" if table.has("unit") else None)
    log = Log(table, reward, propensity, policies, unit, predictions, action, context)
    return _evaluate(log, clip, progress)


def _policies(targets: Sequence[str], target_actions: Sequence[str], uniform: int | None) -> list[Policy]:
    policies = [*map(Policy, targets), *(Policy(name, deterministic=True) for name in target_actions)]
    if uniform is not None:
        if not 1 <= uniform <= LARGEST:
            raise InvalidInput(f"--uniform is {uniform}. Give the number of actions.")
        policies.append(Policy("uniform", probability=1 / uniform))
    if len({policy.name for policy in policies}) < len(policies):
        raise InvalidInput("A target policy is named twice. Give each once.")
    return policies or [Policy("target_propensity")]


def _has_default_model(table: Table, targets: Sequence[str]) -> bool:
    """Whether `q_logged` and `q_target` are in the log, and can only be meant for the evaluated policy."""
    others = [name for name in targets if name != "target_propensity"]
    lone = len(targets) <= 1 and not (others and table.has("target_propensity"))
    return lone and (table.has("q_logged") or table.has("q_target"))


def _evaluate(log: Log, clip: float, progress: Progress) -> PolicyReport:
    fitted = CrossFit(log, log.action, progress) if log.action and not log.predictions else None
    reduction, units = Reduction(len(log.policies), clip), Numbering()
    for batch in log.batches("Estimating", progress):
        unit_keys = log.unit_keys(batch)
        q = fitted.predict(batch, unit_keys) if fitted else [batch.numbers[name] for name in log.predictions]
        rows = Rows(
            reward=batch.numbers[log.reward],
            propensity=batch.numbers[log.propensity],
            targets=[log.target(policy, batch) for policy in log.policies],
            q_logged=q[0] if q else None,
            q_targets=q[1:],
            units=None if unit_keys is None else units.numbers(unit_keys),
        )
        reduction.add(rows)
    notes = [] if log.unit else ["Rows count as independent. If users repeat, name their column with --unit."]
    if fitted:
        notes.append(f"The reward model was cross-fitted in {FOLDS} folds.")
    elif not log.predictions and log.table.has("q_target"):
        notes.append("The q_target column was not used: say whose it is with --q-target.")
    return policy_report(
        reduction.sums(),
        [policy.name for policy in log.policies],
        clip=clip,
        modelled=bool(fitted or log.predictions),
        unlogged=fitted.unlogged if fitted else None,
        notes=notes,
    )
