import pytest

import hwgen
from support.host import create_image_model, create_retrained_model, load_sample_images


@pytest.fixture(scope="session")
def images():
    return load_sample_images()[:200]


@pytest.fixture(scope="session")
def model():
    return create_image_model()


@pytest.fixture(scope="session")
def other_model(model):
    return create_retrained_model(model)


@pytest.fixture(scope="session")
def rom_build(model, tmp_path_factory):
    build_directory = tmp_path_factory.mktemp("host") / "rom"
    hwgen.build(model, build_directory)
    return build_directory


@pytest.fixture(scope="session")
def ram_build(model, tmp_path_factory):
    build_directory = tmp_path_factory.mktemp("host") / "ram design"
    hwgen.build(model, build_directory, fault_masks="ram")
    return build_directory
