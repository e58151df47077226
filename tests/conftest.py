import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# pytest-xdist already fills the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real data sets beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return directory
