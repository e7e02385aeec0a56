"""Hashes of string columns."""

import numpy as np
import pyarrow as pa
from pytest import approx

from evenhand_analysis.offline.reward_model import FOLDS
from evenhand_service.tables.keys import keys


def test_keys_tell_texts_apart_wherever_they_lie_in_an_array():
    texts = ["", "\0", "é", *("a" * n for n in range(1, 40)), *(f"user-{n:011d}" for n in range(100_000))]
    whole = keys([pa.array(texts)], len(texts))
    assert len(set(whole.tolist())) == len(texts)
    assert (keys([pa.array(texts)[5:30]], 25) == whole[5:30]).all()
    assert np.bincount(whole % FOLDS) / len(texts) == approx(0.2, abs=0.005)
    assert len(set(keys([pa.array(["ab", "a", None]), pa.array(["", "b", "ab"])], 3).tolist())) == 3
