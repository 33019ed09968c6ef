"""Makes the module that PyTorch has for each family, so that `from taper.distributions.normal import
Normal` works.
"""

from __future__ import annotations

import re
import sys
import types

from . import _categorical, _combined, _counts, _location_scale, _multivariate, _positive, _proportions

# A family's module is named as its class, in lower case with underscores, except for these.
_HOMES = {
    "ExpRelaxedCategorical": "relaxed_categorical",
    "FisherSnedecor": "fishersnedecor",
    "LKJCholesky": "lkj_cholesky",
    "LogitRelaxedBernoulli": "relaxed_bernoulli",
    "LowRankMultivariateNormal": "lowrank_multivariate_normal",
    "OneHotCategoricalStraightThrough": "one_hot_categorical",
    "RelaxedOneHotCategorical": "relaxed_categorical",
    "StudentT": "studentT",
}


def register_family_modules() -> dict[str, types.ModuleType]:
    modules: dict[str, types.ModuleType] = {}
    for source in (_categorical, _combined, _counts, _location_scale, _multivariate, _positive, _proportions):
        for name, family in vars(source).items():
            if isinstance(family, type) and family.__module__ == source.__name__ and not name.startswith("_"):
                home = _HOMES.get(name) or re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
                setattr(modules.setdefault(home, types.ModuleType(f"{__package__}.{home}")), name, family)
    sys.modules.update((module.__name__, module) for module in modules.values())
    return modules
