"""ModelFiles on real folders, and through the real hub client against a small hub on loopback."""

import hashlib
import http.server
import json
import threading
import time
import urllib.parse

import pytest
from huggingface_hub import HfApi, constants, file_download, hf_hub_url

from paddlegen import LLM
from paddlegen.cli._source import CheckpointSource, checkpoint_or_export
from paddlegen.errors import CheckpointError, ModelNotFoundError, OptionError
from paddlegen.hub import ModelFiles, read_json

NAME = "team/model"
OLD, NEW = "a" * 40, "b" * 40
COMMITS = {
    OLD: {"config.json": b'{"version": 1}', "notes.txt": b"old", "inner/config.json": b'{"version": "inner"}'},
    NEW: {"config.json": b'{"version": 2}', "notes.txt": b"new"},
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        hub.answering.wait(10)
        if NAME not in path:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        hub.requests.append(path)
        hub.credentials.add(self.headers["Authorization"])
        if hub.failure:
            return self.reply(*hub.failure)
        revision, _, filename = path.partition(NAME + "/")[2].partition("/")[2].partition("/")
        commit = hub.refs.get(revision, revision)
        if commit not in COMMITS:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if path.startswith("/api/"):
            time.sleep(hub.listing_delay)
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in COMMITS[commit]]}
            return self.reply(200, {}, json.dumps(listing).encode())
        body = COMMITS[commit][filename]
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps requests out of the test output."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.refs, server.requests, server.failure = {"main": OLD, "v2": NEW}, [], None
    server.credentials, server.listing_delay = set(), 0
    server.answering = threading.Event()
    server.answering.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    # The client reads its environment variables once, at import.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # before 1.0
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    # No request may leave for the real hub, whatever the client's version.
    assert HfApi().endpoint == address
    assert hf_hub_url(NAME, "file").startswith(address)
    yield server
    server.answering.set()
    server.shutdown()
    server.server_close()


def version(**options):
    return ModelFiles(NAME, **options).read_json("config.json")["version"]


def test_files_are_downloaded_only_when_asked_for_and_only_once(hub, tmp_path):
    files = ModelFiles(NAME)
    assert files.names() == ["config.json", "notes.txt"]
    assert (files.has("inner/config.json"), files.has("absent"), len(hub.requests)) == (True, False, 1)
    assert files.path("notes.txt").read_text() == "old"
    assert not list(tmp_path.rglob("config.json"))
    hub.requests.clear()
    assert ModelFiles(NAME).path("notes.txt") == files.path("notes.txt")
    assert len(hub.requests) == 1
    with pytest.raises(CheckpointError, match="team/model has no absent"):
        files.path("absent")


def test_revisions_subfolders_and_cache_folders(hub, tmp_path):
    assert [version(), version(revision="v2"), version(revision=NEW), version(subfolder="inner")] == [1, 2, 2, "inner"]
    assert ModelFiles(NAME, cache_dir=tmp_path / "mine").path("notes.txt").is_relative_to(tmp_path / "mine")


def test_files_stay_of_one_commit_while_the_hub_moves_on(hub):
    files = ModelFiles(NAME)
    hub.refs["main"] = NEW
    assert files.path("notes.txt").read_text() == "old"
    assert (version(), version(local_files_only=True)) == (2, 2)


def test_offline_use_makes_no_request(hub, monkeypatch):
    assert [version(), version(revision="v2")] == [1, 2]
    hub.requests.clear()
    assert [version(local_files_only=True), version(revision="v2", local_files_only=True)] == [1, 2]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert version() == 1
    with pytest.raises(CheckpointError, match=r"cached copy .* no notes\.txt, and HF_HUB_OFFLINE forbids downloads"):
        ModelFiles(NAME).path("notes.txt")
    with pytest.raises(ModelNotFoundError, match="not in the cache at revision 'v3'"):
        version(revision="v3")
    assert hub.requests == []


def test_the_cache_serves_when_the_hub_fails_or_hangs(hub, monkeypatch):
    assert version() == 1
    hub.refs["main"], hub.failure = NEW, (503, {})
    assert version() == 1
    hub.failure = None
    hub.answering.clear()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
    assert version() == 1


def test_a_slow_hub_completes_a_partly_cached_model(hub):
    """A first run caches the tokenizer's files, and only then asks for the weights."""
    assert version() == 1
    hub.listing_delay = 2.5
    assert ModelFiles(NAME).path("notes.txt").read_text() == "old"


def test_a_hub_that_is_too_slow_for_a_first_download_names_the_setting(hub, monkeypatch):
    hub.answering.clear()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    with pytest.raises(ModelNotFoundError, match=r"does not answer in time .*HF_HUB_ETAG_TIMEOUT"):
        version()


@pytest.mark.parametrize("manifest", ["manifest.json", "rank0.manifest.json"])
def test_an_export_is_named_as_one_without_asking_the_hub(hub, tmp_path, monkeypatch, manifest):
    (tmp_path / "team").mkdir()
    (tmp_path / f"{NAME}.{manifest}").write_text("{}")
    monkeypatch.chdir(tmp_path)
    for name in (NAME, tmp_path / NAME):
        with pytest.raises(ModelNotFoundError, match=r"model is an export, .*ExportedModel\('.*team/model'\)"):
            ModelFiles(name)
    with pytest.raises(CheckpointError, match=r"holds an export, .*ExportedModel\('team/model'\)"):
        LLM("team")
    assert hub.requests == []


def test_an_export_that_is_named_after_its_model_does_not_hide_it(hub, tmp_path, monkeypatch):
    assert version() == 1
    (tmp_path / "team").mkdir()
    (tmp_path / f"{NAME}.manifest.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    assert version() == 1
    with pytest.raises(CheckpointError, match="tokenizer"):  # the hub's model has none
        LLM(NAME)


def test_a_model_cached_by_commit_becomes_available_offline_by_branch(hub):
    assert [version(revision=OLD), version(), version(local_files_only=True)] == [1, 1, 1]


def test_the_token_goes_with_every_request(hub):
    assert version(token="made-up") == 1
    assert hub.credentials == {"Bearer made-up"}


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (f"https://huggingface.co/{NAME}", f"only its name, {NAME}\\.$"),
        (f"https://huggingface.co/{NAME}/blob/main/a.gguf", f"only its name, {NAME}, and .* gguf_file="),
        (f"{NAME}:Q4_K_M", f"only its name, {NAME}, and .* gguf_file="),
        (f"hf.co/{NAME}:Q4_K_M", f"only its name, {NAME}, and .* gguf_file="),
        ("models/absent.gguf", "absent.gguf is not a file, "),
        ("some/deep/folder", "There is no folder some/deep/folder\\.$"),
    ],
)
def test_a_name_in_another_tools_form_gets_advice(hub, given, advice):
    with pytest.raises(ModelNotFoundError, match=advice):
        ModelFiles(given)


@pytest.mark.parametrize(
    ("name", "revision", "failure", "message"),
    [
        ("team/other", None, None, "team/other is not a folder, .* the hub has no such model"),
        (NAME, "v3", None, "has no revision 'v3'"),
        (NAME, None, (403, {"X-Error-Code": "GatedRepo"}), "gated"),
        (NAME, None, (503, {}), "HTTP status 503"),
        ("team/a--b", None, None, "not a valid hub name"),
    ],
)
def test_refusals_of_the_hub(hub, name, revision, failure, message):
    hub.failure = failure
    with pytest.raises(ModelNotFoundError, match=message):
        ModelFiles(name, revision=revision)


@pytest.mark.parametrize(("headers", "message"), [({"X-Error-Code": "GatedRepo"}, "gated"), ({}, "needs HF_TOKEN")])
def test_files_that_are_listed_but_refused(hub, headers, message):
    files = ModelFiles(NAME)
    hub.failure = (403, headers)
    with pytest.raises(ModelNotFoundError, match=rf"config\.json of team/model cannot be downloaded: .* {message}"):
        files.path("config.json")


def test_a_folder_outranks_a_hub_name(hub, tmp_path, monkeypatch):
    (tmp_path / NAME / "inner").mkdir(parents=True)
    (tmp_path / NAME / "config.json").write_text('{"version": "local"}')
    monkeypatch.chdir(tmp_path)
    assert (version(), ModelFiles(NAME).names(), hub.requests) == ("local", ["config.json"], [])
    with pytest.raises(OptionError, match="is a folder"):
        version(revision="v2")
    with pytest.raises(ModelNotFoundError, match="no files in a subfolder 'inner'"):
        version(subfolder="inner")


@pytest.mark.parametrize(
    ("name", "message"),
    [("./absent", "no folder ./absent"), ("a/b/c", "no folder"), ("", "not by ''"), (None, "not by None")],
)
def test_names_that_cannot_be_on_the_hub(hub, name, message):
    with pytest.raises(ModelNotFoundError, match=message):
        ModelFiles(name)


def test_a_file_in_place_of_a_folder():
    with pytest.raises(ModelNotFoundError, match="is a file"):
        ModelFiles(__file__)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_in_each_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{\n"word": "好"\n}', encoding=encoding, newline="\r\n")
    assert read_json(tmp_path / "a.json") == {"word": "好"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "is empty"),
        (b'{\n"a": 1,,}', r"is not valid JSON.*line 2"),
        (b'{"a": "caf\xe9"}', "is not UTF-8"),
        (b"[]", "must hold a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_bad_json(tmp_path, data, message):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"a\.json " + message):
        read_json(tmp_path / "a.json")


def test_chat_and_serve_keep_a_cached_models_name(hub, tmp_path, monkeypatch):
    assert version() == 1
    (tmp_path / "team").mkdir()
    (tmp_path / f"{NAME}.manifest.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    assert isinstance(checkpoint_or_export(NAME, {}, {}), CheckpointSource)
