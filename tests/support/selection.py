"""For fixtures that launch many cases at once, so that they launch only those that will be looked at."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_unless(kept, values):
    return [value if value in kept else slow(value) for value in values]


def selected_parameters(request):
    """Those of each test that will run and uses the fixture."""
    return [
        item.callspec.params
        for item in request.session.items
        if item.module is request.module and request.fixturename in item.fixturenames and hasattr(item, "callspec")
    ]
