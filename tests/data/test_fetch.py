"""Tests for `bubblenet fetch`, against a fake Figshare server on the loopback interface."""

import errno
import hashlib
import io
import json
import shutil
import socket
import stat
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from bubblenet.commands.fetch import fetch_dataset
from bubblenet.data.downloads import figshare
from bubblenet.errors import InputError, RunError
from bubblenet.report.terminal import Terminal

LISTING_PATH = "/v2/articles/1512427/versions/8"
FIRST_ARCHIVE = "brainTumorDataPublic_1-2.zip"
SECOND_ARCHIVE = "brainTumorDataPublic_3-4.zip"
SLICES = {f"{number}.mat": bytes([number]) * 50_000 for number in range(1, 5)}
EXPECTED_FILES = {**SLICES, "README 2024.txt": b"About the data"}


def encode_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


class FigshareHandler(BaseHTTPRequestHandler):
    """Serve `server.files`, calling any function in `server.faults` instead of `send_body`."""

    def do_GET(self):
        server = self.server
        names = list(server.files)
        if self.path.startswith("/files/"):  # Figshare redirects each download to its storage.
            self.send_body(b"", 302, Location=self.path.replace("files", "storage"))
            return
        if self.path == LISTING_PATH:
            name = "listing"
            body = json.dumps({"files": list(map(self.describe_file, names))}).encode()
        else:
            name = names[int(self.path.removeprefix("/storage/"))]
            body = server.files[name]
        server.requested_names.append(name)
        server.faults.get(name, FigshareHandler.send_body)(self, body)

    def describe_file(self, name):
        body = self.server.files[name]
        index = list(self.server.files).index(name)
        return {
            "id": index,
            "name": name,
            "size": len(body),
            "is_link_only": False,
            "download_url": f"{self.server.url}/files/{index}",
            "supplied_md5": "",
            "computed_md5": hashlib.md5(body).hexdigest(),
        }

    def send_body(self, body, status=200, length=None, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FigshareHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {
            FIRST_ARCHIVE: encode_zip(dict(list(SLICES.items())[:2])),
            SECOND_ARCHIVE: encode_zip(dict(list(SLICES.items())[2:])),
            "cvind.mat": b"folds",
            "README 2024.txt": EXPECTED_FILES["README 2024.txt"],
        }
        server.requested_names = []
        server.faults = {}
        server.shutdown_event = threading.Event()
        monkeypatch.setattr(figshare, "API_URL", f"{server.url}/v2")
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown_event.set()
        server.shutdown()


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "my data"


def test_fetch_extracts_files_and_removes_archives(output_directory):
    assert fetch_dataset("figshare", str(output_directory)) == output_directory
    assert read_files(output_directory / "slices") == EXPECTED_FILES
    assert not list(output_directory.rglob("*.zip"))


def test_fetch_prints_attribution_and_run_command(output_directory, capsys):
    fetch_dataset("figshare", output_directory)
    stdout = capsys.readouterr().out
    assert "Jun Cheng" in stdout
    assert "CC BY 4.0" in stdout
    assert f"bubblenet run --data '{output_directory}'" in stdout.splitlines()[-1]


def test_fetch_reports_monotonic_progress(output_directory, monkeypatch):
    fractions = []

    def record_progress(terminal, activity, fraction=None):
        if fraction is not None:
            fractions.append(fraction)

    monkeypatch.setattr(Terminal, "set_status", record_progress)
    fetch_dataset("figshare", output_directory, quiet=True)
    assert fractions == sorted(fractions)
    assert fractions[0] < 0.5
    assert fractions[-1] == 1


def test_fetch_prints_nothing_when_quiet(output_directory, capsys):
    fetch_dataset("figshare", output_directory, quiet=True)
    assert capsys.readouterr() == ("", "")


def test_fetch_sends_no_request_when_complete(output_directory, server):
    fetch_dataset("figshare", output_directory)
    server.requested_names.clear()
    assert fetch_dataset("figshare", output_directory) == output_directory
    assert server.requested_names == []


def test_fetch_restores_deleted_file_and_keeps_user_files(output_directory):
    fetch_dataset("figshare", output_directory)
    (output_directory / "slices/3.mat").unlink()
    (output_directory / "slices/notes.txt").write_bytes(b"user data")
    fetch_dataset("figshare", output_directory)
    assert read_files(output_directory / "slices") == {**EXPECTED_FILES, "notes.txt": b"user data"}


def test_fetch_reports_modified_file_without_overwriting(output_directory):
    fetch_dataset("figshare", output_directory)
    (output_directory / "slices/3.mat").write_bytes(b"edited")
    with pytest.raises(InputError, match=r"3\.mat differs"):
        fetch_dataset("figshare", output_directory)
    assert (output_directory / "slices/3.mat").read_bytes() == b"edited"


def test_fetch_rejects_non_empty_directory(output_directory, server):
    output_directory.mkdir()
    (output_directory / "1.mat").write_bytes(b"user data")
    with pytest.raises(InputError, match="new or empty directory"):
        fetch_dataset("figshare", output_directory)
    assert read_files(output_directory) == {"1.mat": b"user data"}
    assert server.requested_names == []


def test_fetch_suggests_correction_for_misspelt_name(output_directory):
    with pytest.raises(InputError, match="Did you mean 'figshare'"):
        fetch_dataset("figshar", output_directory)


def send_stalled_response(handler, body):
    handler.send_body(body[:100], length=len(body))
    handler.server.shutdown_event.wait()


def send_unbounded_response(handler, body):
    """Send more bytes than the listed size, and keep the connection open."""
    handler.send_body(body + bytes(40_000), length=10**12)
    handler.server.shutdown_event.wait()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda handler, body: handler.send_body(body[:100], length=len(body)), "was interrupted"),
        (lambda handler, body: handler.send_body(body[:100]), "is corrupt"),
        (lambda handler, body: handler.send_body(body[::-1]), "is corrupt"),
        (send_unbounded_response, "is corrupt"),
        (lambda handler, body: handler.send_body(b"", 202), "HTTP 202"),
        (lambda handler, body: handler.send_body(b"", 403), "HTTP 403"),
        (send_stalled_response, "timed out after 1 s"),
    ],
    ids=["interrupted", "truncated", "corrupt", "unbounded", "firewall", "forbidden", "stalled"],
)
def test_fetch_resumes_after_failed_download(output_directory, server, monkeypatch, fault, message):
    server.faults[SECOND_ARCHIVE] = fault
    with monkeypatch.context() as patch, pytest.raises(RunError, match=message) as error_info:
        if fault is send_stalled_response:
            patch.setattr(figshare, "READ_TIMEOUT_S", 1)
        fetch_dataset("figshare", output_directory)
    assert SECOND_ARCHIVE in str(error_info.value)
    assert "same command again" in str(error_info.value)
    assert set(read_files(output_directory)) - {".lock"} == {f".figshare/downloads/{FIRST_ARCHIVE}"}
    server.faults.clear()
    fetch_dataset("figshare", output_directory)
    assert read_files(output_directory / "slices") == EXPECTED_FILES
    assert server.requested_names.count(FIRST_ARCHIVE) == 1


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 503, "HTTP 503"),
        (b"<html>Sign in</html>", 200, "invalid file list"),
        (b'{"files": [{"name": "a.zip"}]}', 200, "invalid file list"),
        (b'{"files": []}', 200, "no archives"),
    ],
)
def test_fetch_writes_nothing_for_invalid_listing(output_directory, server, body, status, message):
    server.faults["listing"] = lambda handler, _: handler.send_body(body, status)
    with pytest.raises(RunError, match=message):
        fetch_dataset("figshare", output_directory)
    assert not output_directory.exists()


def test_fetch_reports_refused_connection(output_directory, monkeypatch):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        port = non_listening_socket.getsockname()[1]
        monkeypatch.setattr(figshare, "API_URL", f"http://127.0.0.1:{port}/v2")
        with pytest.raises(RunError, match=r"\d: Connection refused\. Check the network"):
            fetch_dataset("figshare", output_directory)
    assert not output_directory.exists()


def test_fetch_checks_disk_space_before_downloading(output_directory, server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))
    with pytest.raises(InputError, match="GB free"):
        fetch_dataset("figshare", output_directory)
    assert server.requested_names == ["listing"]


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), RunError, "No space left"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_fetch_leaves_no_partial_extraction(
    output_directory, server, monkeypatch, error, expected_type, message
):
    def extract_first_member(archive, directory):
        archive.extract(archive.namelist()[0], directory)
        raise error

    with monkeypatch.context() as patch, pytest.raises(expected_type, match=message):
        patch.setattr(zipfile.ZipFile, "extractall", extract_first_member)
        fetch_dataset("figshare", output_directory)
    assert not list(output_directory.rglob("*.mat"))
    fetch_dataset("figshare", output_directory)
    assert read_files(output_directory / "slices") == EXPECTED_FILES
    assert server.requested_names.count(SECOND_ARCHIVE) == 1


def test_fetch_discards_partial_files_of_killed_process(output_directory):
    for name in ["downloads/.partial", f"downloads/{FIRST_ARCHIVE}", "unpacking/9.mat"]:
        path = output_directory / ".figshare" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"partial")
    fetch_dataset("figshare", output_directory)
    assert read_files(output_directory / "slices") == EXPECTED_FILES
    assert list(read_files(output_directory / ".figshare")) == ["checksums.json"]


def test_fetch_rejects_invalid_archive(output_directory, server):
    server.files[SECOND_ARCHIVE] = b"not a zip"
    with pytest.raises(RunError, match=f"Cannot extract {SECOND_ARCHIVE}"):
        fetch_dataset("figshare", output_directory)
    assert not (output_directory / "slices").exists()


@pytest.mark.parametrize("name", ["../../../a.zip", "{tmp}/a.zip", "..\\a.zip", "a\x1b[2J.zip"])
def test_fetch_rejects_unsafe_file_name(output_directory, server, tmp_path, name):
    server.files[name.format(tmp=tmp_path)] = encode_zip({})
    with pytest.raises(RunError, match=r"files\.4\.name"):
        fetch_dataset("figshare", output_directory)
    assert read_files(tmp_path) == {}


def test_fetch_confines_archive_members_to_output_directory(output_directory, server, tmp_path):
    symlink = zipfile.ZipInfo("link")
    symlink.external_attr = (stat.S_IFLNK | 0o777) << 16
    server.files[SECOND_ARCHIVE] = encode_zip(
        {"../../../up.mat": b"x", f"{tmp_path}/root.mat": b"x", symlink: str(tmp_path)}
    )
    fetch_dataset("figshare", output_directory)
    assert list(tmp_path.iterdir()) == [output_directory]
    assert (output_directory / "slices/up.mat").exists()
    assert not any(path.is_symlink() for path in output_directory.rglob("*"))
