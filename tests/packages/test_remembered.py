from types import SimpleNamespace

import pytest
import torch

from runner.packages.call import FallBack
from runner.packages.remembered import Remembered


@pytest.mark.parametrize("magnitude", [1.0, 1e-8])
def test_a_stored_tensor_must_be_the_computed_one_at_any_magnitude(magnitude):
    remembered = Remembered(0, "shape", ["scale"])
    owner = SimpleNamespace(shape=(2, 3), scale=torch.tensor([magnitude]))
    remembered.store(owner, [torch.tensor([2, 3]), torch.tensor([magnitude])])
    with pytest.raises(FallBack, match="scale is different"):
        remembered.store(owner, [torch.tensor([2, 3]), torch.tensor([2 * magnitude])])
