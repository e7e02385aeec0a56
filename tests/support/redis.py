"""A real redis-server."""

from contextlib import contextmanager

import redis

from tests.support.process import Process, free_port
from tests.support.programs import program
from tests.support.tls import Certificates
from tests.support.waiting import eventually


class RedisServer(Process):
    """Unless `durable`, a restart brings back only what `save` last wrote: that is how a test rewinds it."""

    def __init__(self, directory, *, durable=False, password=None, tls=False):
        directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        self.password = password
        self.ca_file = None
        command = [program("redis-server", "install the redis-server package")]
        command += ["--bind", "127.0.0.1", "--dir", directory, "--save", ""]
        command += ["--appendonly", "yes" if durable else "no", "--requirepass", password or ""]
        if tls:
            certificates = Certificates(directory)
            self.ca_file, identity = certificates.ca_file, certificates.key_and_cert_file
            command += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            command += ["--tls-cert-file", identity, "--tls-key-file", identity]
        else:
            command += ["--port", self.port]
        super().__init__(command, directory / "redis.log")

    def call(self, *command):
        tls = {"ssl_ca_certs": str(self.ca_file)} if self.ca_file else {}
        with redis.Redis.from_url(self.url, password=self.password, socket_timeout=10, **tls) as client:
            return client.execute_command(*command)

    def ready(self):
        try:
            return self.call("PING")
        except redis.ConnectionError:
            return False

    def flush(self):
        self.call("FLUSHALL")

    def save(self):
        self.call("SAVE")

    @contextmanager
    def failover(self, *, lagging=lambda: None, follow=True):
        """Promote a replica and give it this address. From then on, this object is the new primary.

        The old primary keeps its connections until the block ends, as a replica that may not `follow` the new
        one. Whatever is written during `lagging` never reaches the new primary.
        """
        other = RedisServer(self.log_path.parent)
        with other:
            self.call("CONFIG", "SET", "repl-diskless-sync-delay", 0)
            other.call("REPLICAOF", "127.0.0.1", self.port)
            eventually(lambda: other.call("INFO")["master_link_status"] == "up")
            other.call("REPLICAOF", "NO", "ONE")
            lagging()
            if not follow:
                self.call("CONFIG", "SET", "masterauth", "wrong", "masteruser", "nobody")
            # Changing a server's port leaves its connections open.
            with redis.Redis.from_url(self.url, socket_timeout=10) as old:
                old.config_set("port", free_port())
                other.call("CONFIG", "SET", "port", self.port)
                old.replicaof("127.0.0.1", self.port)
            self._child, other._child = other._child, self._child
            yield
