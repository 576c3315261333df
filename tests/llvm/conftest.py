import pytest
from elementwise_runner import MACHINES, runs_here


@pytest.fixture(params=[name for name, machine in MACHINES.items() if runs_here(machine)])
def machine(request):
    """Each kind of machine whose code this host can run."""
    return MACHINES[request.param]
