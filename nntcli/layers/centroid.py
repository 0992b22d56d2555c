"""Classification by the nearest class mean."""

from nntcli.config.values import Count, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.layers.loss import Labelled
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import if_greater, maximum, sqrt, value
from nntcli.ops.map import assign, positions
from nntcli.ops.matmul import matmul
from nntcli.ops.pooling import GlobalMax
from nntcli.ops.reduction import Sum
from nntcli.ops.rowwise import SquaredDistances
from nntcli.ops.tensor import View

LOWEST = -3.4e38


class CentroidKnn(Labelled, names="centroid_knn"):
    """Classifies a sample by the nearest class mean, which needs only a few samples to learn.

    Training updates the running mean of each class's samples, even if the layer is frozen. It adds
    no loss. The output is minus the distance to each class's mean, or -3.4e38 for a class not yet
    seen.
    """

    num_class: Count
    """The number of classes."""

    passes_derivative = False

    def finalize(self, init: InitLayerContext) -> Shape:
        super().finalize(init)
        init.function = "softmax"  # labels and accuracy treat the largest output as the class
        shapes = {"map": (self.num_class, init.input.size), "num_samples": (self.num_class,)}
        for name, shape in shapes.items():
            init.request_weight(name, shape, "zeros", dtype=FLOAT32, has_gradient=False)
        return Shape(1, 1, self.num_class)

    def forward(self, run: RunLayerContext) -> Ops:
        x, means, counts = run.input.reshape(run.batch, -1), *run.weights.values()
        if run.training and run.label:
            yield from self._update_means(run, x, run.label)
        squares = run.tensor("squares", (run.batch, self.num_class))
        yield SquaredDistances(squares, x, means)
        yield assign(
            run.output, if_greater(counts, 0, -sqrt(squares.reshape(*run.output.shape)), LOWEST)
        )

    def mixes_samples(self, trainable: bool) -> bool:
        return True

    def _update_means(self, run: RunLayerContext, x: View, label: View) -> Ops:
        means, counts = run.weights.values()
        best, classes, ties = (
            run.tensor(n, (run.batch, 1, 1, 1)) for n in ("best", "classes", "ties")
        )
        yield GlobalMax(best, classes, ties, label)
        # members[sample, class] is 1 for the sample's class, and otherwise 0.
        members = run.tensor("members", (run.batch, self.num_class))
        distance = abs(positions(members.shape, 1) - classes.reshape(-1, 1))
        yield assign(members, if_greater(0.5, distance, 1, 0))

        sums, new_counts = run.tensor("sums", means.shape), run.tensor("arrivals", counts.shape)
        yield matmul("cw <- bc, bw", sums, members, x)
        yield Sum(new_counts, members)
        yield assign(counts, value(counts) + new_counts)
        new, seen = value(new_counts.reshape(-1, 1)), maximum(1, counts.reshape(-1, 1))
        yield assign(means, (value(sums) - new * means) / seen + means)
