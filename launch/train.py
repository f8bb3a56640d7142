"""deepspeed launch/train.py [RECIPE.yaml] [flags]"""

import sys

from raft_fast.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", sys.argv[1:], "deepspeed launch/train.py"))
