"""Ways to see what the planner made."""

from contextlib import contextmanager
from unittest import mock

from opserve_kernels.planner.plan import Plan


@contextmanager
def plans_run():
    """Lists the plans that run inside. Those that compute constants come before their user."""
    plans, run = [], Plan.run

    def spy(plan, *arguments, **options):
        plans.append(plan)
        return run(plan, *arguments, **options)

    with mock.patch.object(Plan, "run", spy):
        yield plans
