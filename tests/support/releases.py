"""The releases of DeepSpeed that are tested. Only `.ci/run --all` fetches the older ones."""

import pytest

from tests.support import processes

_NEWEST = "0.20.3"

DEEPSPEED = [
    pytest.param("0.14.5", marks=pytest.mark.older_release),
    pytest.param("0.17.5", marks=pytest.mark.older_release),
    pytest.param(_NEWEST),
]


def site_packages(version):
    """Returns the folder that holds that release of DeepSpeed."""
    repository = "pypi" if version == _NEWEST else f"deepspeed_{version.replace('.', '_')}"
    return processes.runfile(f"*{repository}/site-packages")
