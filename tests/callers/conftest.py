import pytest

from tests.callers.toolchains import LANGUAGES


@pytest.fixture(scope="module", params=LANGUAGES)
def language(request):
    return request.param
