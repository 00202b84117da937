"""Resolves rules and the target's constraints into a plan."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from qatforge.errors import InputError
from qatforge.qat.layers import SWAPS, Stub
from qatforge.qat.planning.config import Config, Rule
from qatforge.qat.planning.fitting import (
    StaysFloat,
    fit_activation,
    fit_target,
    fit_weight,
    scheme_for,
)
from qatforge.qat.planning.plan import Plan, Site
from qatforge.qat.planning.survey import Weight, read_by_ancestors, weights_of
from qatforge.schemes import TARGETS, Format, Method, Scheme

SKIPPED = "skipped"
KEPT_BY_SCHEME = "this scheme keeps embeddings and the output head float on this target"
_ASKED = (SKIPPED, KEPT_BY_SCHEME)
_TOKEN_KINDS = ("linear", "transposed_linear", "attention")


def make_plan(model: nn.Module, config: Config) -> Plan:
    """Decide every quantizer. This is the last step that may refuse a model."""
    rules = rules_by_module(model, config)
    read_outside = read_by_ancestors(model)
    find_head = getattr(model, "get_output_embeddings", None)
    head = find_head() if find_head else None

    sites: list[Site] = []
    holders: dict[nn.Parameter, list[int]] = defaultdict(list)
    blocks: list[str] = []  # modules that count as one layer
    for path, module in model.named_modules():
        rule, weights = rules[path], weights_of(module)
        scheme = scheme_for(rule, config)
        inside_block = any(path.startswith(block) for block in blocks)
        if not inside_block and not rule.skip and (rule.leaf or rule.layer):
            blocks.append(f"{path}." if path else "")
            inside_block = True
            sites.append(
                _block_site(path if rule.layer else _entry(path, module), rule, scheme, config)
            )
        elif isinstance(module, Stub) and not inside_block and not rule.skip:
            sites.extend(_stub_sites(path, module, rule, scheme, config))
        for weight in weights:
            site = Site(path, weight.kind, weight.name, tuple(weight.tensor.shape))
            if inside_block or rule.skip:
                site = replace(site, note=SKIPPED)
            else:
                # A `forward` on the instance, as accelerate's hooks put there, outlives a swap.
                stock = type(module) in SWAPS and "forward" not in vars(module)
                swapped = stock and module not in read_outside
                site = replace(site, swapped=swapped)
                is_table = module is head or weight.kind == "embedding"
                if is_table and scheme.embedding and _singled_out(path, module, weight, config):
                    scheme = replace(scheme, embedding=scheme.weight)
                site = _weight_site(site, module, weight, rule, scheme, config, module is head)
            holders[weight.tensor].append(len(sites))
            sites.append(site)

    for indices in holders.values():
        _tie(sites, indices)
    fused = fused_sets(sites, config.target)
    for indices in fused:
        _treat_alike(sites, indices, config.target)
    plan = Plan(
        scheme_for(config.default_rule, config).name,
        config.target,
        tuple(_share_inputs(model, sites)),
        sum(parameter.numel() for parameter in model.parameters() if parameter.ndim < 2),
        config.dtype.itemsize,
        tuple(
            tuple(sites[index].name for index in indices)
            for indices in fused
            if (method := sites[indices[0]].weight) and method.format.scale_type == "e4m3"
        ),
    )
    _refuse_mostly_float(plan)
    return plan


def rules_by_module(model: nn.Module, config: Config) -> dict[str, Rule]:
    """Each module's settings, from every rule that matches it or one of its ancestors."""
    rules = config.all_rules
    matched: dict[str, set[int]] = {}
    flagged: set[str] = set()
    for path, module in model.named_modules():
        kinds = [weight.kind for weight in weights_of(module)]
        kinds += ["activation"] if isinstance(module, Stub) else []
        parent = path.rpartition(".")[0]
        own = {index for index, rule in enumerate(rules) if rule.matches(path, module, kinds)}
        matched[path] = own | matched.get(parent, set())
        if getattr(module, "skip_quant", False) or parent in flagged:
            flagged.add(path)
    for index, rule in enumerate(rules):
        if not any(index in indices for indices in matched.values()):
            names = [path for path, module in model.named_modules() if weights_of(module)]
            raise InputError(
                f"No layer matches {rule}. The layers have names such as "
                f"{', '.join(dict.fromkeys(names[:3] + names[-2:]))}; `qatforge inspect` lists all."
            )
    merged = {}
    for path, indices in matched.items():
        rule = config.default_rule
        for index in sorted(indices):
            rule = rules[index].over(rule)
        merged[path] = replace(rule, skip=True) if path in flagged else rule
    return merged


def _singled_out(path: str, module: nn.Module, weight: Weight, config: Config) -> bool:
    """Whether a rule gives a scheme to this very layer, and not to a block or to every Linear."""
    return any(
        rule.scheme
        and (rule.name or rule.module is not None or (rule.type and weight.kind == "embedding"))
        and rule.matches(path, module, [weight.kind])
        for rule in config.all_rules
    )


def _weight_site(
    site: Site,
    module: nn.Module,
    weight: Weight,
    rule: Rule,
    scheme: Scheme,
    config: Config,
    is_head: bool,
) -> Site:
    target = TARGETS[config.target]
    is_table = weight.kind == "embedding" or is_head
    method = scheme.embedding if is_table else scheme.weight
    if method is None or (is_head and not target.quantizes_head):
        return replace(site, note=KEPT_BY_SCHEME)
    if weight.kind is None:
        return replace(site, note=f"no quantized form for this part of {type(module).__name__}")
    if weight.kind not in target.layers:
        return replace(site, note=f"{target.name} has no quantized {weight.kind}")
    try:
        method, note = fit_weight(method, weight, config)
    except StaysFloat as reason:
        return replace(site, note=str(reason))

    input = None
    if weight.kind == "experts" or isinstance(module, NonDynamicallyQuantizableLinear):
        if scheme.activation and not note:
            note = "its input arises inside its module, and stays float"
    elif scheme.activation and weight.kind != "embedding":
        input = fit_activation(scheme.activation, has_tokens=weight.kind in _TOKEN_KINDS)
        size = input and input.format.group_size
        if size and config.target == "torch" and site.shape[weight.input_axis or 0] % size:
            input, note = None, f"groups of {size} do not divide the input, which stays float"
        if input and is_head and input.format.bits < 8:
            input, note = None, "the output head's input stays float"
    site = replace(site, weight=method, input=input, custom=rule.is_custom, note=note)
    site = fit_target(site, config)
    output = _recording(config) if config.record_outputs else None
    static = site.input and site.input.source != "current" and not site.input.observe_only
    if not (static and site.swapped and weight.kind in ("conv", "depthwise_conv")):
        return replace(site, output=output, equalised=_may_equalise(site, rule, config))
    # In a graph, stubs mark the outputs, after the activation functions that fuse.
    output = site.input if target.conv_output and not config.graph else output
    return replace(site, output=output, integer_bias=target.integer_bias)


def _may_equalise(site: Site, rule: Rule, config: Config) -> bool:
    """Outlying channels ruin a scale that a whole tensor shares, and any scale below 8 bits."""
    chosen = rule.activation_method or rule.activation or rule.weight_preprocess or rule.is_custom
    if chosen or config.paddle or not config.calibrated or not TARGETS[config.target].scales_inputs:
        return False
    if not (site.kind == "linear" and site.swapped and site.input and site.weight):
        return False
    format = site.input.format
    coarse = format.granularity == "tensor" or format.bits < 8
    return coarse and format.grid == "int" and site.weight.source == "learned"


def _share_inputs(model: nn.Module, sites: list[Site]) -> list[Site]:
    """A layer that names the stub in front of it needs no input quantizer of its own."""
    stubs = {site.module: site.input for site in sites if site.kind == "activation"}

    def shared(site: Site) -> Site:
        stub = getattr(model.get_submodule(site.module), "fed_by", None)
        if site.input and site.input.source != "current" and stubs.get(stub or "") == site.input:
            return replace(site, input=None, input_from=stub, equalised=False)
        return site

    return list(map(shared, sites))


def _entry(path: str, module: nn.Module) -> str:
    """Where a leaf's quantizer goes. A Sequential would run one of its own as a further layer."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        raise InputError(f"{path} only holds modules, and has no input. Make each of them a leaf.")
    if isinstance(module, nn.Sequential) and len(module):
        name, first = next(module.named_children())
        return _entry(f"{path}.{name}".lstrip("."), first)
    return path


def _block_site(path: str, rule: Rule, scheme: Scheme, config: Config) -> Site:
    if rule.layer:
        return Site(path, None, custom=True, note="the user's own layer")
    input = scheme.activation and fit_activation(scheme.activation, has_tokens=False)
    return fit_target(Site(path, "activation", input=input, custom=rule.is_custom), config)


def _stub_sites(path: str, stub: Stub, rule: Rule, scheme: Scheme, config: Config) -> list[Site]:
    site = _block_site(path, rule, scheme, config)
    if stub.observe_only:
        site = replace(site, input=_recording(config), custom=False)
    return [site] if site.input else []


def _recording(config: Config) -> Method:
    method = Method(Format(), "moving_average", observe_only=True)
    # Paddle's eager and graph observers start differently.
    return replace(method.as_paddle(), initial=float(config.graph)) if config.paddle else method


def _kept_float(site: Site, note: str | None) -> Site:
    return Site(site.module, site.kind, site.parameter, site.shape, tied_to=site.tied_to, note=note)


def _tie(sites: list[Site], indices: list[int]) -> None:
    """Sites that hold one tensor share the narrowest of their quantizers, or all stay float."""
    first = sites[indices[0]]
    methods = filter(None, (sites[index].weight for index in indices))
    method = min(methods, key=lambda method: method.format.bits, default=None)
    floating = next((sites[index] for index in indices if sites[index].weight is None), None)
    for index in indices if len(indices) > 1 else ():
        site = replace(sites[index], weight=method, integer_bias=False, equalised=False)
        site = site if index == indices[0] else replace(site, tied_to=first.name)
        sites[index] = _kept_float(site, floating.note) if floating else site


def fused_sets(sites: Sequence[Site], target: str) -> list[list[int]]:
    """The indices of sibling layers that the runtime joins."""
    sets: dict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for index, site in enumerate(sites):
        parent, _, name = site.module.rpartition(".")
        for names in TARGETS[target].fused:
            if name in names and site.parameter:
                sets[parent, names].append(index)
    return list(sets.values())


def _treat_alike(sites: list[Site], indices: list[int], target: str) -> None:
    members = [sites[index] for index in indices]
    if len({(site.weight and site.weight.format, site.input) for site in members}) == 1:
        return
    floating = next((site for site in members if site.weight is None), None)
    if floating is None:
        raise InputError(
            f"{target} runs {', '.join(site.module for site in members)} as one layer, "
            "but the rules give them different schemes. Give them the same one."
        )
    for index, site in zip(indices, members, strict=True):
        if site.weight:
            sites[index] = _kept_float(
                site, f"{floating.note}: it runs fused with {floating.module}"
            )


def _refuse_mostly_float(plan: Plan) -> None:
    unasked = [
        site
        for site in plan.sites
        if site.weight is None and site.parameters and not (site.note or "").startswith(_ASKED)
    ]
    if 2 * sum(site.parameters for site in unasked) > sum(site.parameters for site in plan.sites):
        unasked.sort(key=lambda site: -site.parameters)
        named = "; ".join(f"{site.name} ({site.note})" for site in unasked[:5])
        more = f"; and {len(unasked) - 5} more" if len(unasked) > 5 else ""
        raise InputError(
            f"Over half of the weights would stay float: {named}{more}. "
            "Choose another target or group size, or skip them on purpose (--skip, or skip=)."
        )
    if not any(site.weight or site.input or site.custom for site in plan.sites):
        raise InputError("Nothing in this model is left to quantize. Skip fewer layers.")
