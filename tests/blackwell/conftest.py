import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _same_inputs_in_any_order():
    np.random.seed(0)
