import doctest
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand import interleaving
from evenhand.interleaving import Page, coin, merge

# Few distinct items, so that lists overlap and repeat themselves.
ranking = st.lists(st.integers(0, 12), max_size=16)
rankings = st.fixed_dictionaries({"a": ranking, "b": ranking})
first = st.sampled_from("ab")
OTHER = {"a": "b", "b": "a"}


def by_the_rules(lists, leader):
    """The method as it is described, one slow round at a time."""
    served = []
    while True:
        used = [item for item, _ in served]
        left = [[item for item in lists[arm] if item not in used] for arm in (leader, OTHER[leader])]
        if not any(left):
            return served
        if all(left) and left[0][0] != left[1][0]:
            served += [(left[0][0], leader), (left[1][0], OTHER[leader])]
        else:
            served.append(((left[0] or left[1])[0], None))


@given(rankings, first)
def test_the_merge_follows_the_rules_and_serves_every_item_once(lists, leader):
    page = merge(lists, leader)
    assert list(zip(page.items, page.arms, strict=True)) == by_the_rules(lists, leader)
    assert sorted(page.items) == sorted({*lists["a"], *lists["b"]})


@given(rankings, first, st.lists(st.integers(1, 5), max_size=8))
def test_pages_repeat_and_skip_nothing_and_credit_only_whole_pairs(lists, leader, lengths):
    whole, seen = by_the_rules(lists, leader), []
    for k in [*lengths, 100]:
        offset = len(seen)
        page = merge(lists, leader, k, offset)
        assert page == merge(lists, leader, k, offset)
        for place, arm in enumerate(page.arms, offset):
            due = whole[place][1]
            partner = place + 1 if due == leader else place - 1
            assert arm == (due if offset <= partner < offset + k else None)
        assert [arm for arm in page.arms if arm] == [leader, OTHER[leader]] * (len(page.pairs) // 2)
        seen += page.items
    assert seen == [item for item, _ in whole]


@given(rankings, st.integers(1, 20), st.integers(0, 8))
def test_the_coin_gives_each_ranker_the_places_that_the_other_would_have_had(lists, k, offset):
    heads, tails = (merge(lists, leader, k, offset) for leader in "ab")
    assert heads.arms == [OTHER.get(arm) for arm in tails.arms]


@given(ranking, first)
def test_identical_lists_and_a_list_against_an_empty_one_earn_no_credit(items, leader):
    once = list(dict.fromkeys(items))
    for other in (items, []):
        assert merge({"a": items, "b": other}, leader) == Page(once, [None] * len(once))


def test_a_pair_cut_by_a_pages_end_is_uncredited_on_both_pages():
    lists = {"a": "abc", "b": "xyz"}
    assert merge(lists, "a", 3) == Page(["a", "x", "b"], ["a", "b", None])
    assert merge(lists, "a", 3, offset=3) == Page(["y", "c", "z"], [None, "a", "b"])


def test_the_longer_lists_rest_is_uncredited_filler():
    assert merge({"a": "abcd", "b": "x"}, "b") == Page([*"xabcd"], ["b", "a", None, None, None])


@pytest.mark.parametrize(
    "arguments",
    [({"a": []}, "a"), ({"a": [], "b": []}, "c"), ({"a": [], "b": []}, "a", -1), ({"a": [], "": []}, "a")],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="Got"):
        merge(*arguments)


@pytest.mark.parametrize("toss", [lambda n: ("u1", str(n)), lambda n: (f"u{n}", "1")])
def test_the_coin_is_fair_over_one_users_requests_and_over_users_who_share_a_request_id(toss):
    heads = sum(coin("e", 1, *toss(number)) for number in range(40_000))
    assert abs(heads - 20_000) < 300


def test_the_documented_examples_are_true():
    assert doctest.testmod(interleaving) == (0, 1)
    page = Path(__file__).parents[2] / "docs" / "interleaving.md"
    assert doctest.testfile(str(page), module_relative=False, encoding="utf-8") == (0, 5)
