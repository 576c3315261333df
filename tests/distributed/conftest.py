"""These tests start many processes, so they run only when named. See `make test-distributed`."""

from pathlib import Path

import pytest

_HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    named = (Path(argument.partition("::")[0]).resolve() for argument in config.args)
    return None if any(path.is_relative_to(_HERE) for path in named) else True


@pytest.fixture
def start():
    """Starts a job, which ends with the test."""
    from jobs import Job

    jobs = []

    def start_job(*arguments, **options):
        jobs.append(Job(*arguments, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.close()
