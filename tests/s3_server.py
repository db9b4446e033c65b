"""A real S3 server on loopback: SeaweedFS, whose `weed` is looked for in .venv-s3/bin and on the PATH.

from s3_server import s3  # noqa: F401

def test_it(s3):
    url = s3.folder()  # s3://trainsheet/<new name>. The environment, which subprocesses inherit, points at the server
    with s3.away():    # every connection is cut
        ...
"""

import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support import ROOT

BUCKET, KEY, SECRET = "trainsheet", "test-key", "test/secret+0123456789"


def find_weed():
    return shutil.which("weed", path=f"{ROOT / '.venv-s3/bin'}{os.pathsep}{os.environ['PATH']}")


def free_ports():
    """Below those that the system hands out, or another test's socket could take one while the server is dead."""
    for port in random.Random().sample(range(20000, 32768), 1000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


class Server:
    """Clients reach it through a relay, so that an outage begins and ends at once. `kill` ends the real thing."""

    def __init__(self, home):
        self.home, self.process, self._open = Path(home), None, set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
        self.ports, self._up = dict(zip(names, free_ports(), strict=False)), True
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.env["AWS_ENDPOINT_URL_S3"] = self.env["AWS_ENDPOINT_URL"]
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self):
        def pump(source, sink):
            with suppress(OSError):
                while data := source.recv(1 << 18):
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
            self._open.discard(source)
            source.close()

        with suppress(OSError):
            while client := self._listener.accept()[0]:
                try:
                    if not self._up:
                        raise ConnectionRefusedError
                    server = socket.create_connection(("127.0.0.1", self.ports["s3.port"]))
                except OSError:
                    client.close()
                    continue
                for pair in ((client, server), (server, client)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._open.add(pair[0])
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    def client(self):
        import s3fs

        return s3fs.S3FileSystem(
            endpoint_url=self.env["AWS_ENDPOINT_URL"], key=KEY, secret=SECRET, use_listings_cache=False,
            client_kwargs={"region_name": "us-east-1"}, skip_instance_cache=True,
        )  # fmt: skip

    def start(self):
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self.home / "users.json").write_text(json.dumps({"identities": [user]}))
        options = self.ports | {"dir": self.home, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true"}
        options |= {"master.telemetry": "false", "s3.port.iceberg": 0, "s3.config": self.home / "users.json"}
        options |= {"master.volumeSizeLimitMB": 256, "volume.max": 32, "volume.minFreeSpace": "50MiB"}
        options |= {"filer.localSocket": self.home / "filer.sock", "s3.localSocket": self.home / "s3.sock"}
        options |= {"master.peers": "none"}  # no election to wait for
        with (self.home / "log").open("a") as log:
            command = [find_weed(), "server", *(f"-{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.home)
        deadline, client = time.monotonic() + 180, self.client()
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.ports["s3.port"])).close()
                if not client.exists(BUCKET):
                    client.mkdir(BUCKET)
                client.pipe_file(f"{BUCKET}/ready", b"x" * 4096)
                return
            except Exception:
                log = (self.home / "log").read_text()[-3000:]
                assert self.process.poll() is None and time.monotonic() < deadline, log
                time.sleep(0.2)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            for part in ("master", "volume", "filer", "s3"):  # no flag moves these
                Path(f"/tmp/seaweedfs-{part}-grpc-{self.ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def folder(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"

    def cut(self):
        self._up = False
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._up = True

    @contextmanager
    def away(self):
        self.cut()
        try:
            yield
        finally:
            self.mend()


@contextmanager
def serving():
    """A started server, with this process's environment pointing at it."""
    with tempfile.TemporaryDirectory(prefix="s3-") as home, pytest.MonkeyPatch.context() as patch:
        server = Server(home)
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in server.env.items():
            patch.setenv(name, value)
        try:
            server.start()
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def s3():
    if not find_weed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS: make venv-s3")
    with serving() as server:
        yield server
