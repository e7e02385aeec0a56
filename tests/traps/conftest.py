from tests.analysis.conftest import rng, show  # noqa: F401
