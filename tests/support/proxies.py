"""nginx and Traefik in front of one server on loopback, with no setting that changes how they forward."""

import httpx

from tests.support.process import Process, free_port
from tests.support.programs import program

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {upstream}; }}
    }}
}}
"""
TRAEFIK = """
http:
  routers:
    all: {{rule: "PathPrefix(`/`)", service: upstream}}
  services:
    upstream: {{loadBalancer: {{servers: [{{url: "{upstream}"}}]}}}}
"""


class Proxy(Process):
    def __init__(self, command, directory, port):
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(command, directory / "proxy.log", cwd=directory)

    def ready(self):
        try:
            return httpx.get(f"{self.url}/healthz", trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False


def nginx(directory, upstream):
    port, config = free_port(), directory / "nginx.conf"
    config.write_text(NGINX.format(port=port, upstream=upstream))
    return Proxy(
        [program("nginx", "install it, or run `make test` on Debian"), "-p", directory, "-c", config],
        directory,
        port,
    )


def traefik(directory, upstream):
    port, config = free_port(), directory / "traefik-routes.yml"
    config.write_text(TRAEFIK.format(upstream=upstream))
    options = [f"--entrypoints.web.address=127.0.0.1:{port}", f"--providers.file.filename={config}"]
    return Proxy([program("traefik"), *options, "--global.checknewversion=false"], directory, port)
