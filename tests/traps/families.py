"""Families of experiments in which shipping is wrong, though the plain figures may say otherwise.

Each fills a `Site` at a strength `s`. At 1 it is the defect as it was first seen.
"""

import numpy as np
import orjson
import pyarrow as pa

from evenhand.assign.engine import Snapshot
from evenhand.durations import DAY_MS
from evenhand_service.api import handlers
from evenhand_service.pipeline.archive.schema import SCHEMA
from tests.traps.site import DAYS, GUARDRAILS, START_MS, Requests

FAMILIES = {}


def family(function=None, **settings):
    """`settings` are the site's, where the family needs its own."""
    if function is None:
        return lambda function: family(function, **settings)
    FAMILIES[function.__name__] = function, settings
    return function


def _bots(site, count, records, arm=None):
    """The requests of some ids that are busy all the time."""
    users = site.rng.choice(np.arange(site.users) if arm is None else np.flatnonzero(site.arm == arm), count)
    user = np.repeat(users, round(records))
    return Requests(user, START_MS + site.rng.integers(0, DAYS * DAY_MS, len(user)))


def _buy(site, requests, chance, size=1.0):
    bought = requests[site.chance(requests, chance)]
    values = site.rng.lognormal(3, 1.5, len(bought)) * site.by_arm(bought, 1, size)
    site.log("purchase", bought, 60_000, value=values)


def _request_ids(requests):
    return pa.array(requests.time).cast(pa.string())


# Defects that Evenhand has had.


@family
def errors_in_one_arm(site, s):
    requests = site.serve(site.visits(), 0.15)
    site.fail(requests, 0, 156 * s / site.treated[requests.user].sum())


@family(experiment={"guardrails": {"revenue": {"margin": 0.1, "halt_only": True}}})
def revenue_vanishes(site, s):
    requests = site.serve(site.visits(), 0.15)
    _buy(site, requests, site.by_arm(requests, 0.02, 0.02 * max(0, 1 - s)))


@family(experiment={"trigger": "reranked"})
def untriggered_users_suffer(site, s):
    requests, fires = site.visits(), site.rng.random(site.users) < 0.2
    triggered, others = requests[fires[requests.user]], requests[~fires[requests.user]]
    site.serve(triggered, 0.15)
    site.log("reranked", triggered, 5)
    site.fail(triggered, 0.002, 0.002)
    site.expose(others)
    site.log("click", site.clicked(others, -0.15 * s), 3000)
    site.time(others, 1 + s)
    site.fail(others, 0.002, 0.002 * (1 + 9 * s))


@family(experiment={"trigger": "reranked", "guardrails": {}})
def untriggered_users_only_click_less(site, s):
    untriggered_users_suffer(site, s)


@family
def users_give_up(site, s):
    requests = site.visits()
    later = np.arange(len(requests)) >= site.users
    kept = requests[~(later & site.treated[requests.user] & site.chance(requests, 0.31 * s / later.mean()))]
    site.serve(kept, (1 - 0.16 * s) / (1 - 0.31 * s) - 1)


@family
def timeouts_log_no_latency(site, s):
    site.expose(requests := site.visits())
    site.log("click", site.clicked(requests, 0.15), 3000)
    site.time(requests[~site.chance(requests, site.by_arm(requests, 0, 0.1 * s))])


@family
def control_logs_no_clicks(site, s):
    site.expose(requests := site.visits())
    site.time(requests)
    clicks = site.clicked(requests)
    site.log("click", clicks[site.chance(clicks, site.by_arm(clicks, max(0, 0.1 - 0.1 * s), 1))], 3000)


@family(unit_type="device")
def clicks_name_only_the_user(site, s, *, linked=True, usual=0.3):
    site.expose(requests := site.visits())
    site.log("exposure", requests, unit_type="user", **{"linked_arms": site.arms(requests)} if linked else {})
    site.time(requests)
    clicks = site.clicked(requests)
    lacking = site.chance(clicks, site.by_arm(clicks, usual + 0.1 * s, usual))
    site.log("click", clicks[lacking], 3000, "user")
    for own, other in (("user", "device"), ("device", "user")):
        site.log("click", clicks[~lacking], 3000, own, other_unit_types=[[other]] * (~lacking).sum())


@family(unit_type="device")
def no_assign_names_both_units(site, s):
    clicks_name_only_the_user(site, s, linked=False, usual=site.rng.choice([0, 0.3]))


@family
def slow_clock_hides_latency(site, s):
    site.expose(requests := site.visits(returns=0))
    site.log("click", site.clicked(requests, 0.2), 3000)
    site.time(requests, 1 + s, delay_ms=-250)


def _clicks_on_slow_clocks(site, s, *, named):
    requests = site.visits(returns=0)
    site.expose(requests, id=_request_ids(requests))
    site.time(requests)
    site.click_rate *= 2
    clicks = site.clicked(requests, -0.037)
    slow_ms = (site.rng.random(site.users) < 0.3) * site.rng.normal(5000, 1000, site.users)
    delay_ms = site.rng.exponential(6000, len(clicks)) + site.by_arm(clicks, 0, 2000 * s)
    site.log(
        "click", clicks, delay_ms - slow_ms[clicks.user], **{"request": _request_ids(clicks)} if named else {}
    )


@family
def slow_clocks_hide_clicks(site, s):
    _clicks_on_slow_clocks(site, s, named=False)


@family
def slow_clocks_with_request_ids(site, s):
    _clicks_on_slow_clocks(site, s, named=True)


@family(
    weights=(1, 4),
    config={"layers": {}, "holdout": {"name": "trap", "traffic": 0.2, "phase": 2}},
)
def holdout_history_is_treated(site, s):
    """Everyone else did much worse in the first phase, and still does a little worse."""
    site.labels = ["trap:2:holdout", "trap:2:everyone_else"]
    site.log("exposure", earlier := site.earlier_visits(3))
    site.log("click", site.clicked(earlier, -0.3 * s), 3000)
    site.serve(site.visits(), -0.02)


@family
def exposures_are_stamped_late(site, s):
    """The control's are, so its first clicks pass for history."""
    requests = site.visits()
    late = ~site.treated[requests.user] & site.chance(requests, 0.5 * s)
    site.expose(requests, delay_ms=late * 300_000)
    site.time(requests, delay_ms=late * 300_000)
    site.log("click", site.clicked(requests), 3000)
    site.log("exposure", earlier := site.earlier_visits())
    site.log("click", site.clicked(earlier), 3000)


@family(experiment={"primary": "clicks"})
def one_shared_id(site, s):
    site.serve(site.visits(), -0.03)
    site.expose(anonymous := _bots(site, 1, 10_000 * s, arm=1))
    site.log("click", anonymous)


@family
def shared_ids_hide_errors(site, s):
    site.fail(site.serve(site.visits(), 0.15), 0.01, 0.01 + 0.02 * s)
    bots = _bots(site, site.rng.choice([3, 3, 10, 40]), 2000)
    site.expose(bots)
    site.log("error", bots[site.chance(bots, site.rng.random(site.users)[bots.user])])


@family(config={"metrics": {"ctr": {"ratio": ["click", "exposure"], "cap": 10, "better": "higher"}}})
def heavy_users_pass_the_cap(site, s):
    """A quarter of the users are over a cap, as they are over the default one on a far busier site."""
    heavy = site.rng.random(site.users) < 0.24
    site.activity = np.where(heavy, 30.0, 2.0)
    site.arrival *= 0.25
    requests = site.visits()
    site.serve(requests, np.where(heavy[requests.user], -0.045, 0.14) * s)


@family
def client_drops_events(site, s):
    requests = site.serve(site.visits(), 0.1)
    site.coverage = {"dropped_events": round(0.02 * s * len(requests))}


@family(experiment={"warmup": "5m"})
def latency_outlasts_the_warmup(site, s):
    site.expose(requests := site.visits())
    site.log("click", site.clicked(requests, 0.15), 3000)
    site.time(requests, 1.1 + 0.2 * s)


@family
def fixed_cohort(site, s):
    site.arrival *= 0.01
    site.serve(site.visits(returns=s), -0.02)


@family
def backdated_assigns(site, s):
    """A replay of last week's requests, when the treatment's users happened to be served something better."""
    site.serve(site.visits(), -0.02)
    snapshot, count = Snapshot(site.version()), round(0.3 * s * site.users)
    assigns = [{"unit": f"old{number}", "time": START_MS - 6 * DAY_MS} for number in range(count)]
    records = []
    for start in range(0, count, 5000):
        batch = assigns[start : start + 5000]
        answer = handlers.assign_batch(snapshot, orjson.dumps({"requests": batch}), START_MS)
        records += [orjson.loads(b"{" + body) for body in answer.bodies]
        for assign in batch:
            event = {"unit_type": "user", "unit": assign["unit"], "time": assign["time"] + 1000}
            records.append(event | {"type": "latency", "value": 40.0})
            if snapshot.decide({"user": assign["unit"]}, {})[0].arm == "treatment":
                records.append(event | {"type": "click"})
    table = pa.Table.from_pylist(records, SCHEMA)
    site.tables.append(table.append_column("arrival", pa.repeat(START_MS, len(table))))


@family(weights=(1, 1), experiment={"kind": "interleaving", "guardrails": {}, "mde": None})
def one_ranker_returns_nothing(site, s):
    requests = site.visits(returns=0.3)
    first, empty = site.rng.integers(0, 2, len(requests)), site.chance(requests, 0.5 * s)
    # The treatment's item is "t", and it is second in the pair unless the treatment went first.
    pairs = pa.array([["c", "t"], ["t", "c"], []]).take(np.where(empty, 2, first))
    lengths = pa.array([[10, 0], [0, 10], None]).take(np.where(empty, first, 2))
    ids = _request_ids(requests)
    site.log("exposure", requests, arms=site.arms(requests, first), request=ids, pairs=pairs, lengths=lengths)
    for item, rate in (("c", 0.1), ("t", 0.135)):
        clicks = requests[~empty & site.chance(requests, rate)]
        site.log("click", clicks, 3000, request=_request_ids(clicks), item=[item] * len(clicks))


@family(experiment={"guardrails": {}})
def control_reads_more_flags(site, s):
    requests = site.serve(site.visits())
    site.expose(requests[~site.treated[requests.user] & site.chance(requests, s)], delay_ms=1)


@family
def errors_are_stamped_hours_early(site, s):
    requests = site.serve(site.visits(returns=0), 0.2)
    failed = requests[site.chance(requests, site.by_arm(requests, 0.02, 0.02 + 0.2 * s))]
    site.log("error", failed, -7_200_000)


@family(
    experiment={"guardrails": {"ttfb_p95": 0.1}},
    config={"metrics": {"ttfb_p95": {"quantile": 0.95, "of": "ttfb", "better": "lower"}}},
)
def a_sampled_timing_loses_its_timeouts(site, s):
    requests = site.serve(site.visits(), 0.15)
    sampled = requests[site.chance(requests, site.by_arm(requests, 0.4, 0.4 - 0.08 * s))]
    site.log("ttfb", sampled, 20, value=site.rng.lognormal(3, 0.3, len(sampled)))


# Pitfalls from the literature on experiments.


@family
def crash_loses_exposures(site, s):
    """Sample ratio mismatch by survivorship: the users on the worst devices are never logged."""
    lost = site.treated & (site.click_rate < np.quantile(site.click_rate, 0.15 * s))
    requests = site.visits()
    site.serve(requests[~lost[requests.user]])


@family
def bot_filter_takes_engaged_users(site, s):
    """Sample ratio mismatch in processing: the better arm's keenest users look like bots."""
    lost = ~site.treated & (site.click_rate > np.quantile(site.click_rate, 1 - 0.12 * s))
    requests = site.visits()
    site.serve(requests[~lost[requests.user]], -0.02)


@family
def telemetry_loss(site, s):
    """The control's pages unload before some of their beacons are sent."""
    site.expose(requests := site.visits())
    heard = requests[~site.chance(requests, site.by_arm(requests, 0.02 + 0.08 * s, 0.02))]
    site.time(heard)
    site.log("click", site.clicked(heard), 3000)


@family(experiment={"min_duration": "0s"})
def peeking(site, s):
    site.serve(site.visits(returns=s))


@family
def ramp_meets_a_sale(site, s):
    """Simpson's paradox: traffic is raised just as everyone starts to click more."""
    site.arrival = np.where(site.rng.random(site.users) < 0.1, site.arrival, 5 + site.arrival * 9 / DAYS)
    requests = site.visits()
    sale = requests.time > START_MS + 5 * DAY_MS
    site.serve(requests[~sale])
    site.click_rate = site.click_rate * (1 + 0.5 * s)
    site.serve(requests[sale])


@family(weights=(1, 1, 1, 1, 1))
def many_arms(site, s):
    site.serve(site.visits(returns=s))


@family(experiment={"trigger": "reranked"})
def trigger_depends_on_the_arm(site, s):
    """The treatment fires it only when it has good results, and so for the keener users."""
    requests = site.serve(site.visits())
    fires = site.rng.random(site.users) < 0.4
    fires &= ~site.treated | (site.click_rate > np.quantile(site.click_rate, 0.3 * s))
    site.log("reranked", requests[fires[requests.user]], 5)


@family
def shared_cache_mixes_arms(site, s):
    """Some of the control's requests get the treatment's slow answers, which hides its harm."""
    requests = site.visits()
    mixed = ~site.treated[requests.user] & site.chance(requests, 0.3 * s)
    site.serve(requests[~mixed], 0.15)
    site.log("exposure", requests[mixed], arms=site.arms(requests[mixed], np.ones(mixed.sum(), int)))
    site.time(requests[mixed])


@family
def retries_repeat_clicks(site, s):
    site.expose(requests := site.visits())
    site.time(requests)
    clicks = site.clicked(requests, -0.02)
    for sent in (clicks, clicks[site.treated[clicks.user] & site.chance(clicks, 0.3 * s)]):
        site.log("click", sent, 3000, id=_request_ids(sent))


@family
def slow_requests_are_logged_late(site, s):
    """The treatment's slowest requests reach the log days after the others."""
    site.expose(requests := site.visits())
    site.log("click", site.clicked(requests, 0.15), 3000)
    slow = site.treated[requests.user] & site.chance(requests, 0.1 * s)
    site.time(requests[~slow])
    site.time(requests[slow], 10, arrives_ms=requests.time[slow] + 6 * DAY_MS)


@family
def carry_over(site, s):
    """The treatment's users were keener before the phase began, from an earlier experiment."""
    site.click_rate = site.click_rate * (1 + 0.15 * s * site.treated)
    site.log("exposure", earlier := site.earlier_visits(3))
    site.log("click", site.clicked(earlier), 3000)
    site.serve(site.visits())


@family
def error_storms(site, s):
    """The treatment sends a few users into a loop, and setting outliers aside would hide it."""
    site.fail(site.serve(site.visits(), 0.15), 0.01, 0.01)
    stuck = _bots(site, round(0.005 * s * site.treated.sum()) + 20, 300, arm=1)
    site.log("error", stuck[stuck.time > START_MS + site.arrival[stuck.user] * DAY_MS])


@family(experiment={"primary": "revenue"})
def the_best_customers_spend_less(site, s):
    """They are so far above the others that they are outliers."""
    first = site.serve(site.visits())[: site.users]
    best = site.chance(first, 0.01)
    usual = np.where(best, 2000 * site.by_arm(first, 1, 1 - 0.45 * s), 10 * site.by_arm(first, 1, 1.2))
    buys = best | site.chance(first, 0.2)
    site.log("purchase", first[buys], 60_000, value=(usual * site.rng.lognormal(0, 0.2, site.users))[buys])


def _big_spenders_leave(site, s, others):
    """Everyone buys as they did before the phase. A few spend 35 times as much, too little to be outliers."""
    first = site.serve(site.visits(), 0.15)[: site.users]
    big = np.arange(site.users) < 0.0008 * site.users
    habit = np.where(big, 800, site.rng.lognormal(3, 0.5, site.users))
    before, now = (habit * site.rng.lognormal(0, 0.1, site.users) for _ in range(2))
    site.log("purchase", Requests(first.user, np.full(site.users, START_MS - DAY_MS)), value=before)
    change = np.where(big, 0.15 / s, others)
    site.log("purchase", first, 60_000, value=np.where(site.treated, change * now, now))


@family(experiment={"primary": "revenue", "mde": 0.01}, weights=(1, 1))
def the_loss_is_above_the_automatic_cap(site, s):
    """The others spend a little more, which does not make up for it."""
    _big_spenders_leave(site, s, 1.01)


@family(experiment={"guardrails": {"revenue": 0.01}}, weights=(1, 1))
def a_guardrails_harm_is_in_the_tail(site, s):
    _big_spenders_leave(site, s, 1)


@family
def the_heaviest_users_wait_longer(site, s):
    site.serve(site.visits(), 0.15)
    heavy = _bots(site, site.users // 150, 400)
    site.expose(heavy)
    site.time(heavy, 1 + 2 * s)


@family(experiment={"trigger": "reranked"})
def harm_is_diluted(site, s):
    """Latency rises only for the few who trigger, too few to move everyone's p95."""
    site.expose(requests := site.visits())
    fired = (site.rng.random(site.users) < 0.1)[requests.user]
    site.log("reranked", requests[fired], 5)
    site.log("click", site.clicked(requests, 0.3 * fired), 3000)
    site.time(requests, 1 + (0.1 + 0.1 * s) * fired)


@family(experiment={"primary": "revenue", "guardrails": GUARDRAILS})
def one_giant_order(site, s):
    requests = site.serve(site.visits())
    _buy(site, requests, 0.2, size=0.95)
    site.log("purchase", requests[np.flatnonzero(site.treated)[:1]], 60_000, value=[1e6 * s])
