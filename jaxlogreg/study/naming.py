"""Names for a config's functions. Results tell runs apart by name, so no two may share one."""

from collections import Counter
from typing import Any

from jaxlogreg.model.losses import LOSSES
from jaxlogreg.schema import SettingError
from jaxlogreg.solvers.recipes import Plugins, by_name, is_ready_made, parts
from jaxlogreg.training.settings import Settings


class Namer:
    """A plugin's function goes by its name in the file. Namesakes are `custom`, `custom 2`, ..."""

    def __init__(self, plugins: Plugins) -> None:
        self._names = {id(function): name for name, function in {**plugins, **LOSSES}.items()}
        self._uses = Counter(self._names.values())

    def describe(self, value: Any) -> Any:
        """`value` as plain data."""
        if isinstance(value, dict):
            return {key: self.describe(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.describe(item) for item in value]
        return self._name(value) if callable(value) or is_ready_made(value) else value

    def _name(self, function: Any) -> str:
        if id(function) not in self._names:
            name = by_name(function)
            self._uses[name] += 1
            self._names[id(function)] = name + f" {self._uses[name]}" * (self._uses[name] > 1)
        return self._names[id(function)]


def refuse_shadowed_plugins(settings: Settings, plugins: Plugins) -> None:
    """Our own names come first, so a plugin's function of such a name would silently not run."""
    built_in = {name: "loss" for name, loss in LOSSES.items() if loss is settings.loss}
    built_in |= {part["name"]: "optimizer" for part in parts(settings.optimizer)}
    for name in built_in.keys() & plugins.keys():
        problem = f"{name} is built in, and a plugin defines it too; rename the plugin's function"
        raise SettingError((built_in[name],), problem)
