"""A real S3-compatible server: SeaweedFS."""

import json
import os

from pyarrow.fs import S3FileSystem

from tests.support.process import Process, free_port, listens
from tests.support.programs import program

ACCESS_KEY = "evenhand"
SECRET_KEY = "s3-test-secret"


class S3Server(Process):
    """Starts with one bucket. Give a process `archive=server.url`, and `server.variables` in its `env`."""

    def __init__(self, directory):
        directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.bucket = "archive"
        self.url = f"s3://{self.bucket}?scheme=http&endpoint_override=127.0.0.1:{self.port}&region=us-east-1"
        # Without the last, the AWS library may ask a cloud's metadata address for a region.
        self.variables = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
        command += ["-volume.minFreeSpace=0", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
        command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
        for part in ("master", "volume", "filer", "s3"):
            port = self.port if part == "s3" else free_port()
            command += [f"-{part}.port={port}", f"-{part}.port.grpc={free_port()}"]
        super().__init__(command, directory / "s3.log", cwd=directory)

    def filesystem(self):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        return S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{self.port}",
            allow_bucket_creation=True,
        )

    def ready(self):
        """Once an object can be written: the port opens before there is a volume to hold one."""
        if not listens(self.port):
            return False
        try:
            filesystem = self.filesystem()
            filesystem.create_dir(self.bucket)
            with filesystem.open_output_stream(f"{self.bucket}/ready") as stream:
                stream.write(b"ready")
            filesystem.delete_file(f"{self.bucket}/ready")
        except OSError:
            return False
        return True
