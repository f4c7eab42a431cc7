"""Retries and resumption, against a faulty server on loopback."""

import errno
import hashlib
import http.server
import logging
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import tenacity

from nas.data import download as downloading
from nas.data.download import download

CONTENT = random.Random(0).randbytes(200_000)
MD5 = hashlib.md5(CONTENT).hexdigest()
TRIES = downloading._FRUITLESS_TRIES


@dataclass
class Reply:
    error: int | None = None
    cut_after: int | None = None
    stalls: bool = False  # at the cut, until the test lets it go on
    resets: bool = False
    ignores_range: bool = False
    gives_length: bool = True


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        host, asked = self.server, self.headers["Range"]
        reply = host.replies.pop(0) if host.replies else Reply()
        host.ranges.append(asked)
        start = int(asked.removeprefix("bytes=").removesuffix("-")) if asked and not reply.ignores_range else 0
        if reply.error or start >= len(CONTENT):
            self.send_error(reply.error or 416)
            return
        if reply.resets:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(CONTENT) - 1}/{len(CONTENT)}")
        if reply.gives_length:
            self.send_header("Content-Length", len(CONTENT) - start)
        self.end_headers()
        body = CONTENT[start:][: reply.cut_after]
        host.served += len(body)
        self.wfile.write(body)
        if reply.stalls:
            host.go_on.wait()


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloading, "_PAUSE", tenacity.wait_none())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.ranges, server.served, server.go_on = [], [], 0, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/set.tar"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "set.tar"


@pytest.fixture
def partial(tmp_path):
    return tmp_path / ".set.tar.partial"


def assert_arrived(path, host, starts, served=200_000):
    assert path.read_bytes() == CONTENT
    assert os.listdir(path.parent) == [path.name]
    assert host.ranges == [f"bytes={start}-" if start else None for start in starts]
    assert host.served == served


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("replies", "starts"),
    [
        ([], [0]),
        ([Reply(cut_after=70_001)], [0, 70_001]),
        ([Reply(cut_after=500, gives_length=False)], [0, 500]),
        ([Reply(gives_length=False)], [0]),
        ([Reply(resets=True), Reply(cut_after=9), Reply(resets=True)], [0, 0, 9, 9]),
        ([Reply(503), Reply(cut_after=9), Reply(500), Reply(429)], [0, 0, 9, 9, 9]),
    ],
)
def test_after_a_fault_only_the_rest_is_fetched(replies, starts, host, path):
    host.replies = list(replies)
    for _ in range(2):
        download(host.url, path, MD5)
        assert_arrived(path, host, starts)


def test_a_stall_loses_nothing(host, path, monkeypatch):
    monkeypatch.setattr(downloading, "_TIMEOUT_SECONDS", 2)
    host.replies = [Reply(cut_after=70_001, stalls=True)]
    download(host.url, path, MD5)
    assert_arrived(path, host, [0, 70_001])


def test_progress_renews_the_tries(host, path):
    host.replies = ([Reply(503)] * (TRIES - 1) + [Reply(cut_after=1)]) * 10
    download(host.url, path, MD5)
    assert_arrived(path, host, [*sorted(list(range(10)) * TRIES), 10])


def test_a_host_that_ignores_range_is_read_from_the_start(host, path):
    host.replies = [Reply(cut_after=size, ignores_range=True) for size in (70_000, 100, 90_000, None)]
    download(host.url, path, MD5)
    assert_arrived(path, host, [0, 70_000, 70_000, 90_000], served=360_100)


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        ([Reply(503)] * TRIES, "503"),
        ([Reply(cut_after=400, ignores_range=True)] * TRIES, "closed early"),  # bytes that we have are no progress
        ([Reply(404)], "404"),
    ],
)
def test_a_download_that_gives_up_is_resumed_by_the_next(failures, message, host, path, partial):
    host.replies = [Reply(cut_after=500), *failures]
    with pytest.raises(OSError, match=message):
        download(host.url, path, MD5)
    assert partial.read_bytes() == CONTENT[:500]
    host.served = 0
    download(host.url, path, MD5)
    assert_arrived(path, host, [0, *[500] * len(failures), 500], served=199_500)


def test_a_host_that_goes_away_is_tried_again_only_if_it_had_answered(host, path, partial, caplog):
    caplog.set_level(logging.INFO, "nas")
    host.replies = [Reply(cut_after=500, stalls=True)]
    with ThreadPoolExecutor() as runs:
        run = runs.submit(download, host.url, path, MD5)
        wait_until(lambda: host.served)
        host.shutdown()
        host.socket.close()
        host.go_on.set()
    assert "refused" in str(run.exception())
    assert caplog.text.count("Trying again") == TRIES
    caplog.clear()
    with pytest.raises(OSError, match="refused"):
        download(host.url, path, MD5)
    assert "Trying again" not in caplog.text
    assert partial.read_bytes() == CONTENT[:500]


def test_a_killed_process_is_resumed(host, path, partial):
    host.replies = [Reply(cut_after=70_001, stalls=True)]
    script = "import pathlib, sys; from nas.data.download import download; "
    script += "download(sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3])"
    with subprocess.Popen([sys.executable, "-c", script, host.url, path, MD5]) as process:
        try:
            wait_until(lambda: process.poll() is not None or (partial.exists() and partial.stat().st_size == 70_001))
        finally:
            process.kill()
    download(host.url, path, MD5)
    assert_arrived(path, host, [0, 70_001])


def test_a_second_run_waits_and_fetches_nothing(host, path, caplog):
    caplog.set_level(logging.INFO, "nas")
    host.replies = [Reply(cut_after=500, stalls=True)]
    with ThreadPoolExecutor() as runs:
        both = [runs.submit(download, host.url, path, MD5) for _ in range(2)]
        wait_until(lambda: "Waiting for another run" in caplog.text)
        host.go_on.set()
    assert [run.exception() for run in both] == [None, None]
    assert_arrived(path, host, [0, 500])


@pytest.mark.parametrize(
    ("earlier", "starts", "served"),
    [(CONTENT, [200_000], 0), (b"junk", [4, 0], 399_996), (CONTENT + b"junk", [200_004, 0], 200_000)],
    ids=["whole", "damaged", "too long"],
)
def test_an_earlier_part_is_kept_only_if_it_is_right(earlier, starts, served, host, path, partial):
    partial.write_bytes(earlier)
    download(host.url, path, MD5)
    assert_arrived(path, host, starts, served)


@pytest.mark.parametrize(("gives_length", "ranges"), [(True, [None]), (False, [None, "bytes=200000-"])])
def test_a_wrong_checksum_is_refused_and_the_users_file_stays(gives_length, ranges, host, path):
    path.write_bytes(b"mine")
    host.replies = [Reply(gives_length=gives_length)]
    with pytest.raises(OSError, match="checksum is wrong"):
        download(host.url, path, "0" * 32)
    assert (os.listdir(path.parent), path.read_bytes(), host.ranges) == ([path.name], b"mine", ranges)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_not_retried(host, path, partial):
    partial.symlink_to("/dev/full")
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        download(host.url, path, MD5)
    assert host.ranges == [None]
