"""deepspeed launch/eval.py [flags]: `raft-fast eval` on all ranks"""

import sys

from raft_fast.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("eval", sys.argv[1:], "deepspeed launch/eval.py"))
