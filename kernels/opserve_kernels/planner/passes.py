"""The planner from end to end."""

import importlib
import pkgutil
from collections.abc import Hashable

from opserve_kernels import ops
from opserve_kernels.planner.cache import Cache
from opserve_kernels.planner.draft import Draft
from opserve_kernels.planner.fold import drop_unused, finish, fold
from opserve_kernels.planner.fuse import fuse
from opserve_kernels.planner.layout import sink_transposes
from opserve_kernels.planner.plan import Plan
from opserve_kernels.planner.samples import cut_batch
from opserve_schema.budget import MIB

_LARGEST_PLAN = 16 * MIB  # only absurd windows have such tables, and they would evict real weights

for _module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_module.name)  # which registers its lowerings and routines


def make_plan(draft: Draft, cache: Cache, most_threads: int) -> Plan:
    cache.plans_made += 1
    for improve in (sink_transposes, drop_unused, fold, fuse, fold):
        improve(draft)
    parts = cut_batch(draft, most_threads)
    return finish(draft, cache, most_threads, parts)


def keep(cache: Cache, key: Hashable, plan: Plan) -> None:
    if key is not None and plan.nbytes <= _LARGEST_PLAN:
        cache.put(key, plan, plan.nbytes, plan.constants)
