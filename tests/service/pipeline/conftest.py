import pytest


@pytest.fixture(params=["path", "s3"])
def archive_location(request, tmp_path, monkeypatch):
    if request.param == "path":
        return str(tmp_path / "archive")
    server = request.getfixturevalue("s3_server")
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server.url
