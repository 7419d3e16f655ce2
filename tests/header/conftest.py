import pytest

from tests.header import rig, toolchains


@pytest.fixture(params=toolchains.RUNNABLE)
def slots(request):
    return rig.slots(request.param)


@pytest.fixture
def slot(slots):
    return slots[0]
