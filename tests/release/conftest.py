import pytest

from raft_fast.cli import run_command


@pytest.fixture
def run(capsys):
    def printed_by(command, status=0):
        name, *flags = command.split()
        found = run_command(name, flags)
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return printed_by
