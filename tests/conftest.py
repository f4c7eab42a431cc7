import gc
import logging
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Two test processes share two cores; the commands that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure():
    """Without a card, the Triton kernels are tested in its interpreter, which is chosen when they are imported."""
    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_finish():
    """Spares the collector, which a search calls, from walking torch's million objects each time."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA card")


@pytest.fixture
def cli(capsys):
    """Runs the `nas` command in this process."""
    from nas.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert (exit.value.code or 0) == status, output.err
        return output

    return run


@pytest.fixture(autouse=True)
def log_reaches_caplog():
    """The command line takes the logger over; each test starts without that."""
    log = logging.getLogger("nas")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A whole small run on the embedded data, which has learnt something. Tests must not change it."""
    import nas

    folder = tmp_path_factory.mktemp("finished") / "run"
    settings = ["data.limit=300", "search.epochs=3", "search.arch_lr=0.05", "search.nodes=2", "search.channels=4"]
    settings += ["model.channels=8", "train.epochs=6", "train.batch_size=16", "train.lr=0.05", "device=cpu"]
    settings += ["search.trials=0", "search.proxies=null"]
    nas.run("quickstart", settings, out=folder)
    return folder
