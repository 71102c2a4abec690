import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from support import CORPUS

from ckpttool.cli.main import run

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.pop("COLUMNS", None)  # Output is laid out for a pipe, unless a test asks for a width.


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not strict JSON"))


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process. A crash fails the test, whatever exit code it expects."""

    def invoke(*arguments):
        capsys.readouterr()
        outcome = Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())
        assert "ckpttool itself failed" not in outcome.err, outcome.err
        return outcome

    return invoke


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the corpus of real checkpoints is not beside the project")
    return CORPUS
