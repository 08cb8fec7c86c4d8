import pytest

jax = pytest.importorskip("jax")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def platform(request):
    """Each test runs with its arrays on the CPU, and on a GPU."""
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param
