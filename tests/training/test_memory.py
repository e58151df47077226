import re

import pytest

from hwgen.errors import HwgenError
from hwgen.training import memory
from hwgen.training.options import TrainOptions
from hwgen.training.plan import make_plan
from support.training import create_small_images


def create_plan(**options):
    return make_plan(create_small_images(), "none", TrainOptions.check(**options))


@pytest.fixture(autouse=True)
def limit_memory(monkeypatch):
    monkeypatch.setattr(memory, "_MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "measure_available_memory", lambda device: 20_000_000)


def test_too_many_weights_are_refused_with_the_largest_layer_that_fits():
    with pytest.raises(HwgenError, match="at most") as refusal:
        create_plan(model="mlp:196-100000-10")
    output_count = int(re.search(r"at most ([\d,]+) ", str(refusal.value))[1].replace(",", ""))
    assert output_count == 20_000_000 // memory.BYTES_PER_WEIGHT // 196


def test_a_large_batch_is_refused_with_one_that_fits_and_a_default_one_shrinks():
    options = {"model": "mlp:196-64-10", "mitigation": "compensate", "steps": 1000}
    with pytest.raises(HwgenError, match="would fit") as refusal:
        create_plan(batch_size=100, **options)
    batch_size = int(re.search(r"batch_size=(\d+) would fit", str(refusal.value))[1])
    assert create_plan(batch_size=batch_size, **options).recipe.batch_size == batch_size
    assert create_plan(**options).recipe.batch_size == batch_size < 32
