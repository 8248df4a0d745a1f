"""Enough of the W&B service, on loopback, for the real client, `wandb sweep` and `wandb agent`."""

import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "maddpg", "entity": {"id": "e", "name": "me"}}


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    exit_code: int | None = None

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}

    @property
    def history(self):
        return [json.loads(line) for line in self.lines]

    def column(self, key):
        return [row[key] for row in self.history if key in row]


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.uploads = defaultdict(Run), {}
        self.sweep, self.trials = None, []  # the sweep's YAML, and the values to hand out
        self.stopped = set()  # the display names of runs whose Stop button is pressed
        self.silent = False  # an outage: requests get no answer
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def graphql(self, operation, given):
        match operation:
            case "Viewer" | "GetViewer":
                viewer = {"id": "u", "entity": "me", "username": "me", "name": "me", "flags": "{}"}
                nothing = dict.fromkeys(("email", "admin", "deletedAt", "apiKeys", "teams"))
                return {"viewer": viewer | nothing}
            case "UpsertSweep":
                self.sweep = given["config"]
                sweep = {"name": "sweep1", "project": PROJECT}
                return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat":
                return {"agentHeartbeat": {"commands": json.dumps(self._next_trial(given))}}
            case "UpsertBucket":
                name = given.get("name") or given["id"]
                self.runs[name].fields |= {k: v for k, v in given.items() if v is not None}
                bucket = {"id": name, "name": name, "project": PROJECT}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "RunResumeStatus":
                return {"model": PROJECT | {"bucket": self._resume_status(given["name"])}}
            case "RunStoppedStatus":
                return {"project": {"run": {"stopped": self._is_stopped(given["runId"])}}}
            case "CreateRunFiles":
                files = [self._place(name) for name in given["files"]]
                return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":
                artifact = {"id": "a", "state": "PENDING", "artifactSequence": {}}
                return {"createArtifact": {"artifact": artifact}}
            case "CreateArtifactManifest" | "UpdateArtifactManifest":
                manifest = {"artifactManifest": {"id": "m", "file": self._place("manifest")}}
                return {operation[0].lower() + operation[1:]: manifest}
            case "CreateArtifactFiles":
                names = (f"artifact/{file['name']}" for file in given["input"]["artifactFiles"])
                edges = [{"node": self._place(name) | {"artifact": {"id": "a"}}} for name in names]
                return {"createArtifactFiles": {"files": {"edges": edges}}}
        return {}

    def stream(self, name, body):
        run = self.runs[name]
        if chunk := body.get("files", {}).get("wandb-history.jsonl"):
            run.lines[chunk["offset"] :] = chunk["content"]
        if body.get("complete"):
            run.exit_code = body["exitcode"]
        return {"stopped": self._is_stopped(name)}

    def _is_stopped(self, name):
        return self.runs[name].fields.get("displayName") in self.stopped

    def _next_trial(self, given):
        if json.loads(given["runState"]) or not self.trials:
            return []
        name, values = self.trials.pop(0)
        return [{"type": "run", "run_id": name, "program": "scripts/train.py", "args": values}]

    def _resume_status(self, name):
        if name not in self.runs:
            return None
        lines = self.runs[name].lines
        return {
            **{"id": name, "name": name, "config": "{}", "summaryMetrics": "{}"},
            **{"historyLineCount": len(lines), "historyTail": json.dumps(lines[-1:])},
            **{"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"},
            "wandbConfig": '{"t": 1}',
        }

    def _place(self, name):
        return {"name": name, "uploadUrl": f"{self.url}/upload/{name}", "uploadHeaders": []}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        server, answer = self.server, {}
        if server.silent:
            server.closing.wait()
            return
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            answer = {"data": server.graphql(operation, request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            answer = server.stream(self.path.split("/")[-2], json.loads(body))
        elif self.path.startswith("/upload/"):
            server.uploads[self.path.removeprefix("/upload/")] = body
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass
