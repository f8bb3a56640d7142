import sys

from raft_fast import progress
from raft_fast.progress import ProgressBar


def count_to_a_thousand(monkeypatch):
    """Each step takes 0.15 s, and makes room for a message."""
    with ProgressBar(total=1000, mininterval=0, miniters=1) as bar:
        for _ in range(1000):
            monkeypatch.setattr(progress.time, "monotonic", lambda: 0.15 * bar.n)
            bar.update()
            ProgressBar.write("", end="")


def test_a_redirected_log_gets_a_line_a_minute(monkeypatch, capsys):
    monkeypatch.setattr(progress.time, "monotonic", lambda: 0)
    count_to_a_thousand(monkeypatch)
    lines = capsys.readouterr().err.strip().split("\n")
    assert [line.split("| ")[-1].split("/")[0] for line in lines] == ["0", "400", "800", "1000"]


def test_a_terminal_gets_every_step(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    count_to_a_thousand(monkeypatch)
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and all(f" {step}/1000" in shown for step in range(1001))
