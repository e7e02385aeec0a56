"""A real OpenID provider. It is on `localhost`, which to a browser is another site than 127.0.0.1."""

import json

import httpx

from tests.support.process import Process, free_port, listens
from tests.support.programs import CACHE, ROOT, missing, program

CLIENT_ID, CLIENT_SECRET = "evenhand", "the-client-secret"


class OpenIdProvider(Process):
    """`accounts` has each login's claims."""

    def __init__(self, directory, accounts):
        if not (CACHE / "openid/package.json").exists():
            missing("oidc-provider", "install Node.js and npm, or micromamba, and run `make test`")
        directory.mkdir(parents=True)
        (directory / "node_modules").symlink_to(CACHE / "openid/node_modules")
        (directory / "provider.mjs").write_text((ROOT / "tests/support/openid/provider.mjs").read_text())
        self.port, self._accounts = free_port(), accounts
        self.issuer = f"http://localhost:{self.port}"
        super().__init__([program("node"), directory / "provider.mjs"], directory / "provider.log")

    def registering(self, redirect_uri):
        client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "redirect_uris": [redirect_uri]}
        self.command.append(json.dumps({"port": self.port, "client": client, "accounts": self._accounts}))
        return self

    def ready(self):
        return listens(self.port)

    def control(self, **asked):
        """`rotate` replaces the key. Until the next call, ID tokens get these `claims`, or are signed with
        the `withdrawn_key`, under its own id or the `current_kid`."""
        url = f"http://127.0.0.1:{self.port}/control"
        httpx.post(url, json=asked, trust_env=False, verify=False, timeout=30).raise_for_status()
