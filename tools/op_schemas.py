"""Reads the operators' schemas from the sources in src/ops, for tools/generate_ops.py.

A schema is either the string of a TAPER_OP block, or a line of variants.txt. The lines of that file are the
in-place and `out` variants, which have no block, and run as their functional operator and a copy.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class ArgumentType(NamedTuple):
    enumerator: str  # Of `Type`, in src/core/dispatch/op.h.
    cpp: str
    python: str


class ResultType(NamedTuple):
    enumerator: str  # Of `Returns`, in src/core/dispatch/op.h.
    cpp: str  # What the public function returns.
    in_block: str  # What the operator's rules return.
    python: str


ARGUMENT_TYPES = {
    "Tensor": ArgumentType("tensor", "Tensor", "Tensor"),
    "Tensor[]": ArgumentType("tensors", "TensorList", "Sequence[Tensor | None]"),
    "Scalar": ArgumentType("scalar", "Scalar", "builtins.complex"),
    "int": ArgumentType("int_", "int64_t", "int"),
    "SymInt": ArgumentType("size", "Size", "int"),
    "float": ArgumentType("float_", "double", "float"),
    "bool": ArgumentType("bool_", "bool", "bool"),
    "int[]": ArgumentType("ints", "Shape", "Sequence[int] | int"),
    "bool[]": ArgumentType("ints", "Shape", "Sequence[bool]"),
    "SymInt[]": ArgumentType("sizes", "SizeList", "Sequence[int] | int"),
    "Scalar[]": ArgumentType("floats", "std::vector<double>", "Sequence[float]"),
    "float[]": ArgumentType("floats", "std::vector<double>", "Sequence[float]"),
    "str": ArgumentType("string", "std::string_view", "str"),
    "ScalarType": ArgumentType("dtype", "DType", "dtype"),
    "Layout": ArgumentType("layout", "Layout", "layout"),
    "Device": ArgumentType("device", "Device", "str"),
    "MemoryFormat": ArgumentType("memory_format", "MemoryFormat", "memory_format"),
    "Generator": ArgumentType("generator", "Generator", "Generator"),
    "FusedProgram": ArgumentType("fused_program", "FusedProgram", "str"),
    "ConvParams": ArgumentType("conv_params", "ConvParams", "str"),
    "QuantParams": ArgumentType("quant_params", "QuantParams", "str"),
}
# The types in src/core/fused, which only Taper's own operators take. The public header only declares them, so
# they have no defaults there. In a schema, the default `{}` is the type's own.
FUSED_TYPES = ("FusedProgram", "ConvParams", "QuantParams")


def tuple_of_tensors(enumerator: str, count: int) -> ResultType:
    array = f"std::array<Tensor, {count}>"
    return ResultType(enumerator, array, array, f"tuple[{', '.join(['Tensor'] * count)}]")


# By the types after a schema's arrow.
RESULT_TYPES = {
    "": ResultType("nothing", "void", "void", "None"),
    "Tensor": ResultType("tensor", "Tensor", "Tensor", "Tensor"),
    "Tensor[]": ResultType("tensors", "TensorList", "TensorList", "tuple[Tensor, ...]"),
    "Tensor,Tensor[]": ResultType(
        "tensor_and_list", "TensorList", "TensorList", "tuple[Tensor, list[Tensor]]"
    ),
    "Scalar": ResultType("scalar", "Scalar", "Scalar", "float"),
    "SymInt": ResultType("scalar", "Size", "Scalar", "int"),
    "SymBool": ResultType("scalar", "Scalar", "Scalar", "bool"),
    "bool": ResultType("scalar", "bool", "Scalar", "bool"),
    "Tensor,Tensor": tuple_of_tensors("two", 2),
    "Tensor,Tensor,Tensor": tuple_of_tensors("three", 3),
    "Tensor,Tensor,Tensor,Tensor": tuple_of_tensors("four", 4),
    "Tensor,Tensor,Tensor,Tensor,Tensor": tuple_of_tensors("five", 5),
}
# The defaults that PyTorch's schemas write as the numbers of its own enumerators.
ENUM_DEFAULTS = {
    ("ScalarType", "4"): "DType::int64",
    ("MemoryFormat", "0"): "MemoryFormat::contiguous_format",
}
# The `out` variant of a factory lacks these arguments, and takes them from the tensor that it writes.
TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory")

BLOCK = re.compile(r'^TAPER_OP\(\s*(\w+),((?:\s*"(?:[^"\\]|\\.)*")+)\)', re.MULTILINE)
STRING_LITERAL = re.compile(r'"((?:[^"\\]|\\.)*)"')
# Such as `Tensor(a!) self`, `Tensor?[] indices` or `int[2]? stride=None`.
PARAMETER = re.compile(
    r"(?P<type>\w+)(?P<alias>\(.*\))?(?P<optional_items>\?)?(?P<list>\[(?P<length>\d*)\])?(?P<optional>\?)?"
    r" (?P<name>\w+)(?:=(?P<default>.*))?"
)


@dataclass
class Parameter:
    name: str
    type: str  # A key of ARGUMENT_TYPES.
    optional: bool
    length: int  # How many entries a list gets if it is given as one number, or 0.
    alias: str  # Such as "(a!)", in which "!" says that the operator writes it.
    default: str | None  # As the schema writes it.
    keyword_only: bool

    @property
    def is_written(self) -> bool:
        return "!" in self.alias

    @property
    def is_out(self) -> bool:
        return self.keyword_only and self.is_written

    @property
    def is_list(self) -> bool:
        return self.type.endswith("[]")

    @property
    def holds_tensors(self) -> bool:
        return self.type in ("Tensor", "Tensor[]")

    @property
    def needs_optional(self) -> bool:
        """An undefined tensor stands for None, so tensors need no std::optional."""
        return self.optional and not self.holds_tensors

    @property
    def value_type(self) -> str:
        """The C++ type, without regard to whether it is optional."""
        return ARGUMENT_TYPES[self.type].cpp

    @property
    def cpp_type(self) -> str:
        if not self.needs_optional:
            return self.value_type
        wrapper = "detail::Maybe" if self.is_list else "std::optional"
        return f"{wrapper}<{self.value_type}>"

    @property
    def member_type(self) -> str:
        """Its type in the operator's `Args`."""
        by_reference = self.is_list or self.type in ("Tensor", "Scalar", "Generator", *FUSED_TYPES)
        return f"const {self.cpp_type}&" if by_reference else self.cpp_type

    @property
    def declared_type(self) -> str:
        """Its type in the public function. These wrappers refuse conversions that pick the wrong overload."""
        strict = {
            "bool": "detail::Flag",
            "std::optional<bool>": "detail::MaybeFlag",
            "std::string_view": "detail::Text",
        }
        return strict.get(self.cpp_type, self.member_type)

    @property
    def cpp_default(self) -> str:
        text = self.default or ""
        if text == "None":
            return "Tensor()" if self.type == "Tensor" else "std::nullopt"
        if text == "{}":
            return f"{self.value_type}()"
        if self.is_list:
            items = text[1:-1] if text[0] == "[" else ", ".join([text] * self.length)
            return f"{self.value_type}{{{items}}}"
        if self.type == "str":
            return f'std::string_view("{text[1:-1]}")'
        if self.type == "float":
            return repr(float(text))
        return ENUM_DEFAULTS.get((self.type, text), text.lower())


@dataclass
class Operator:
    schema: str
    name: str  # Such as "aten::add.Tensor".
    parameters: list[Parameter]
    result: ResultType
    is_variant: bool = False  # Whether it is a line of variants.txt.
    required_count: int = 0  # How many parameters of the C++ function have no default.

    @property
    def function(self) -> str:
        """Such as "add"."""
        return self.name.split("::")[1].split(".")[0]

    @property
    def identifier(self) -> str:
        """Such as "add_Tensor"."""
        return self.name.split("::")[1].replace(".", "_")

    @property
    def symbol(self) -> str:
        """The name of its `Op` in C++."""
        return f"form_{self.identifier}" if self.is_variant else f"op_{self.identifier}::op"

    @property
    def is_out(self) -> bool:
        return self.parameters[-1].is_out

    @property
    def cpp_name(self) -> str:
        return f"{self.function}_out" if self.is_out else self.function

    @property
    def cpp_parameters(self) -> list[Parameter]:
        """As in ATen, the `out` tensors come first."""
        return sorted(self.parameters, key=lambda p: not p.is_out)

    @property
    def is_public(self) -> bool:
        is_internal = self.name.startswith(("taper::", "quantized_decomposed::"))
        if is_internal and not self.function.startswith("special_"):
            return False
        return not self.function.startswith("_")

    @property
    def is_method(self) -> bool:
        first = self.cpp_parameters[0]
        return self.is_public and (first.name, first.type) == ("self", "Tensor")


def parse_parameter(text: str, keyword_only: bool, schema: str) -> Parameter:
    match = PARAMETER.fullmatch(text)
    if not match:
        sys.exit(f"cannot parse '{text}' in {schema}")
    return Parameter(
        name=match["name"],
        type=match["type"] + ("[]" if match["list"] else ""),
        optional=bool(match["optional_items"] or match["optional"]),
        length=int(match["length"] or 0),
        alias=match["alias"] or "",
        default=match["default"],
        keyword_only=keyword_only,
    )


def parse_schema(schema: str, is_variant: bool = False) -> Operator:
    whole = re.fullmatch(r"([\w:.]+)\((.*)\) -> (.*)", schema)
    if not whole:
        sys.exit(f"cannot parse the schema {schema}")
    name, arguments, results = whole.groups()
    parameters = []
    keyword_only = False
    # A comma inside brackets belongs to a default, as in `dim=[0, 1]`.
    for text in re.split(r", (?![^\[]*\])", arguments) if arguments else []:
        if text == "*":
            keyword_only = True
        else:
            parameters.append(parse_parameter(text, keyword_only, schema))
    without_aliases = re.sub(r"(?<=Tensor)\(.*?\)", "", results).strip("()")
    result_types = ",".join(item.split(" ")[0] for item in without_aliases.split(", "))
    op = Operator(schema, name, parameters, RESULT_TYPES[result_types], is_variant)
    for index, parameter in enumerate(op.cpp_parameters):
        if parameter.default is None or parameter.type in FUSED_TYPES:
            op.required_count = index + 1
    return op


def by_function(operators: list[Operator]) -> dict[str, list[Operator]]:
    """Groups the overloads of each function."""
    groups = defaultdict(list)
    for op in operators:
        groups[op.function].append(op)
    return groups


def drop_ambiguous_defaults(overloads: list[Operator]) -> None:
    """Where two overloads would accept the same C++ call, the longer one is made to need more arguments."""
    accepted_calls: set[tuple[str, ...]] = set()
    for op in sorted(overloads, key=lambda op: len(op.parameters)):
        types = tuple(p.value_type for p in op.cpp_parameters)
        for count in range(op.required_count, len(types)):
            if types[:count] in accepted_calls:
                op.required_count = count + 1
        accepted_calls.update(types[:count] for count in range(op.required_count, len(types) + 1))


def read_operators(sources: list[Path]) -> list[Operator]:
    """Returns the operators of these files, sorted by name."""
    operators = []
    for source in sources:
        text = source.read_text()
        if source.suffix == ".txt":
            operators += [parse_schema(line, is_variant=True) for line in text.splitlines() if line[0] != "#"]
        for identifier, literals in BLOCK.findall(text):
            op = parse_schema("".join(STRING_LITERAL.findall(literals)).replace('\\"', '"'))
            if identifier != op.identifier:
                sys.exit(f"{source}: the block of {op.name} must be named {op.identifier}")
            operators.append(op)
    operators.sort(key=lambda op: op.name)
    for overloads in by_function(operators).values():
        for is_out in (False, True):
            drop_ambiguous_defaults([op for op in overloads if op.is_out == is_out])
    return operators


def functional_variant(op: Operator, groups: dict[str, list[Operator]]) -> Operator | None:
    """For an in-place or `out` operator, returns the overload that takes the same and writes nothing."""
    if not any(p.is_written for p in op.parameters):
        return None
    name = re.sub(r"^__i(\w+)__$", r"__\1__", op.function)  # Such as __iand__, the in-place __and__.
    if not name.endswith("__"):
        name = name.removesuffix("_")
    inputs = [p for p in op.parameters if not p.is_out]
    missing_options = set(TENSOR_OPTIONS) - {p.name for p in inputs} if op.is_out else set()
    for ignored in (set(), missing_options):
        for other in groups.get(name, []):
            types = [p.cpp_type for p in other.parameters if p.name not in ignored]
            if types == [p.cpp_type for p in inputs] and not any(p.alias for p in other.parameters):
                return other
    return None
