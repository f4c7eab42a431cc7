"""Locks, on file systems with and without them."""

import errno
import fcntl
import logging
import os
import threading
import time

import pytest

from nas.common import locks


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["flock", "ENOSYS", "ENOLCK"])
def file_system(request, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr(fcntl, "flock", refuse)
        monkeypatch.setattr(os, "lockf", refuse)
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.02)
    caplog.set_level(logging.INFO, "nas")
    return request.param


def test_a_second_holder_waits_and_says_what_for(file_system, tmp_path, caplog):
    order = []

    def second():
        with locks.locked(tmp_path / "lock", "packing"):
            order.append("second")

    with locks.locked(tmp_path / "lock", "packing"):
        with pytest.raises(locks.Busy), locks.locked(tmp_path / "lock", "packing", wait=False):
            pass
        caplog.clear()
        (thread := threading.Thread(target=second)).start()
        while "packing" not in caplog.text:
            time.sleep(0.01)
        time.sleep(0.2)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_a_killed_holders_marker_is_taken_over(file_system, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locks, "_DEAD_SECONDS", 0.2)
    (tmp_path / "lock.held").write_text("another node's")
    with locks.locked(tmp_path / "lock", "packing", wait=False):
        assert ("Waiting for another run" in caplog.text) == bool(file_system)
    assert (tmp_path / "lock.held").exists() != bool(file_system)
