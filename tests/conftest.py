import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets and their reference results, which is not in the project."""
    if "JAXLOGREG_DATA" not in os.environ:
        pytest.skip("JAXLOGREG_DATA does not name a folder of public data sets")
    return Path(os.environ["JAXLOGREG_DATA"])
