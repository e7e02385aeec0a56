"""Real Apache Kafka in KRaft mode, from the jars that `make test` fetches with Maven."""

import subprocess

from tests.support.process import Process, free_port, listens
from tests.support.programs import CACHE, missing, program
from tests.support.tls import Certificates

USERNAME = "evenhand"
PASSWORD = "kafka-test-password"
_CLUSTER_ID = "evenhandTestClusterIdA"  # 16 bytes in base64url
_LOGIN = "org.apache.kafka.common.security"


def java(*arguments):
    executable = program("java", "install Java 17 or later and Maven, then run `make test`")
    if not (CACHE / "kafka").is_dir():
        missing("Kafka", "install Maven, then run `make test`")
    # The quick compiler and the simplest collector halve the CPU that starting a broker takes.
    options = ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]
    return [executable, *options, "-cp", f"{CACHE}/kafka/*", *map(str, arguments)]


class Broker(Process):
    def __init__(self, directory, port, properties, *, users=()):
        directory.mkdir(parents=True, exist_ok=True)
        self.port = port
        self._log_start = 0
        path = directory / "server.properties"
        properties = properties | {"log.dirs": directory / "data"}
        path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        formatting = java(
            "kafka.tools.StorageTool", "format", f"--cluster-id={_CLUSTER_ID}", "-c", path, *users
        )
        done = subprocess.run(formatting, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        super().__init__(java("kafka.Kafka", path), directory / "kafka.log")

    def start(self, *, wait=True):
        self._log_start = len(self.log) if self.log_path.exists() else 0
        return super().start(wait=wait)

    def ready(self):
        return listens(self.port) and "Kafka Server started" in self.log[self._log_start :]


class KafkaCluster:
    """`brokers[i]` has node id `i + 1`. `with` starts and kills them all.

    `secure` adds a SASL_SSL listener that takes PLAIN and both SCRAMs: see `secure_settings`. `authorize`
    denies that listener's user whatever no ACL grants; the plain listener may always do everything.
    """

    def __init__(self, directory, *, brokers=1, secure=False, authorize=False, properties=None):
        ports = [(free_port(), free_port(), free_port()) for _ in range(brokers)]
        self.bootstrap = ",".join(f"127.0.0.1:{plain}" for plain, _, _ in ports)
        self._secure_bootstrap = ",".join(f"127.0.0.1:{sasl}" for _, _, sasl in ports)
        shared = {
            "process.roles": "broker,controller",
            "controller.quorum.voters": ",".join(f"{n}@127.0.0.1:{p[1]}" for n, p in enumerate(ports, 1)),
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": brokers,
            "offsets.topic.num.partitions": 1,
            "min.insync.replicas": brokers // 2 + 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 2**22,
            # A killed broker cannot register again until its old session has expired.
            "broker.session.timeout.ms": 2000,
            "broker.heartbeat.interval.ms": 500,
        }
        users = []
        if secure:
            self._certificates = Certificates(directory)
            shared |= _security(self._certificates, authorize)
            for bits in (256, 512):
                users += ["--add-scram", f"SCRAM-SHA-{bits}=[name={USERNAME},password={PASSWORD}]"]
        self.brokers = []
        for node, (plain, controller, sasl) in enumerate(ports, 1):
            listeners = f"PLAINTEXT://127.0.0.1:{plain},CONTROLLER://127.0.0.1:{controller}"
            listeners += f",SASL_SSL://127.0.0.1:{sasl}" if secure else ""
            own = shared | {"node.id": node, "listeners": listeners} | (properties or {})
            self.brokers.append(Broker(directory / f"broker-{node}", plain, own, users=users))

    def secure_settings(self, mechanism="SCRAM-SHA-256"):
        """The settings that reach the SASL_SSL listener."""
        return {
            "kafka": self._secure_bootstrap,
            "kafka_tls": True,
            "kafka_ca_file": self._certificates.ca_file,
            "kafka_sasl_mechanism": mechanism,
            "kafka_username": USERNAME,
            "kafka_password": PASSWORD,
        }

    def start(self, *, wait=True):
        # No broker is ready before a majority is up, so all start before any is awaited.
        for broker in self.brokers:
            if not broker.running:
                broker.start(wait=False)
        try:
            for broker in self.brokers if wait else ():
                broker.wait_until_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        for broker in self.brokers:
            broker.kill()

    def freeze(self):
        for broker in self.brokers:
            broker.freeze()

    def thaw(self):
        for broker in self.brokers:
            broker.thaw()

    def restart(self, *, wait=True):
        self.kill()
        return self.start(wait=wait)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def _security(certificates, authorize):
    jaas = "listener.name.sasl_ssl.{}.sasl.jaas.config".format
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates.key_and_cert_file,
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        jaas("plain"): f'{_LOGIN}.plain.PlainLoginModule required user_{USERNAME}="{PASSWORD}";',
        jaas("scram-sha-256"): f"{_LOGIN}.scram.ScramLoginModule required;",
        jaas("scram-sha-512"): f"{_LOGIN}.scram.ScramLoginModule required;",
    }
    if authorize:
        properties["authorizer.class.name"] = "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
        properties["super.users"] = "User:ANONYMOUS"
    return properties
