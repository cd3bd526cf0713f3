from tests import surface


def test_the_released_surface_only_grows(server):
    current, recorded = surface.current(server), surface.recorded()
    assert sorted(recorded - current) == [], "programs depend on these"
    assert sorted(current - recorded) == [], "record these with `python -m tests.surface`"
