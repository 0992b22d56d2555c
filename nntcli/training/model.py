"""A compiled model: its graph, its optimizer and the plans of its steps. It holds no memory."""

from nntcli.config.spec import ModelSpec
from nntcli.data.checks import Port
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode, lower, new_controls
from nntcli.graph.network import compile_graph
from nntcli.layers.loss import Loss
from nntcli.memory.plan import MemoryPlan, plan_memory
from nntcli.ops.op import Op
from nntcli.ops.tensor import Tensor
from nntcli.training.optimizer import Optimizer


class Model:
    def __init__(self, spec: ModelSpec, mode: Mode | None, threads: int) -> None:
        """Without a `mode`, a model that has a loss is for training, and others for inference."""
        self.spec, self.threads = spec, threads
        self.graph = compile_graph(spec, with_loss=mode is not Mode.INFER)
        self.mode = mode or (Mode.TRAIN if self.graph.losses else Mode.INFER)
        if self.mode is not Mode.INFER and not self.graph.losses:
            hint = "Add `loss = cross` for classes or `loss = mse` for numbers."
            raise spec.model_section.error("loss", f"has no loss, so it cannot {self.mode}", hint)
        if self.mode is Mode.TRAIN and not any(weight.is_trained for weight in self.graph.weights):
            raise InputError(spec.path, "no layer has weights to train", "Are they all frozen?")
        trained = self.graph.weights if self.mode is Mode.TRAIN else ()
        self.optimizer = Optimizer(spec.optimizer, spec.schedule, trained)
        self.controls = new_controls()
        self._plans: dict[tuple[Mode, int], MemoryPlan] = {}

    def plan(self, mode: Mode, batch: int) -> MemoryPlan:
        if (mode, batch) not in self._plans:
            step = lower(self.graph, mode, batch, self.controls, self.optimizer.apply_gradient)
            reuse = self.spec.model.memory_optimization
            self._plans[mode, batch] = plan_memory(step, self.threads, reuse)
        return self._plans[mode, batch]

    @property
    def lasting_tensors(self) -> list[Tensor]:
        weights = [weight.view for weight in self.graph.weights]
        views = [*weights, *self.optimizer.moments, self.optimizer.coefficients, *self.controls]
        return [view.tensor for view in views]

    @property
    def initializers(self) -> list[Op]:
        return [weight.initialize(self.controls.clock) for weight in self.graph.weights]

    @property
    def input_ports(self) -> list[Port]:
        return [Port(node.name, shape) for node in self.graph.inputs for shape in node.input_shapes]

    @property
    def label_ports(self) -> list[Port]:
        """Without a loss, a data file's labels are taken to be shaped like the outputs."""
        graph = self.graph
        return [
            Port(node.section.name, node.output_shapes[0], node.layer.activation)
            for node in graph.losses
            if isinstance(node.layer, Loss)
        ] or [Port(name, graph.nodes[name].output_shapes[output]) for name, output in graph.outputs]
