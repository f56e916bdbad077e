import json
import os

import django
import pytest

django.setup()


@pytest.fixture
def given():
    """The arguments of `run_scenario()`."""
    return json.loads(os.environ["GIVEN"])
