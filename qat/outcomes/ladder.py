"""The widths that a target can mix, as plans: which layers move together, and what each costs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from qatforge.qat.calls import Call
from qatforge.qat.outcomes.allocation import Option
from qatforge.qat.outcomes.sensitivity import curvatures
from qatforge.qat.planning import Config, Plan, Rule, Site, make_plan
from qatforge.qat.planning.fitting import scheme_for
from qatforge.qat.planning.resolve import fused_sets, rules_by_module
from qatforge.schemes import TARGETS


class Ladder:
    """A unit is the modules that must share a scheme: tied ones, and those that run fused."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.model, self.config = model, config
        self.rungs = TARGETS[config.target].ladder
        asked = rules_by_module(model, replace(config, scheme=""))
        pinned = {path for path, rule in asked.items() if rule.scheme or rule.weight}
        self.units = list(filter(pinned.isdisjoint, _units(make_plan(model, config))))

    def configured(self, rungs: Sequence[int]) -> Config:
        """The settings with each unit on its rung. What a user's rule pins is in no unit."""
        rules = [
            Rule(module=self.model.get_submodule(path), path=path, scheme=scheme, group_size=size)
            for unit, (scheme, size) in zip(self.units, (self.rungs[r] for r in rungs), strict=True)
            for path in unit
        ]
        return replace(self.config, rules=[*rules, *self.config.rules])

    def plan(self, rungs: Sequence[int]) -> Plan:
        """Named for the schemes that it mixes, the one with most weights first."""
        plan = make_plan(self.model, config := self.configured(rungs))
        rules = rules_by_module(self.model, config)
        counts: Counter[str] = Counter()
        for site in plan.sites:
            if site.weight:
                counts[scheme_for(rules[site.module], config).name] += site.parameters
        return replace(plan, scheme="+".join(scheme for scheme, _ in (+counts).most_common()))

    @torch.no_grad()
    def options(self, calls: Sequence[Call]) -> list[list[Option]]:
        """Measures how sensitive each weight is on `calls`."""
        plans = [self.plan([rung] * len(self.units)) for rung in range(len(self.rungs))]
        weights = {s.name: self.model.get_parameter(s.name) for s in plans[0].sites if s.parameters}
        found = curvatures(self.model, set(weights.values()), calls)

        def option(sites: list[Site]) -> Option:
            rounded = ((site, weights[site.name]) for site in sites if site.weight)
            return Option(
                sum(site.stored_bytes(plans[0].float_size) for site in sites),
                sum(found[weight].cost(site, weight) for site, weight in rounded),
            )

        by_rung = list(map(_by_module, plans))
        measured = (
            [option([site for path in unit for site in held[path]]) for held in by_rung]
            for unit in self.units
        )
        # Nothing is known of a layer that the calls did not reach, so it stays widest.
        return [each if each[0].cost else each[-1:] * len(each) for each in measured]


def _by_module(plan: Plan) -> Mapping[str, list[Site]]:
    held = defaultdict(list)
    for site in plan.sites:
        if site.parameters:
            held[site.module].append(site)
    return held


def _units(plan: Plan) -> list[list[str]]:
    sites = {site.name: site for site in plan.sites if site.weight}
    leader = {site.module: sites[site.tied_to or site.name].module for site in sites.values()}
    for indices in fused_sets(plan.sites, plan.target):
        paths = [plan.sites[index].module for index in indices]
        leader |= {path: paths[0] for path in paths if path in leader}
    units = defaultdict(list)
    for path, first in leader.items():
        units[first].append(path)
    return list(units.values())
