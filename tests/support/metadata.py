"""A stand-in for EC2's instance metadata service on loopback, as it is with IMDSv2 required."""

import json
import secrets
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MetadataService:
    """A context manager. `url` is its endpoint, and `requests` lists each (method, path)."""

    def __init__(self, instance_id="i-0123456789abcdef0", instance_type="g6e.2xlarge", zone="us-east-1a"):
        identity = {"instanceId": instance_id, "instanceType": instance_type, "accountId": "123456789012"}
        identity |= {"availabilityZone": zone, "region": zone[:-1], "version": "2017-09-30"}
        self.pages = {"/latest/dynamic/instance-identity/document": json.dumps(identity)}
        self.tokens, self.requests = set(), []
        self.outage = None
        """An HTTP status to answer everything with."""

    def interrupt(self, action="terminate"):
        time = (datetime.now(UTC) + timedelta(minutes=2)).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.pages["/latest/meta-data/spot/instance-action"] = json.dumps({"action": action, "time": time})

    def answer(self, method, path, headers):
        self.requests.append((method, path))
        if self.outage:
            return self.outage, ""
        if method == "PUT":
            lifetime = headers.get("X-aws-ec2-metadata-token-ttl-seconds", "")
            if path != "/latest/api/token" or "X-Forwarded-For" in headers:
                return 403, ""
            if not (lifetime.isdigit() and 1 <= int(lifetime) <= 21600):
                return 400, ""
            self.tokens.add(token := secrets.token_urlsafe(42))
            return 200, token
        if headers.get("X-aws-ec2-metadata-token") not in self.tokens:
            return 401, ""
        return (200, self.pages[path]) if path in self.pages else (404, "")

    def __enter__(self):
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, text = service.answer(self.command, self.path, self.headers)
                self.send_response(status)
                self.send_header("Content-Length", str(len(text.encode())))
                self.end_headers()
                self.wfile.write(text.encode())

            do_PUT = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
