import shutil

import pytest

import hwgen
from support.networks import create_spiking_mlp, wrap_as_model
from support.small_designs import AWKWARD_NAME


@pytest.fixture(scope="session")
def network():
    return create_spiking_mlp(40, 12, 5, faults="none", steps=3)


@pytest.fixture(scope="session")
def built(network, tmp_path_factory):
    return hwgen.build(wrap_as_model(network), tmp_path_factory.mktemp("built") / "design").path


@pytest.fixture
def build_copy(built, tmp_path):
    """A relocated copy of the build directory, which a test may modify."""
    return shutil.copytree(built, tmp_path / AWKWARD_NAME)
