import pytest

from gpu_clustval._backends.cpu.backend import NumpyBackend
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.launcher import Launcher
from gpu_clustval._backends.cuda.tensor import error_bound
from tests.emulation.fixtures import skip_without_gpu


@pytest.fixture
def backend(request, backend_name):
    """Each backend in turn, activated."""
    if "emulated" in request.node.callspec.params.values():
        request.getfixturevalue("device").both_orders = True
    selected = NumpyBackend() if backend_name == "numpy" else CudaBackend()
    with selected.activate():
        yield selected


@pytest.fixture
def planned_launches(monkeypatch):
    """Record the names of launches and run none, to look at plans for large inputs."""
    launches = []
    monkeypatch.setattr(
        Launcher,
        "launch",
        lambda _, kernel, blocks, **arguments: launches.append(kernel.name),
    )
    monkeypatch.setattr(  # no kernel has run, so the error bounds would reject every sum
        error_bound, "compute_means", lambda _, squares, *__: (squares * 0, squares != -1)
    )
    return launches


@pytest.fixture(params=["emulated", "cuda"])
def platform(request):
    return request.param


@pytest.fixture(params=["75", "80", "cuda"])
def tensor_backend(request):
    """A backend forced onto the tensor cores: on a GPU, or emulated at a compute capability."""
    if request.param == "cuda":
        skip_without_gpu()
    else:
        request.getfixturevalue("device").compute_capability = request.param
    backend = CudaBackend(tensor_cores=True)
    with backend.activate():
        yield backend


@pytest.fixture
def forced_tensor_cores(request, platform, monkeypatch):
    monkeypatch.setitem(CudaBackend.__init__.__kwdefaults__, "tensor_cores", True)
    return request.getfixturevalue("device") if platform == "emulated" else skip_without_gpu()
