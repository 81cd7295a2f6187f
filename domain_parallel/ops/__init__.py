"""The rules, one file for each family of ops. Importing a file registers its rules."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
