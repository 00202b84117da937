"""The part of torch.export's JSON schema that is safe to load.

What is written back is what these classes hold, so a field that they do not name never
reaches torch.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from qatforge.intake import program_strings as strings

MAX_NODES = 50_000
ELEMENT_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 2, 7: 4, 8: 8, 10: 8, 12: 1, 13: 2}

Name = Annotated[str, AfterValidator(strings.identifier)]
DottedPath = Annotated[str, AfterValidator(strings.dotted_path)]
Operator = Annotated[str, AfterValidator(strings.operator)]
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_,.> -]{0,128}$")]  # a mode, or an einsum
Structure = Annotated[str, Field(max_length=1 << 20), AfterValidator(strings.plain_structure)]
Integer = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Count = Annotated[int, Field(ge=0, lt=2**48)]
ScalarType = Literal[1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 13]
Strided = Literal[7]
Emptied = Annotated[dict[str, str], BeforeValidator(lambda _: {})]
# Wherever the program was exported, it loads on the CPU.
Device = Annotated[dict[str, Any], BeforeValidator(lambda _: {"type": "cpu", "index": None})]


class OneOf(BaseModel):
    """A tagged union, which torch writes as an object with one key."""

    @model_validator(mode="before")
    @classmethod
    def _has_one_known_key(cls, data: Any) -> Any:
        if not isinstance(data, dict) or len(data) != 1 or None in data.values():
            raise ValueError(f"One {cls.__name__} is damaged.")
        if (key := next(iter(data))) not in cls.model_fields:
            raise ValueError(
                f"It uses {key[:80]!r}, which a stored program may not. "
                "Export a model in eval mode that only computes on tensors."
            )
        return data


class Hint(OneOf):
    as_int: Integer | None = None
    as_bool: bool | None = None
    as_float: float | None = None


class Expression(BaseModel):
    expr_str: Annotated[str, Field(max_length=8192), AfterValidator(strings.size_expression)]
    hint: Hint | None = None


class Symbolic(Hint):
    as_expr: Expression | None = None

    @property
    def example(self) -> int:
        """Its value for the inputs that the program was exported with."""
        hint = self.as_expr.hint if self.as_expr else self
        return (hint.as_int or 0) if hint else 0


class TensorMeta(BaseModel):
    dtype: ScalarType
    sizes: list[Symbolic] = Field(max_length=16)
    requires_grad: bool
    device: Device
    strides: list[Symbolic] = Field(max_length=16)
    storage_offset: Symbolic
    layout: Strided


class Named(BaseModel):
    name: Name


class SymbolicArgument(Hint):
    as_name: Name | None = None


class OptionalTensor(OneOf):
    as_tensor: Named | None = None
    as_none: bool | None = None


class Constant(Hint):
    as_none: bool | None = None
    as_string: Word | None = None


class Argument(Constant):
    as_tensor: Named | None = None
    as_tensors: list[Named] | None = None
    as_optional_tensor: OptionalTensor | None = None
    as_optional_tensors: list[OptionalTensor] | None = None
    as_ints: list[Integer] | None = None
    as_floats: list[float] | None = None
    as_bools: list[bool] | None = None
    as_sym_int: SymbolicArgument | None = None
    as_sym_ints: list[SymbolicArgument] | None = None
    as_sym_bool: SymbolicArgument | None = None
    as_sym_float: SymbolicArgument | None = None
    as_sym_floats: list[SymbolicArgument] | None = None
    as_scalar_type: ScalarType | None = None
    as_memory_format: Literal[1, 2, 3, 4] | None = None
    as_layout: Strided | None = None
    as_device: Device | None = None


class NamedArgument(BaseModel):
    name: Name
    arg: Argument
    kind: Literal[0, 1, 2] | None = None


class Node(BaseModel):
    target: Operator
    inputs: list[NamedArgument]
    outputs: list[Argument]
    metadata: Emptied
    name: Name | None = None


class Graph(BaseModel):
    inputs: list[Argument]
    outputs: list[Argument]
    nodes: list[Node] = Field(max_length=MAX_NODES, fail_fast=True)
    tensor_values: dict[Name, TensorMeta]
    sym_int_values: dict[Name, Symbolic]
    sym_bool_values: dict[Name, Symbolic]
    sym_float_values: dict[Name, Symbolic] = {}


class Passed(BaseModel):
    arg: Argument


class ConstantInput(BaseModel):
    name: Name
    value: Constant


class ParameterInput(BaseModel):
    arg: Named
    parameter_name: DottedPath


class BufferInput(BaseModel):
    arg: Named
    buffer_name: DottedPath
    persistent: bool


class TensorConstantInput(BaseModel):
    arg: Named
    tensor_constant_name: DottedPath


class InputSpec(OneOf):
    user_input: Passed | None = None
    constant_input: ConstantInput | None = None
    parameter: ParameterInput | None = None
    buffer: BufferInput | None = None
    tensor_constant: TensorConstantInput | None = None


class OutputSpec(OneOf):
    user_output: Passed | None = None


class Signature(BaseModel):
    input_specs: list[InputSpec]
    output_specs: list[OutputSpec]


class Call(BaseModel):
    inputs: list[Argument]
    outputs: list[Argument]
    in_spec: Structure
    out_spec: Structure
    forward_arg_names: list[Name] | None = None


class RootCall(BaseModel):
    fqn: Literal[""]
    signature: Call


def _first_only(calls: Any) -> Any:
    return calls[:1] if isinstance(calls, list) else calls


class GraphModule(BaseModel):
    graph: Graph
    signature: Signature
    module_call_graph: Annotated[tuple[RootCall], BeforeValidator(_first_only)]


class Range(BaseModel):
    min_val: Integer | None
    max_val: Integer | None


class SchemaVersion(BaseModel):
    major: Count
    minor: Count


class Program(BaseModel):
    graph_module: GraphModule
    opset_version: dict[Literal["aten"], Count]
    range_constraints: dict[str, Range]
    schema_version: SchemaVersion
    verifiers: list[Literal["TRAINING", "ATEN"]] = []

    @model_validator(mode="after")
    def _keep_ranges_of_symbols(self) -> Self:
        ranges = self.range_constraints.items()
        self.range_constraints = {k: v for k, v in ranges if re.fullmatch("s[0-9]{1,6}", k)}
        return self


class Payload(BaseModel):
    path_name: str = Field(pattern="^(weight|tensor)_[0-9]{1,6}$")
    is_param: bool
    use_pickle: bool
    tensor_meta: TensorMeta

    @model_validator(mode="before")
    @classmethod
    def _is_no_pickle(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("use_pickle") is not False:
            raise ValueError("It holds a pickled object, which could run code. Use plain tensors.")
        return data


class Payloads(BaseModel):
    config: dict[DottedPath, Payload]
