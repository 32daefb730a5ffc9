import warnings

import pytest


@pytest.fixture
def without_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
