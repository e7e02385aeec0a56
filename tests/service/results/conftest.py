from contextlib import closing

import pytest

from tests.service.results.aged import Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    with closing(site.store):
        try:
            yield site
            assert "from the archive failed" not in site.server.log and "Traceback" not in site.server.log
        finally:
            site.server.__exit__()
