import json
import shutil
import socket
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from nntcli import InputError, Network
from tests.exchange.hub.checkpoints import llama, write_checkpoint
from tests.harness import nntcli

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def cache(monkeypatch):
    """Stands in for the hub's client: it copies the files asked for from the folder `hub`."""
    snapshot = Path("commit").absolute()
    snapshot.mkdir()

    def download(name, revision, allow_patterns):
        assert name == "owner/tiny" and revision in (None, snapshot.name)
        for path in Path("hub").iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return snapshot


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_only_the_files_that_are_needed_are_fetched(cache):
    config, tensors = llama()
    write_checkpoint(config, tensors, "hub")
    shard, index = "shard[1].safetensors", "model.safetensors.index.json"
    Path("hub/model.safetensors").rename(Path("hub", shard))
    Path("hub", index).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    for name in ("pytorch_model.bin", "modeling_own.py", "consolidated.safetensors"):
        Path("hub", name).touch()
    Network.from_pretrained("owner/tiny", input_shape=[4]).close()
    assert names_in(cache) == {"config.json", index, shard}
    assert "origin: owner/tiny" in Path("model.yaml").read_text()


def test_settings_are_refused_before_the_weights_are_fetched(cache):
    write_checkpoint(*llama(rope_scaling={"rope_type": "yarn"}), "hub")
    with pytest.raises(InputError, match="yarn"):
        Network.from_pretrained("owner/tiny")
    assert names_in(cache) == {"config.json"}


def import_from(port):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": "home", "HF_HUB_OFFLINE": "0"}
    hub |= {"HF_HUB_CACHE": "home/hub", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}
    message = nntcli("import", "owner/tiny", status=2, **hub).stderr
    assert names_in(Path()) <= {"home"}
    return message


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "this model is gated. Accept its terms"),
        (401, "RepoNotFound", "no such folder, and the hub offers no model of this name"),
    ],
)
def test_the_refusals_of_a_hub_are_explained(status, code, message):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert message in import_from(server.server_port)
        finally:
            server.shutdown()


def test_an_unreachable_hub_is_explained():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it does not listen
        assert "cannot be fetched from the hub" in import_from(closed.getsockname()[1])
