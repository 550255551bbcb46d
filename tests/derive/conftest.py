import pytensor
import pytest


@pytest.fixture
def no_c_compiler():
    """Even PyTensor's Python linker compiles inner graphs to C, which takes seconds."""
    with pytensor.config.change_flags(cxx=""):
        yield
