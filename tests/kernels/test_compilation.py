import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {
    "_exponentials_kernel",
    "_merge_kernel",
    "_logit_gradients_kernel",
    "_terms_kernel",
    "_token_gradients_kernel",
}


@pytest.mark.parametrize(
    ("architecture", "product", "shared_kilobytes"),
    [(80, "mma.sync", 99), (90, "wgmma.mma_async", 227), (100, "tcgen05.mma", 227)],  # 99 is a consumer card's
)
def test_every_kernel_compiles_to_machine_code(architecture, product, shared_kilobytes, request):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(request.config.rootpath / "kernels")}
    program = Path(__file__).with_name("compile_for_target.py")
    result = subprocess.run(
        [sys.executable, program, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    builds = [json.loads(line) for line in result.stdout.splitlines()]

    assert {build["kernel"] for build in builds} == KERNELS
    assert max(build["shared_bytes"] for build in builds) <= shared_kilobytes * 1024
    assert [build for build in builds if build["spilled_bytes"]] == []
    assert {name for build in builds if build["case"] == "bfloat16" for name in build["products"]} == {product}
