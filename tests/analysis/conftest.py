import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)


@pytest.fixture
def show(capsys):
    """Prints a measured figure, whether or not output is captured."""

    def show(line):
        with capsys.disabled():
            print(f"\n{line}", end=" ")

    return show
