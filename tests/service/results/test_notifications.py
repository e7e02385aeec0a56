"""Subscribers get each event of their kinds, signed, at least once."""

import base64
import json
import threading
from contextlib import closing, suppress
from functools import partial
from itertools import count

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from evenhand.config.model import Config
from evenhand.errors import InvalidInput, Unavailable
from evenhand.versions import edits, ramp_and_ship
from evenhand_service.pipeline.archive.storage import Storage
from evenhand_service.results.notifications import outbox
from evenhand_service.results.overview import DIGESTS, ResultDigest
from evenhand_service.runtime.clock import now_ms
from evenhand_service.runtime.settings import Settings
from evenhand_service.runtime.subscribers import Subscriber
from evenhand_service.state.config_sync.sync_and_restore import ConfigSync
from evenhand_service.state.stores import open_store
from tests.assignment.configs import experiment, one_layer
from tests.support.evenhand import Consumer, Server
from tests.support.redis import RedisServer
from tests.support.waiting import eventually
from tests.support.webhook import receiver

SECRET = "whsec_" + base64.b64encode(b"a key of thirty-two bytes, no less").decode()
KINDS = ["verdict", "health", "start", "ramp", "halt", "ship"]


class World:
    def __init__(self, path, store, hook, clock):
        self.store, self.hook, self.clock = store, hook, clock
        self.sync, self.files = (
            ConfigSync(Settings(data_dir=path), store),
            Storage(str(path / "archive"), "n"),
        )

    def edit(self, edit, *arguments, **options):
        self.sync.commit(
            lambda current: edit(current, *arguments, author="ada", now_ms=self.clock(), **options)
        )

    def run(self, *names):
        self.edit(edits.apply, Config.model_validate(one_layer(**{name: experiment(0.1) for name in names})))

    def outbox(self, kinds=KINDS, public_url=None):
        subscriber = Subscriber(name="chat", url=self.hook.url, kinds=kinds, secret=SECRET)
        return partial(
            outbox.Outbox(subscriber, self.store, self.sync, self.files, public_url).step, leading=True
        )

    def judge(self, name, decision, failed_checks):
        digest = ResultDigest(
            as_of=None, decision=decision, reason="", units=1, progress=None, failed_checks=failed_checks
        )
        self.store.put_note(DIGESTS, f"{name}:1", digest.model_dump_json().encode())

    @property
    def heard(self):
        return [(body["event"], body["experiment"]) for body in self.hook.accepted]


@pytest.fixture
def world(tmp_path, monkeypatch):
    """Its clock passes the longest wait between retries at every reading."""
    clock = partial(next, count(now_ms(), 61_000))
    monkeypatch.setattr(outbox, "now_ms", clock)
    with closing(open_store(Settings(data_dir=tmp_path))) as store, receiver() as hook:
        yield World(tmp_path, store, hook, clock)


def test_changes_arrive_in_order_signed_and_escaped_and_old_ones_do_not(world):
    world.run("old", "a")
    world.edit(edits.halt, "old", reason="")
    step = world.outbox()
    world.run("old", "a", "b")
    world.edit(ramp_and_ship.ramp, "a", 0.255)
    world.edit(edits.halt, "b", reason="<!channel> & <http://x|y>\n*now*")
    world.edit(ramp_and_ship.ship, "a", "treatment")
    step()
    step()
    assert [body["text"] for body in world.hook.accepted] == [
        "ada started b at 10% of traffic.",
        "ada ramped a from 10% to 25.5% of traffic.",
        r"ada halted b: &lt;!channel&gt; &amp; &lt;http://x|y&gt;\n*now*",
        "ada shipped arm treatment of a.",
    ]
    assert (world.hook.accepted[1]["traffic"], world.hook.accepted[2]["mrkdwn"]) == (0.255, False)
    for post in world.hook.posts:
        assert Webhook(SECRET).verify(post.data, post.headers) == post.body
        with pytest.raises(WebhookVerificationError):
            Webhook(SECRET).verify(post.data + b" ", post.headers)


def test_an_automatic_halt_is_worded_plainly_and_links_to_its_page(world):
    step = world.outbox(["halt"], "https://evenhand.example.com/")
    world.run("a")
    statistics = {"control": 50, "treatment": 100, "margin": 0.1}
    harm = {"metric": "latency_p95", "arm": "treatment", "reason": "As tested.", "statistics": statistics}
    world.edit(edits.halt, "a", reason="As tested.", evidence=[harm])
    step()
    ((body,), url) = world.hook.accepted, "https://evenhand.example.com/experiments/a?phase=1"
    assert body["text"].endswith(f"100 ms, against 50 ms in the control. The limit is 10%. {url}")
    assert (body["url"], body["reason"], body["evidence"]) == (url, "As tested.", [harm])


def test_a_verdict_or_failed_check_is_announced_once_and_a_standing_one_not_at_all(world):
    world.run("old")
    world.judge("old", "hold", None)
    step = world.outbox(["verdict", "health"])
    step()
    world.run("old", "a")
    world.judge("old", "hold", {"srm": "uneven"})
    for decision, failed in 2 * [
        ("inconclusive", None),
        ("ship", {}),
        ("keep_running", {}),
        ("hold", {"srm": "x"}),
    ]:
        world.judge("a", decision, failed)
        step()
        step = world.outbox(["verdict", "health"])
    assert world.heard == [("verdict", "a"), ("health", "a"), ("verdict", "a")]
    assert [body.get("decision") for body in world.hook.accepted] == ["ship", None, "hold"]


def test_retries_keep_their_id_and_a_rejected_body_blocks_no_other(world):
    step = world.outbox()
    world.run("a", "b")
    world.hook.answer = lambda post: 503
    with pytest.raises(Unavailable, match=r"^it answered 503$"):
        step()
    assert len(world.hook.posts) == 1
    world.hook.answer = lambda post: 400 if post.body["experiment"] == "a" else 204
    with suppress(Unavailable):
        world.outbox()()
    assert world.heard == [("start", "b")]
    world.hook.answer = lambda post: 204
    step(leading=False)
    step()
    assert world.heard == [("start", "b"), ("start", "a")]
    assert len({post.headers["webhook-id"] for post in world.hook.posts}) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("http://127.0.0.1/hunter2", "expected a list of maps"),
        ("[{name: a, url: 'hunter2", "line 1 is not valid"),
        ("[{name: a, url: hunter2, kinds: [halt]}]", "subscriber 1 needs a url"),
        ("[{name: a, url: 'http://127.0.0.1/hunter2', kinds: [halts]}]", "subscriber 1 needs kinds"),
        (
            "[{name: a, url: 'http://127.0.0.1', kinds: [halt], secret: hunter2}]",
            "subscriber 1 needs a secret",
        ),
        ("[&a {name: a, url: 'http://127.0.0.1/hunter2', kinds: [halt]}, *a]", "2 subscribers are named a"),
    ],
)
def test_a_bad_list_is_explained_without_its_values(text, message):
    with pytest.raises(InvalidInput, match=message) as raised:
        Settings.load(webhooks=text)
    assert "hunter2" not in str(raised.value)


def test_nothing_is_lost_when_redis_is_emptied_and_another_consumer_takes_over(
    tmp_path, kafka_server, namespace
):
    released = threading.Event()
    with (
        RedisServer(tmp_path / "redis") as redis,
        receiver() as chat,
        receiver(lambda post: released.wait(120) and 500) as stuck,
        receiver() as halts_only,
    ):
        subscribers = [
            {"name": "stuck", "url": stuck.url, "kinds": KINDS},
            {"name": "chat", "url": chat.url, "kinds": ["health", "halt", "ship"], "secret": SECRET},
        ]
        cluster = {"redis": redis.url, "kafka": kafka_server.bootstrap, "namespace": namespace}
        cluster |= {"archive": tmp_path / "archive", "partitions": 1}
        hooks = {"webhooks": json.dumps(subscribers), "webhook_url": halts_only.url, "log_level": "debug"}
        with Server(tmp_path / "node", **cluster) as node:
            with Consumer(tmp_path / "first", **cluster, **hooks) as first:
                eventually(lambda: "Consuming" in first.log)
                node.apply(json.dumps(one_layer(a=experiment(), b=experiment())))
                shown = {"type": "exposure", "experiment": "a", "phase": 1, "arm": "control"}
                events = [shown | {"unit": f"u{number}"} for number in range(1000)]
                node.client.post("/v1/events", json={"events": events}).raise_for_status()
                eventually(lambda: stuck.posts and "srm" in [body["check"] for body in chat.accepted])
                chat.answer = lambda post: 503
                node.admin.post("/v1/experiments/b/halt").raise_for_status()
                eventually(lambda: "Notifying chat failed" in first.log)
                first.kill()
            redis.flush()
            eventually(lambda: node.admin.post("/v1/experiments/b/ship", json={"arm": "control"}).is_success)
            chat.answer = lambda post: 204
            released.set()
            with Consumer(tmp_path / "second", **cluster, **hooks) as second:
                eventually(lambda: chat.accepted[-1]["event"] == "ship", timeout_s=90)
    assert [body["event"] for body in chat.accepted if body["event"] != "health"] == ["halt", "ship"]
    assert len({post.headers["webhook-id"] for post in chat.posts if post.body["event"] == "halt"}) == 1
    assert not halts_only.posts
    assert not [text for text in ("secret-path", SECRET) if text in first.log + second.log]
