import pytest

import hwgen
from hwgen.errors import HwgenError
from support.training import create_small_images, train_small

# One design holds every node and stored value that a mitigation changes.
ALL_MITIGATIONS = "fragment+ecoc+softsnn+routing+lifa+falvolt-nobypass+suppression+hopping+tuning"


def test_every_mitigation_builds_to_bit_exact_rtl_and_softsnn_needs_baked_masks(tmp_path):
    options = {"model": "mlp:196-12-10", "faults": "saf:0.1", "learning_rate": 0.02}
    _, model = train_small(tmp_path / "model.safetensors", mitigation=ALL_MITIGATIONS, **options)
    assert min(model.activity.values()) > 0
    with pytest.raises(HwgenError, match="baked"):
        hwgen.build(model, tmp_path / "design")
    hwgen.build(model, tmp_path / "design", fault_masks="baked")
    result = hwgen.verify(tmp_path / "design", data=create_small_images(), samples=50)
    assert (result.samples, result.mismatches) == (50, 0)
