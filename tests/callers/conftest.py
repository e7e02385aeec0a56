import pytest

from tests.callers.toolchains import LANGUAGES, build, example


@pytest.fixture(params=LANGUAGES)
def language(request):
    return request.param


@pytest.fixture(scope="session")
def _built():
    return {}


@pytest.fixture
def patient(language, _built, tmp_path_factory):
    """The command for the manual's client, with a deadline that a busy machine cannot miss."""
    if language not in _built:
        source = example(language)
        assert source.count(" = 500") == 1
        _built[language] = build(
            language, source.replace(" = 500", " = 60000"), tmp_path_factory.mktemp(language)
        )
    return _built[language]
