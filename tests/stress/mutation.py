"""Damaged copies of valid input, for fuzzing."""

from hypothesis import strategies as st

SYNTAX = [
    *b"{ } [ ] , : ' \" # | > ? - &a *a <<: !t %TAG --- null 1e999 -0 0x1F .nan \\ud800 \\0".split(),
    *(b"\n", b"\t", b"\r", b"\n<<: *a\n", b"9" * 30, "\u2028".encode(), "\ufeff".encode()),
]


@st.composite
def mutated(draw, data, fragments):
    """Up to three stretches replaced by nothing, by noise, by a fragment or by another part of the data."""
    chance = draw(st.randoms(use_true_random=True))
    for _ in range(chance.randint(1, 3)):
        start, source = chance.randint(0, len(data)), chance.randint(0, len(data))
        copied = data[source : source + chance.randint(1, 200)]
        new = chance.choice([b"", chance.randbytes(chance.randint(1, 4)), chance.choice(fragments), copied])
        data = data[:start] + new + data[start + chance.choice([0, len(new), chance.randint(1, 30)]) :]
    return data


_AWKWARD = [
    *(each.decode() for each in SYNTAX),
    *"\0 \x1b\x7f\x85\xa0\\%=$é😀",
    "<<",
    "true",
    "no",
    "1.10",
    "007",
]
TEXTS = st.lists(st.sampled_from(_AWKWARD) | st.text(max_size=3), max_size=4).map("".join)
"""Text that some format would take for syntax."""
