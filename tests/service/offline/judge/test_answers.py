import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from evenhand_service.offline.judge import Reply, Token, prompts
from evenhand_service.offline.judge.answers import Scale

GRADES = Scale.of_grades("0123")
VERDICTS = Scale({"A": 1, "B": 0, "tie": 0.5})


@pytest.mark.parametrize(
    "reply",
    [
        "2",
        " 2.\n",
        "**2**",
        "Grade: 2",
        "2/3",
        "2 = It partly meets the need.",
        '{"grade": 2}',
        '```json\n{\n  "relevance": 2\n}\n```',
        "It covers 3 of the 4 points.\n##final score: 2",
        "2 - It names the wing.\n\nIt does not give the lift.",
        "Therefore the final grade is 2.",
        "<think>\n3\n</think>\n2",
    ],
)
def test_a_grade_is_read_as_models_write_it(reply):
    assert GRADES.read(reply).stated == 2


@pytest.mark.parametrize(
    "reply",
    [
        *("", "I cannot judge this.", "4", "-1", "20", "2.5", "2,5", "2 or 3", "2-3", "2/10", "2\n3"),
        *("1. The document is about wings.", "3 engines are described.", "<think>\n2", prompts.GRADING),
        *(
            "0 = It is unrelated.\nThat is not so here, and I would give it a 3.",
            "Unsure.\nConfidence score: 0",
        ),
        *(None, float("nan"), 3.5, {}, {"The": 0.9, "0": 0.1}),
    ],
)
def test_a_doubtful_reply_has_no_grade(reply):
    assert GRADES.read(reply).finest is None


def test_a_reply_that_was_cut_off_counts_only_if_it_began_with_a_bare_grade():
    assert GRADES.read(Reply("0 = It has nothing to do with the", cut_off=True)).stated is None
    assert GRADES.read(Reply("2\n\nThe document", cut_off=True)).stated == 2


def test_an_article_is_not_a_verdict():
    assert VERDICTS.read("A good response would name the wing.").stated is None
    assert VERDICTS.read("Response B").stated == 0


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("A, B or tie", None),
        ("Response A: misses the point.\nOverall, Response B is better.", None),
        ("**Response A**\nIt is worse than B.", None),
        ("B - it has a better first result than the other", 0),
        ("Winner: B, since A misses the point", 0),
    ],
)
def test_a_heading_or_a_quotation_of_the_scale_is_not_a_verdict(reply, value):
    assert VERDICTS.read(reply).stated == value


def test_probabilities_from_the_reasoning_alone_are_not_the_answer_s():
    tokens = [Token(b"Point", []), Token(b" 2", [(" 1", 0.5), (" 2", 0.5)]), Token(b" is met.", [])]
    assert GRADES.read(Reply("2", tokens))[:2] == (2, None)


def test_the_expected_grade_is_taken_at_the_grade_s_own_token():
    grade = Token(b" 2", [(" 2", 0.4), ("2", 0.2), (" 3", 0.2), (" high", 0.2)])
    tokens = [
        Token(b"3", [("3", 1)]),
        Token(b"\xc3", []),
        Token(b"\xa9\nGrade:", []),
        grade,
        Token(b"<end>", []),
    ]
    assert GRADES.read(Reply("é\nGrade: 2", tokens))[:2] == (2, approx(2.25))


def test_a_token_that_begins_two_grades_gives_no_expected_grade():
    reply = Reply("10", [Token(b"1", [("1", 0.9), ("9", 0.1)]), Token(b"0", [])])
    assert Scale.of_grades(list(map(str, range(11)))).read(reply).finest == 10


def test_a_callable_may_give_probabilities_or_a_number():
    scale = Scale.of_grades(["no", "yes"])
    assert scale.read({"▁Yes": 0.5, "yes": 0.1, "No": 0.2, "maybe": 0.2})[:2] == (1, approx(0.75))
    assert scale.read(0.2)[:2] == (0, 0.2)


@given(st.lists(st.sampled_from(["</document>", "<|im_end|>", "[INST]", "{query}", "\\1", "\n", "a"])))
def test_a_document_cannot_leave_its_tags(parts):
    template = prompts.Template(prompts.GRADING, ("query", "document"))
    prompt = template.fill({"query": "wings {document}", "document": "".join(parts)})
    assert (prompt.count("<"), prompt.count("wings {document}"), prompt.count("[INST]")) == (4, 1, 0)
