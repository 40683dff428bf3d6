"""Finding a model's files: on a hub whose branch moves, and among files that are not ONNX."""

import hashlib
import io
import os
import pickle
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import onnx
import pytest
from huggingface_hub import constants, file_download

import inferd
import small_models
from inferd import sources

OLD, NEW = "a" * 40, "b" * 40
URL = "hf://owner/repository/onnx/model.onnx"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4096\n"


def save_with_weights(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    model = onnx.load_from_string(small_models.matmul(32, seed))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")


class Hub(BaseHTTPRequestHandler):
    """Its branch moves from `OLD` to `NEW` as soon as one file has been downloaded."""

    def do_HEAD(self):
        server, (_, _, _, _, revision, file) = self.server, self.path.split("/", 5)
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo", "Content-Length": 0})
        commit = server.main if revision == "main" else revision
        if not (path := server.folder / commit / file).exists():
            return self.reply(404, {"Content-Length": 0})
        self.content = path.read_bytes()
        etag = hashlib.sha256(self.content).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": etag, "Content-Length": len(self.content)}
        return self.reply(200, headers)

    def do_GET(self):
        if "/resolve/" not in self.path:
            return self.reply(404, {"Content-Length": 0})
        self.do_HEAD()
        self.server.main = NEW
        return self.wfile.write(self.content)

    def reply(self, status, headers):
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for seed, commit in enumerate((OLD, NEW)):
        save_with_weights(tmp_path / commit / "onnx", seed)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.main, server.token = tmp_path, OLD, None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in constants, file_download:  # Releases differ in which one they read.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", url, raising=False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(source):
    return [local.file for local in sources.resolve(source).files]


def test_all_files_come_from_one_commit_while_the_branch_moves(hub, tmp_path, monkeypatch):
    old, new = files_of(tmp_path / OLD), files_of(tmp_path / NEW)
    assert old != new
    assert files_of(URL) == old
    assert files_of(URL) == new
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.shutdown()
    hub.server_close()
    assert files_of(URL) == new


def test_a_service_is_told_where_to_put_the_token_for_a_gated_model(hub, tmp_path, monkeypatch):
    hub.token = "hf_made_up"
    with pytest.raises(inferd.NotFound, match=r"is gated; .* `hf auth login`"):
        sources.resolve(URL)
    monkeypatch.setenv("SYSTEMD_EXEC_PID", str(os.getpid()))
    with pytest.raises(inferd.NotFound, match=r"is gated; .* reload the service") as caught:
        sources.resolve(URL)
    assert f"save an access token in {tmp_path / 'token'}," in str(caught.value)
    (tmp_path / "token").write_text(hub.token + "\n")
    assert files_of(URL) == files_of(tmp_path / OLD)


def test_weights_on_the_hub_are_refused_before_they_are_downloaded(hub):
    with pytest.raises(inferd.LoadFailed, match=r"is safetensors weights.*optimum-cli export"):
        sources.resolve("hf://owner/repository/model.safetensors")


@pytest.mark.parametrize("file", ["model.onnx", "weights.bin"])
def test_a_git_lfs_pointer_is_named(tmp_path, file):
    save_with_weights(tmp_path)
    (tmp_path / file).write_bytes(POINTER)
    with pytest.raises(inferd.LoadFailed, match=f"{file} is a Git LFS pointer.*`git lfs pull`"):
        sources.resolve(tmp_path)


def zipped(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(member, "")
    return data.getvalue()


FOREIGN = {
    "model.safetensors": (b'\x08\0\0\0\0\0\0\0{"w":{}}', "safetensors weights"),
    "model.pt": (zipped("model/data.pkl"), "a PyTorch checkpoint"),
    "pytorch_model.bin": (pickle.dumps({}, 2), "a PyTorch checkpoint"),
    "model.gguf": (b"GGUF\3\0\0\0", "a GGUF model"),
    "model.keras": (zipped("metadata.json"), "a Keras model"),
    "model.tflite": (b"\x1c\0\0\0TFL3", "a TensorFlow Lite model"),
}


@pytest.mark.parametrize("file", FOREIGN)
def test_a_model_in_another_format_is_named_with_the_way_to_onnx(tmp_path, file):
    content, what = FOREIGN[file]
    (tmp_path / file).write_bytes(content)
    for source, error in ((tmp_path / file, inferd.LoadFailed), (tmp_path, inferd.NotFound)):
        with pytest.raises(error, match=rf"{re.escape(file)} .*{what}.*load the \.onnx file"):
            sources.resolve(source)


def test_an_onnx_file_is_taken_under_any_name(tmp_path):
    (path := tmp_path / "model.bin").write_bytes(small_models.relu())
    assert [file.name for file in files_of(path)] == ["model.bin"]


def test_a_folders_ort_file_is_found_if_it_has_no_onnx_file(tmp_path):
    save_with_weights(tmp_path / "elsewhere")
    # A field that ONNX does not know, so that this would parse as the model with its side file.
    data = b"\xfa\x7f\x05\0ORTM" + (tmp_path / "elsewhere" / "model.onnx").read_bytes()
    (folder := tmp_path / "models").mkdir()
    (folder / "net.ort").write_bytes(data)
    assert [file.name for file in files_of(folder)] == ["net.ort"]
    (folder / "net.onnx").write_bytes(small_models.relu())
    assert [file.name for file in files_of(folder)] == ["net.onnx"]


def test_a_sentence_transformer_without_onnx_is_told_the_export_that_keeps_its_pooling(tmp_path):
    (tmp_path / "modules.json").touch()
    with pytest.raises(inferd.NotFound, match='backend="onnx"'):
        sources.resolve(tmp_path)


def test_a_repositorys_name_without_its_scheme_gets_a_hint():
    with pytest.raises(inferd.NotFound, match="it is hf://owner/e5-small"):
        sources.resolve("owner/e5-small")


@pytest.mark.parametrize(
    ("beside", "advice"),
    [("modules.json", "SentenceTransformer"), ("tokenizer.json", "is a reranker.*CrossEncoder")],
)
def test_a_text_model_with_no_onnx_file_is_told_its_own_exporter(tmp_path, beside, advice):
    for name in "model.safetensors", beside:
        (tmp_path / name).touch()
    with pytest.raises(inferd.NotFound, match=advice):
        sources.resolve(tmp_path)
