import pytest

from tests.support.s3 import S3Server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["path", "s3"])
def archive_location(request, tmp_path, monkeypatch):
    if request.param == "path":
        return str(tmp_path / "archive")
    server = request.getfixturevalue("s3_server")
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server.url
