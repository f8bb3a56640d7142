import errno
import fcntl
import os
import subprocess
import sys

import pytest

from raft_fast.errors import UserError
from raft_fast.store.files import locked
from tests.launching import ROOT

HOLD_AND_FORK = """
import os, pathlib, sys
from raft_fast.store.files import locked
with locked(pathlib.Path(sys.argv[1])):
    if os.fork() == 0:
        print(os.getpid(), flush=True)
    sys.stdin.read()
"""


def test_a_worker_that_outlives_a_killed_run_does_not_keep_its_lock(tmp_path):
    command = [sys.executable, "-c", HOLD_AND_FORK, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        worker = int(run.stdout.readline())
        with pytest.raises(UserError, match="in use"), locked(tmp_path):
            pass
        run.kill()
        run.wait()
        with locked(tmp_path):
            os.kill(worker, 0)  # it is still there, until its input closes


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, caplog, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with locked(tmp_path):
        assert f"cannot lock {tmp_path} against other runs: {os.strerror(code)}" in caplog.text
