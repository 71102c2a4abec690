"""`validate`: the checks that a checkpoint has to pass."""

from ckpttool.ops.validate.operation import validate
from ckpttool.ops.validate.results import Check, ConfigField, Validation

__all__ = ["Check", "ConfigField", "Validation", "validate"]
