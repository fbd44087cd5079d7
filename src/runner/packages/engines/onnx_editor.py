"""Changes to an ONNX graph that both of its engines need: for bfloat16 modules, and for weights of lower precision."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...errors import Failed
from ...formats.files import write_json
from .onnx_graph import GROUPED_PRODUCT, INT8, WEIGHTS_FILE, WEIGHTS_FORMAT, WRITTEN, Weight

# The largest that divides a row is used. With more values to a scale, the error grows and the speed does not.
_BLOCKS = (64, 32, 16)
_BEFORE_RANKING = ("Add", "Cast", "Identity", "Reshape", "Sigmoid", "Softmax")
_TYPES = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
_COMPUTED_IN_FLOAT32 = {TensorProto.FLOAT: "float32", TensorProto.BFLOAT16: "bfloat16"}


class Product(NamedTuple):
    """The product of an activation with a weight matrix."""

    activation: str
    source: str
    # Whether the module's tensor is [inputs, outputs]. That of `nn.Linear` is not.
    is_transposed: bool
    outputs: int
    inputs: int
    source_type: str
    # Whether the module computes it in that type, which it may do by autocast.
    is_in_bfloat16: bool

    def as_int8(self) -> Weight | None:
        block = next((size for size in _BLOCKS if self.inputs % size == 0), None)
        return Weight(self.source, INT8, self.is_transposed, block) if block else None


class Editor:
    """`names` are the graph's last inputs, which are the module's weights."""

    def __init__(self, model: onnx.ModelProto, names: list[str]) -> None:
        self.model = model
        self.graph = model.graph
        self._weights = {name: Weight(name) for name in names}
        self._sources = {value.name: value.type.tensor_type for value in self.graph.input if value.name in names}
        self._names_made = 0
        # The outputs of casts that are float32 only because the engines need that.
        self._were_bfloat16: set[str] = set()

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Adds a node in the place of the one that is being replaced, and returns the name of its output."""
        self._names_made += 1
        output = output or f"edited_{self._names_made}"
        self.graph.node.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, values: Any, dtype: str | None = None) -> str:
        return self.add("Constant", value=numpy_helper.from_array(numpy.asarray(values, dtype)))

    def cast(self, name: str, dtype: str, output: str = "") -> str:
        return self.add("Cast", name, to=_TYPES[dtype], output=output)

    def take(self, weight: Weight, product: Product) -> None:
        """The graph gets this form of a weight as an input."""
        if weight.name in self._weights:
            return
        self._weights[weight.name] = weight
        if weight.form == INT8:
            blocks = [product.outputs, product.inputs // weight.block]
            self._add_input(weight.name, TensorProto.UINT8, [*blocks, weight.block])
            self._add_input(weight.scales_name, TensorProto.FLOAT, blocks)
        else:
            self._add_input(weight.name, _TYPES[weight.form], [product.outputs, product.inputs])

    def _add_input(self, name: str, element_type: int, shape: list[int]) -> None:
        self.graph.input.append(helper.make_tensor_value_info(name, element_type, shape))

    def _rewriting(self) -> Iterator[onnx.NodeProto]:
        """The loop's body appends each node to the graph again, or adds others in its place."""
        earlier = list(self.graph.node)
        yield from earlier
        del self.graph.node[: len(earlier)]

    def return_written(self, positions: Sequence[int]) -> None:
        """Adds an output for each of these inputs: the result of the node that puts new rows into it."""
        given = {self.graph.input[position].name: self.graph.input[position] for position in positions}
        renamed: dict[str, str] = {}
        for node in self.graph.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            if node.op_type == "ScatterND" and node.input[0] in given:
                renamed[node.output[0]] = node.input[0] + WRITTEN
                node.output[0] = node.input[0] + WRITTEN
                self.graph.output.add(name=node.output[0], type=given.pop(node.input[0]).type)
        if given:
            raise Failed("the exporter has not kept the writes into its key-value cache")

    def split_experts(self) -> None:
        """Each expert gets its rows and a matrix of its own. An engine skips a product without rows."""
        producers = {output: node for node in self.graph.node for output in node.output}
        for node in self._rewriting():
            if node.op_type != GROUPED_PRODUCT:
                self.graph.node.append(node)
                continue
            rows, source, sizes = node.input
            is_transposed = source in producers and _attributes(producers[source]).get("perm") == [0, 2, 1]
            source = producers[source].input[0] if is_transposed else source
            if source not in self._sources:
                raise Failed("its experts' weights are computed in each call")
            experts, *shape = (size.dim_value for size in self._sources[source].shape.dim)
            groups = [f"{node.output[0]}_rows_{expert}" for expert in range(experts)]
            self.graph.node.append(helper.make_node("Split", [rows, sizes], groups))
            products = []
            for expert, group in enumerate(groups):
                matrix = f"{source}[{expert}]"
                if matrix not in self._weights:
                    self._weights[matrix] = Weight(matrix)
                    self._add_input(matrix, self._sources[source].elem_type, shape)
                    self._sources[matrix] = self.graph.input[-1].type.tensor_type
                matrix = self.add("Transpose", matrix, perm=[1, 0]) if is_transposed else matrix
                products.append(self.add("MatMul", group, matrix))
            self.add("Concat", *products, axis=0, output=node.output[0])

    def replace_products(self, replace: Callable[[Product], str | None]) -> None:
        """`replace` adds the nodes of a product and names their output, or returns None to leave it as it is."""
        producers = {output: node for node in self.graph.node for output in node.output}
        # Such as a router's scores. In fewer bits, equal ones would be common, and their order is not defined.
        ranked = set()
        for node in reversed(self.graph.node):
            if node.op_type == "TopK" or (node.op_type in _BEFORE_RANKING and node.output[0] in ranked):
                ranked.update(node.input)
        for node in self._rewriting():
            product = None if node.output[0] in ranked else self._product_in(node, producers)
            result = product and replace(product)
            if not result:
                self.graph.node.append(node)
            elif len(node.input) > 2 and node.input[2]:
                self.add("Add", result, node.input[2], output=node.output[0])
            else:
                self.add("Identity", result, output=node.output[0])

    def _product_in(self, node: onnx.NodeProto, producers: dict[str, onnx.NodeProto]) -> Product | None:
        options = _attributes(node)
        is_plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
        if node.op_type not in ("MatMul", "Gemm") or not is_plain:
            return None
        name = node.input[1]
        is_transposed = not options.get("transB")
        last_cast = None
        while before := producers.get(name):
            if before.op_type == "Transpose" and _attributes(before).get("perm", [1, 0]) == [1, 0]:
                is_transposed = not is_transposed
            elif before.op_type == "Cast" and _attributes(before)["to"] == TensorProto.FLOAT:
                last_cast = last_cast or name
            else:
                return None
            name = before.input[0]
        source = self._sources.get(name)
        if not source or len(source.shape.dim) != 2 or source.elem_type not in _COMPUTED_IN_FLOAT32:
            return None
        rows, columns = (size.dim_value for size in source.shape.dim)
        outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
        dtype = _COMPUTED_IN_FLOAT32[source.elem_type]
        return Product(node.input[0], name, is_transposed, outputs, inputs, dtype, last_cast in self._were_bfloat16)

    def compute_bfloat16_in_float32(self) -> None:
        """Neither engine has CPU kernels for all operators in it. Inputs, weights and outputs keep their type."""
        narrow_inputs, narrow_outputs = (
            {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.BFLOAT16}
            for values in (self.graph.input, self.graph.output)
        )
        del self.graph.value_info[:]
        for tensor in self.graph.initializer:
            _widen(tensor)
        at_the_ends = narrow_inputs | narrow_outputs
        widened = dict[str, str]()

        def wide(name: str) -> str:
            if name in at_the_ends and name not in widened:
                widened[name] = self.cast(name, "float32")
                self._were_bfloat16.add(widened[name])
            return widened.get(name, name)

        def narrow(name: str) -> str:
            return name if name in narrow_inputs else self.cast(wide(name), "bfloat16")

        for node in self._rewriting():
            inputs = list(node.input)
            output = node.output[0]
            if output.endswith(WRITTEN) and output in narrow_outputs:
                # A key-value cache, which is not converted there and back in each step.
                node.input[2] = narrow(inputs[2])
                self.graph.node.append(node)
            elif node.op_type == "Gather" and inputs[0] in narrow_inputs and output not in narrow_outputs:
                # Only the rows that are used of an embedding.
                self.cast(self.add("Gather", *inputs, **_attributes(node)), "float32", output)
            else:
                if node.op_type == "Cast" and _attributes(node)["to"] == TensorProto.BFLOAT16:
                    self._were_bfloat16.add(output)
                _widen_attributes(node)
                node.input[:] = inputs if node.op_type == "Shape" else map(wide, inputs)
                finals = [name for name in node.output if name in narrow_outputs]
                widened.update({name: f"{name}_float32" for name in finals})
                node.output[:] = [widened.get(name, name) for name in node.output]
                self.graph.node.append(node)
                for name in finals:
                    self.cast(widened[name], "bfloat16", name)

    def finish(self, code: Path) -> list[onnx.ValueInfoProto]:
        """Removes what is not used, writes the list of weights beside `code`, and returns the inputs for those."""
        needed = {value.name for value in self.graph.output}
        for position in reversed(range(len(self.graph.node))):
            if needed.isdisjoint(self.graph.node[position].output):
                del self.graph.node[position]
            else:
                needed.update(self.graph.node[position].input)
        weights = [weight for name, weight in self._weights.items() if name in needed]
        write_json(code.with_name(WEIGHTS_FILE), {"format": WEIGHTS_FORMAT, "weights": weights})
        names = {*self._weights, *(weight.scales_name for weight in weights)}
        for position in reversed(range(len(self.graph.input))):
            if (name := self.graph.input[position].name) in names and name not in needed:
                del self.graph.input[position]
        return [value for value in self.graph.input if value.name in names]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _widen_attributes(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name in ("to", "stash_type", "dtype") and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("t"):
            _widen(attribute.t)


def _widen(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.BFLOAT16:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(numpy.float32), tensor.name))
