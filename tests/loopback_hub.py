"""As much of the Hub's HTTP interface as the real client needs to push and to download, in memory, on loopback."""

import base64
import hashlib
import json
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_loopback_secret"
REPO = r"([^/]+/[^/]+?)"


class Refusal(Exception):
    def __init__(self, status, code="", **body):
        self.status, self.code, self.body = status, code, {"error": code or f"status {status}"} | body


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)  # id to {path: bytes}
    branches: dict = field(default_factory=dict)

    def commit(self, branch, files):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files.items()))).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def resolve(self, revision):
        sha = self.branches.get(revision or "main", revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def repository(self, name, write=False):
        repository = self.server.repositories.get(name)
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repository is None or (repository.private and not signed_in):
            raise Refusal(404 if signed_in else 401, "RepoNotFound")
        if write and not signed_in:
            raise Refusal(401)
        return repository

    def whoami(self):
        return {"name": "team"}

    def create(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refusal(401)
        asked = json.loads(self.body)
        name = f"{asked.get('organization') or 'team'}/{asked['name']}"
        if name in self.server.repositories:
            raise Refusal(409, url=f"{self.server.url}/{name}")
        repository = Repository(bool(asked.get("private") or asked.get("visibility") == "private"))
        repository.commit("main", {".gitattributes": b"*.safetensors filter=lfs\n"})
        self.server.repositories[name] = repository
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        self.server.validated.append(json.loads(self.body)["content"])
        return {}

    def branch(self, name, branch):
        repository = self.repository(name, write=True)
        if branch in repository.branches:
            raise Refusal(409)
        repository.branches[branch] = repository.resolve(json.loads(self.body).get("startingPoint"))
        return {}

    def preupload(self, name, _):
        self.repository(name, write=True)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
        return {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes)]}

    def batch(self, _):
        objects = json.loads(self.body)["objects"]
        return {
            "objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{o['oid']}"}}} for o in objects]
        }

    def store(self, oid):
        self.server.large_files[oid] = self.body
        return {}

    def commit(self, name, branch):
        repository = self.repository(name, write=True)
        files = dict(repository.files(branch))
        for key, value in ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())):
            if key == "header" and value.get("parentCommit") not in (None, repository.resolve(branch)):
                raise Refusal(412, error="A commit has happened since.")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        sha = repository.commit(branch, files)
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/{name}/commit/{sha}"}

    def info(self, name, revision):
        repository = self.repository(name)
        siblings = [{"rfilename": path} for path in repository.files(revision)]
        facts = {"id": name, "sha": repository.resolve(revision), "private": repository.private, "tags": []}
        return facts | {"siblings": siblings}

    def tree(self, name, revision, folder):
        files = self.repository(name).files(revision)
        if folder:
            raise Refusal(404, "EntryNotFound")
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    def download(self, name, revision, path):
        repository = self.repository(name)
        self.reply_headers["X-Repo-Commit"] = repository.resolve(revision)
        if path not in repository.files(revision):
            raise Refusal(404, "EntryNotFound")
        self.reply_headers["ETag"] = f'"{hashlib.sha1(repository.files(revision)[path]).hexdigest()}"'
        return repository.files(revision)[path]

    routes = {
        "GET /api/whoami-v2": whoami,
        "POST /api/repos/create": create,
        "POST /api/validate-yaml": validate,
        f"POST /api/models/{REPO}/branch/(.+)": branch,
        f"POST /api/models/{REPO}/preupload/(.+)": preupload,
        rf"POST /{REPO}\.git/info/lfs/objects/batch": batch,
        "PUT /lfs/(.+)": store,
        f"POST /api/models/{REPO}/commit/(.+)": commit,
        f"GET /api/models/{REPO}(?:/revision/(.+))?": info,
        f"GET /api/models/{REPO}/tree/([^/]+)(/.+)?": tree,
        f"(?:GET|HEAD) /{REPO}/resolve/([^/]+)/(.+)": download,
    }

    def answer(self):
        request = f"{self.command} {urlsplit(self.path).path}"
        self.body, self.reply_headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        try:
            self.server.before(request)
            found = [(route, m) for pattern, route in self.routes.items() if (m := re.fullmatch(pattern, request))]
            if not found:
                raise Refusal(404)
            route, match = found[0]
            status, reply = 200, route(self, *(part and unquote(part) for part in match.groups()))
        except Refusal as refusal:
            status, reply = refusal.status, refusal.body
            self.reply_headers["X-Error-Code"] = refusal.code
        except ConnectionAbortedError:
            return
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (self.reply_headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = answer


class LoopbackHub(ThreadingHTTPServer):
    """A test may replace `before`, which sees each request, and raise a Refusal or ConnectionAbortedError there."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.validated = {}, {}, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def before(self, request):
        pass

    def handle_error(self, request, client_address):
        """A client may hang up on a slow answer. The traceback would land in the output of a later test."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)
