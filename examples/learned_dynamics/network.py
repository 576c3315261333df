"""Reads an ONNX file as a JAX function from a state and a control to the next state."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.inliner
import onnx.reference
import onnx.version_converter
from jax import Array
from numpy.typing import NDArray

from .operators import FLOAT_TYPES, KINKED, OPERATORS

OLDEST_OPSET = 13  # before it, several operators took as attributes what are now inputs
STANDARD_DOMAINS = ("", "ai.onnx")


class UnsuitableModel(ValueError):
    """The file cannot serve as dynamics. The message says why."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def read_model(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise UnsuitableModel("there is no such file")
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model, full_check=True)
        model = onnx.inliner.inline_local_functions(model)
        if any(o.domain in STANDARD_DOMAINS and o.version < OLDEST_OPSET for o in model.opset_import):
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:  # protobuf, the checker and the converter each have their own
        raise UnsuitableModel(f"it is not a valid ONNX model ({first_line(error)})") from error
    used = {
        n.op_type if n.domain in STANDARD_DOMAINS else f"{n.domain}.{n.op_type}" for n in model.graph.node
    }
    if unknown := sorted(used - OPERATORS.keys()):
        raise UnsuitableModel(f"it uses {', '.join(unknown)}. These are supported: {', '.join(OPERATORS)}")
    return model


def vector_shape(port: onnx.ValueInfoProto) -> tuple[int, ...]:
    """The shape of an input or output, for a batch of one."""
    tensor = port.type.tensor_type
    if tensor.elem_type not in FLOAT_TYPES:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type)
        raise UnsuitableModel(f"'{port.name}' has the type {kind}, and must be FLOAT or DOUBLE")
    sizes = [axis.dim_value for axis in tensor.shape.dim]  # zero where the size is left open
    if len(sizes) not in (1, 2) or sizes[-1] < 1 or max(sizes[:-1], default=1) > 1:
        shown = ", ".join(str(axis.dim_value or axis.dim_param or "?") for axis in tensor.shape.dim)
        raise UnsuitableModel(
            f"'{port.name}' has the shape [{shown}], and must be [n], [1, n] or [batch, n] with a fixed n"
        )
    return (1,) * (len(sizes) - 1) + (sizes[-1],)


def widened(tensor: onnx.TensorProto) -> NDArray[Any]:
    array: NDArray[Any] = onnx.numpy_helper.to_array(tensor)
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    found = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type == "Split":
        found["num_outputs"] = len(node.output)
    return {name: widened(a) if isinstance(a, onnx.TensorProto) else a for name, a in found.items()}


class Network:
    """Computes in float64 whatever the file holds, since IPOPT's tolerances are below float32's noise."""

    def __init__(self, path: Path) -> None:
        self.model = read_model(path)
        graph = self.model.graph
        self.weights = {tensor.name: widened(tensor) for tensor in graph.initializer}
        self.inputs = [port for port in graph.input if port.name not in self.weights]
        self.is_smooth = not any(node.op_type in KINKED for node in graph.node)
        if len(self.inputs) not in (1, 2) or len(graph.output) != 1:
            raise UnsuitableModel(
                f"it has {len(self.inputs)} input(s) and {len(graph.output)} output(s). It must take the "
                "state and the control, apart or joined in that order, and give only the next state"
            )
        widths = [vector_shape(port)[-1] for port in self.inputs]
        self.states = vector_shape(graph.output[0])[-1]
        self.controls = sum(widths) - self.states
        if self.controls < 1:
            raise UnsuitableModel(f"it maps {sum(widths)} numbers to {self.states}, which leaves no control")
        if len(widths) == 2 and widths[0] != self.states:
            raise UnsuitableModel(
                f"its first input, the state, has {widths[0]} numbers, but its output has {self.states}"
            )
        traced = jax.eval_shape(self.step, np.zeros(self.states), np.zeros(self.controls))
        if traced.size != self.states:
            raise UnsuitableModel(f"it gives {traced.size} numbers, but declares {self.states}")

    def feeds(self, state: Any, control: Any, xp: Any) -> dict[str, Any]:
        parts = [state, control] if len(self.inputs) == 2 else [xp.concatenate([state, control])]
        return {port.name: part.reshape(vector_shape(port)) for port, part in zip(self.inputs, parts)}

    def step(self, state: Array, control: Array) -> Array:
        values = self.weights | self.feeds(state, control, jnp)
        for node in self.model.graph.node:
            try:
                operands = [values[name] if name else None for name in node.input]
                results = OPERATORS[node.op_type](*operands, **attributes_of(node))
                values.update(zip(node.output, results if isinstance(results, list) else [results]))
            except (KeyError, IndexError, TypeError, ValueError) as error:
                cause = f"its {node.op_type} that makes '{node.output[0]}' cannot run ({first_line(error)})"
                raise UnsuitableModel(cause) from error
        return jnp.ravel(values[self.model.graph.output[0].name])

    def reference_steps(self, states: NDArray[Any], controls: NDArray[Any]) -> NDArray[Any]:
        """`step` for each row, by ONNX's own evaluator and in the file's own precision."""
        evaluator: Any = onnx.reference.ReferenceEvaluator(self.model)
        types = [
            onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type) for port in self.inputs
        ]
        rows = []
        for state, control in zip(states, controls):
            feeds = self.feeds(state, control, np).items()
            rows.append(
                evaluator.run(None, {name: x.astype(t) for (name, x), t in zip(feeds, types)})[0].ravel()
            )
        return np.stack(rows)
