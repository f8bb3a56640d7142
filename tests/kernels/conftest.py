import pytest

from raft_kernels import head


@pytest.fixture(scope="module", params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def small_tiles():
    """Small inputs then span several tiles, and a tile spans several of a kernel's blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "TILE_SHAPES", {"cpu": (80, 144), "cuda": (80, 144)})
        yield
