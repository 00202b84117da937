"""From a model, a scheme, rules and a target to a plan."""

from qatforge.qat.planning.config import Config, Rule
from qatforge.qat.planning.plan import Plan, Site, plan_of
from qatforge.qat.planning.resolve import make_plan

__all__ = ["Config", "Plan", "Rule", "Site", "make_plan", "plan_of"]
