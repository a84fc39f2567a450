"""Runs small graphs on ONNX Runtime, in buffers that the caller owns. No other module imports it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from memfit.runtime.kernels.protobuf import Node, encode_model

# onnxruntime reports to its makers from the moment it is imported; its switch in the API comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

Arrays = Mapping[str, NDArray[Any]]


class Handles:
    """The runtime's views of arrays. Making one takes twice as long as binding it, so layers share them."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, NDArray[Any]]] = {}

    def of(self, array: NDArray[Any]) -> Any:
        if (made := self._made.get(id(array))) is None:
            assert array.flags.c_contiguous, "the runtime would work on a copy"
            made = self._made[id(array)] = onnxruntime.OrtValue.ortvalue_from_numpy(array), array
        return made[0]


class Graph:
    """Every value in the graph, the intermediate ones too, lives in an array that `run` is given.

    The runtime therefore allocates nothing while it runs, which is what makes a plan exact. A graph uses
    the calling thread alone, releases the GIL, and may run on many threads at once.
    """

    def __init__(self, nodes: Sequence[Node], constants: Arrays | None = None) -> None:
        """`constants` are copied, and matrices among them are laid out once for faster products."""
        used = {name for node in nodes for name in node.inputs}
        constants = {name: array for name, array in (constants or {}).items() if name in used}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 3
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in constants.values()]
        if values:
            options.add_external_initializers(list(constants), values)
        model = encode_model(nodes, {name: array.shape for name, array in constants.items()})
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [node.output for node in nodes if not node.small]

    def bind(self, arrays: Arrays, handles: Handles | None = None) -> Callable[[], None]:
        """A call that runs the graph on `arrays`: contiguous, exactly shaped, and kept by the caller."""
        binding, handles = self._session.io_binding(), handles or Handles()
        for name in self._inputs:
            binding.bind_ortvalue_input(name, handles.of(arrays[name]))
        for name in self._outputs:
            binding.bind_ortvalue_output(name, handles.of(arrays[name]))
        return partial(self._session.run_with_iobinding, binding)

    def run(self, arrays: Arrays, handles: Handles | None = None) -> None:
        self.bind(arrays, handles)()
