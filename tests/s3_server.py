"""moto's S3 server on loopback, behind a layer that records requests and can fail them."""

import logging
import os
import threading
from dataclasses import dataclass

import s3fs
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

ACCESS_KEY, SECRET_KEY = "AKIATESTACCESSKEY123", "test/secret+key0123456789"


@dataclass(frozen=True)
class Exchange:
    method: str
    path: str
    status: int
    bytes_sent: int


def failure(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code} from the test server</Message></Error>"
    return Response(body, status, mimetype="application/xml")


class S3Server:
    """Set `intercept(request, forward)` to answer in moto's place. `forward()` gives moto's own answer."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._one_at_a_time = threading.Lock()  # moto's conditional write is a look and then a write
        self._server = make_server("127.0.0.1", 0, Request.application(self._answer), threaded=True)
        self._buckets = 0
        self.intercept = None
        self.exchanges = []
        url = f"http://127.0.0.1:{self._server.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ENDPOINT_URL_S3": url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # botocore's retries would hide ours
        }
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def new_bucket(self, monkeypatch):
        """Points this process and its children at the server. Gives a client and an empty bucket's URL."""
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        self.intercept = None
        self._buckets += 1
        client, bucket = s3fs.S3FileSystem(use_listings_cache=False), f"bucket-{self._server.port}-{self._buckets}"
        client.mkdir(bucket)
        self.exchanges.clear()
        return client, f"s3://{bucket}"

    def close(self):
        self._server.shutdown()

    def _answer(self, request):
        def forward():
            with self._one_at_a_time:
                return Response.from_app(self._moto, request.environ, buffered=True)

        response = self.intercept(request, forward) if self.intercept else forward()
        size = sum(map(len, response.response))
        self.exchanges.append(Exchange(request.method, request.path, response.status_code, size))
        return response
