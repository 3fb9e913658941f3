import pytest
from support.past import NEW, OTHER_GOAL, THIRD
from support.saved import Saved


@pytest.fixture
def new(machine, old):
    chat = Saved(machine, NEW).turn(OTHER_GOAL)
    chat.save()
    return chat


@pytest.fixture
def fresh(machine):
    """A session that has only just started, and so has no file."""
    return Saved(machine, THIRD)


@pytest.fixture
def foreign(machine):
    """A session of another project."""
    chat = Saved(machine, "77770000-cccc", machine.folder / "other").turn("Audit the payroll mailer.")
    chat.save()
    return chat
