import os

import pytest

import batchgen
from batchgen.jobs import worker
from tests import standin


@pytest.fixture
def stand_in(monkeypatch, tmp_path, cached_tokenizers):
    """Engines started from here on are the stand-in. Call it to set the stand-in's knobs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(worker, "start_engine", standin.StandIn)
    monkeypatch.setenv("PYTHONPATH", str(standin.ROOT))
    for name in [name for name in os.environ if name.startswith("BATCHGEN_")]:
        monkeypatch.delenv(name)

    def set_knobs(**knobs):
        for name, value in knobs.items():
            monkeypatch.setenv(f"STANDIN_{name.upper()}", str(value))

    return set_knobs


@pytest.fixture
def engine(stand_in, shape_model):
    with batchgen.Engine(shape_model) as engine:
        yield engine
