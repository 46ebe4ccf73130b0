"""hf:// addresses, against a local imitation of the Hub."""

import hashlib
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import standins
import tenuto
from tenuto.checkpoints.upstream.hub import HubPath
from upstream import case, weights

constants = pytest.importorskip("huggingface_hub.constants", reason="needs the hub extra")


def allow_only(allowed, monkeypatch):
    """Fail the test before a name is looked up or a connection is opened, unless it is for this host and port.

    The redirect sets the client's constants, which a new release may ignore. It would then ask the real Hub.
    """
    look_up, connect = socket.getaddrinfo, socket.socket.connect

    def check(address):
        if address != allowed:
            pytest.fail(f"The redirect to the local server did not take: the client asked for {address}.")

    def checked_look_up(host, port, *arguments, **options):
        check((host, port))
        return look_up(host, port, *arguments, **options)

    def checked_connect(self, address):
        check(address)
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", checked_look_up)
    monkeypatch.setattr(socket.socket, "connect", checked_connect)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the repository me/vocoder, which has the revisions main and v2. Only v2 has a model."""
    files = {"model.pth": {"generator": weights("hifigan_v3")}, "config.json": case("hifigan_v3")["config"]}
    standins.save(tmp_path / "v2/deep", files)
    (tmp_path / "main").mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, _, repo, _, revision, name = [*self.path.split("/", 5), *[""] * 4][:6]
            file, headers = tmp_path / revision / name, {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
            errors = {
                "Unknown": repo == "mirrored",  # a 404 without one of the Hub's error codes
                "GatedRepo": repo == "gated",
                "RepoNotFound": repo != "vocoder",
                "RevisionNotFound": not (tmp_path / revision).is_dir(),
                "EntryNotFound": not file.is_file(),
            }
            error = next((code for code in errors if errors[code]), None)
            body = b"" if error else file.read_bytes()
            headers |= {"X-Error-Code": error} if error else {"ETag": hashlib.sha1(body).hexdigest()}
            self.send_response(401 if error == "GatedRepo" else 404 if error else 200)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" and not server.drops_downloads else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.drops_downloads = False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        allow_only(server.server_address, monkeypatch)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("hf://a/b/", ("model", "a/b", None, "")),
        ("hf://models/a/b@v1.0", ("model", "a/b", "v1.0", "")),
        ("hf://datasets/a/b@refs/pr/3/c/d@e.ckpt", ("dataset", "a/b", "refs/pr/3", "c/d@e.ckpt")),
        ("hf://spaces/a/b@my%2Fbranch/G_1.pth", ("space", "a/b", "my/branch", "G_1.pth")),
    ],
)
def test_addresses(address, expected):
    assert HubPath.parse(address) == expected


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://me", "not a Hub address"),
        ("hf://me/absent", "from me/absent: .*Repository Not Found"),
        ("hf://me/gated/model.pth", "Cannot access gated repo"),
        ("hf://me/mirrored/model.pth", "has no file model.pth"),
        ("hf://me/vocoder@v9", "Revision Not Found"),
        ("hf://me/vocoder/deep/model.pth", "has no file deep/model.pth"),
    ],
)
def test_each_failure_has_its_own_message(server, address, message):
    with pytest.raises(tenuto.TenutoError, match=message):
        tenuto.load(address)


def test_a_revision_is_downloaded_and_then_needs_no_network(server, monkeypatch):
    assert tenuto.load("hf://me/vocoder@v2/deep", "cpu").sample_rate == 22050
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert tenuto.load("hf://me/vocoder@v2/deep", "cpu").sample_rate == 22050
    with pytest.raises(tenuto.TenutoError, match="Could not reach the Hub"):
        tenuto.load("hf://me/vocoder@v2/other.pth")


def test_a_redirect_that_does_not_take_fails_and_sends_nothing(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:  # in place of the real Hub
        endpoint = f"http://127.0.0.1:{other.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        with pytest.raises(pytest.fail.Exception, match="did not take"):
            tenuto.load("hf://me/vocoder@v2/deep")
        with socket.socket() as client, pytest.raises(pytest.fail.Exception, match="did not take"):
            client.connect(other.getsockname())
        connections, _, _ = select.select([other], [], [], 0)
        assert not connections


def test_a_refused_connection_is_called_a_network_failure(server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    server.shutdown(), server.server_close()
    with pytest.raises(tenuto.TenutoError, match="Could not reach the Hub"):
        tenuto.load("hf://me/vocoder@v2/deep/model.pth")


def test_a_dropped_download_gets_a_message(server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    server.drops_downloads = True
    with pytest.raises(tenuto.TenutoError, match=r"Could not get deep/model\.pth from me/vocoder"):
        tenuto.load("hf://me/vocoder@v2/deep/model.pth")
