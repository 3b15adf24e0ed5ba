import pytest

from jaxgrad._islands import follower
from tests.islands.members import Trainer


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Makes members, by default of a run in `tmp_path`, and closes them at the end."""
    monkeypatch.setattr(follower, "_LIST_EVERY", 0.05)
    made = []

    def make(run=tmp_path, **options):
        made.append(Trainer(run, **options))
        return made[-1]

    yield make
    for each in made:
        each.island.close()
