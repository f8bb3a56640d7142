import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from tests.kernels.compile_for_target import compile_all

PRODUCT_KERNELS = {"_exponentials_kernel", "_logit_gradients_kernel"}
LAYER_KERNELS = {f"_{name}_{way}_kernel" for name in ("swiglu", "norm") for way in ("forward", "backward")}
LAYER_KERNELS |= {"_rotate_kernel"}
KERNELS = PRODUCT_KERNELS | LAYER_KERNELS | {"_merge_kernel", "_terms_kernel", "_token_gradients_kernel"}
# architecture: kilobytes of shared memory for a block, and the tensor cores' instruction
GPUS = {
    80: (163, "mma.sync"),  # A100
    89: (99, "mma.sync"),  # RTX 4090; but for FP8, the RTX 3090 runs the same instructions under the same limits
    90: (227, "wgmma.mma_async"),  # H100
    100: (227, "tcgen05.mma"),  # B200
    120: (99, "mma.sync"),  # RTX 5090
}
# A dtype takes up to half a minute on each. float16 serves older GPUs, and float32 needs the most shared memory.
OTHER_DTYPES = {80: [torch.float16], 89: [torch.float32]}
LIKE_89 = 80, 120  # they take its block shapes and its instruction


@pytest.fixture(
    scope="module", params=[pytest.param(each, marks=pytest.mark.slow) if each in LIKE_89 else each for each in GPUS]
)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def compiler():
    """One process without the interpreter, for all architectures. Only debuggers read the line information."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1"):
            process.submit(os.getpid).result()  # starts it
        yield process


@pytest.fixture(scope="module")
def report(compiler, architecture):
    return compiler.submit(compile_all, architecture, [torch.bfloat16, *OTHER_DTYPES.get(architecture, [])]).result()


def fp8_kernels(architecture):
    return {"_quantize_kernel"} if architecture >= 89 else set()


def test_fp8_is_written_with_the_gpus_own_cast(report, architecture):
    casting = {build["kernel"] for build in report["builds"] if build["casts_to_fp8"]}
    assert casting == ({"_quantize_kernel", "_norm_forward_kernel"} if architecture >= 89 else set())


def test_every_configuration_fits_the_gpu_and_spills_nothing(report, architecture):
    builds = report["builds"]
    assert {build["kernel"] for build in builds} == KERNELS | fp8_kernels(architecture)
    assert [build for build in builds if build["shared_bytes"] > GPUS[architecture][0] * 1024] == []
    assert [build for build in builds if build["spilled_bytes"]] == []


def test_half_precision_products_use_the_tensor_cores_and_16_byte_loads(report, architecture):
    builds = report["builds"]
    products = [build for build in builds if build["kernel"] in PRODUCT_KERNELS and "16" in build["dtype"]]
    products = [build for build in products if build["kind"] != "cublas"]
    assert {(*build["products"], *build["copy_bytes"]) for build in products} == {(GPUS[architecture][1], 16)}


def test_the_layers_and_the_epilogue_load_16_bytes_at_once(report, architecture):
    builds = [build for build in report["builds"] if "16" in build["dtype"]]
    layer_kernels = LAYER_KERNELS | fp8_kernels(architecture)
    streaming = [build for build in builds if build["kernel"] in layer_kernels or build["kind"] == "cublas"]
    assert {build["kernel"] for build in streaming} == layer_kernels | PRODUCT_KERNELS
    assert [build for build in streaming if not build["has_wide_loads"] and 16 not in build["copy_bytes"]] == []


def test_other_tokens_vocabularies_and_options_cause_no_compiling_or_tuning(report):
    assert report["first_timings"] > 0
    assert (report["later_builds"], report["later_timings"]) == ([], 0)
