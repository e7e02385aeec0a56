"""A certificate authority of the test's own, and a certificate from it for loopback."""

import trustme
from cryptography.hazmat.primitives import serialization


class Certificates:
    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", "localhost")
        # Kafka reads only PKCS#8 keys.
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        self.ca_file = directory / "ca.pem"
        self.ca_file.write_bytes(authority.cert_pem.bytes())
        self.key_and_cert_file = directory / "server.pem"
        self.key_and_cert_file.write_bytes(key + issued.cert_chain_pems[0].bytes())
