import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from raft_fast.store.recipes import as_yaml

ROOT = Path(__file__).parents[1]


RAFT_FAST = [
    sys.executable,
    "-c",
    "import sys; sys.path.append('kernels'); from raft_fast.cli import main; sys.exit(main())",
]


def flags(settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def write_recipe(config, path):
    path.write_bytes(as_yaml(config))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(n_ranks, script, *arguments, on_cpu=True):
    """Runs DeepSpeed's launcher, and returns its exit status and output."""
    command = list(map(str, [script, *arguments]))
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if on_cpu:
        from tests.training.victims import launch_on_cpu

        return launch_on_cpu(n_ranks, command, environment | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""})
    launcher = [sys.executable, "-c", "from deepspeed.launcher.runner import main; main()"]
    launcher += [f"--num_gpus={n_ranks}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([*launcher, *command], env=environment, **options) as process:
        try:
            output, _ = process.communicate(timeout=1500)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode, output
