"""deepspeed launch/train.py [RECIPE.yaml] [flags]"""

import sys

from raft_fast.cli import train_command

if __name__ == "__main__":
    sys.exit(train_command(sys.argv[1:], "deepspeed launch/train.py"))
