"""Writes tiny transformers as ONNX graphs, spelled as PyTorch's exporters spell them."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, WIDTH, LENGTH, MAX_LENGTH = 30, 12, 9, 20
HEADS, KEY_HEADS, HEAD_WIDTH = 4, 2, 8
PADDING_TOKEN = 1
FREQUENCIES = 500.0 ** -(np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
END = 2**63 - 1


class Writer:
    """`graph.Add(x, 1.0)` adds a node. An input that is not a name becomes an initializer."""

    def __init__(self, random, batch):
        self.random, self.nodes, self.constants = random, [], []
        self.shape = [batch, "length" if batch == "n" else LENGTH]
        self.batch, self.length = [batch], [LENGTH]
        if batch == "n":
            self.batch, self.length = (self.Gather(self.Shape("input_ids"), [n]) for n in (0, 1))

    def __getattr__(self, kind):
        def add(*inputs, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            output = f"v{len(self.nodes)}"
            self.nodes.append(helper.make_node(kind, names, [output], output, **attributes))
            return output

        return add

    def constant(self, values):
        array = np.asarray(values)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weight(self, *shape):
        return self.random.normal(0, 0.4, shape)

    def reshape(self, x, *sizes):
        parts = ([size] if isinstance(size, int) else size for size in sizes)
        return self.Reshape(x, self.Concat(*parts, axis=0))

    def positions(self):
        return self.Range(0, self.Squeeze(self.length), 1)

    def dense(self, x, inputs, outputs, has_bias=True):
        product = self.MatMul(x, self.weight(inputs, outputs))
        return self.Add(self.weight(outputs), product) if has_bias else product

    def rms_norm(self, x, width, epsilon=1e-3):
        root = self.Sqrt(self.Add(self.ReduceMean(self.Pow(x, 2.0), [-1]), epsilon))
        return self.Mul(1 + self.weight(width), self.Mul(x, self.Reciprocal(root)))

    def layer_norm(self, x):
        centred = self.Sub(x, self.ReduceMean(x, [-1]))
        root = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), [-1]), 1e-3))
        return self.Add(self.Mul(self.Div(centred, root), self.weight(WIDTH)), self.weight(WIDTH))

    def split_heads(self, x):
        return self.reshape(x, self.batch, self.length, -1, HEAD_WIDTH)

    def swap(self, x):
        return self.Transpose(x, perm=[0, 2, 1, 3])

    def save(self, *others, opset=18):
        """The output is that of the last node. `others` are the inputs beside `input_ids`."""
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, self.shape)
            for name in ("input_ids", *others)
        ]
        output = helper.make_value_info(
            self.nodes[-1].output[0], helper.make_tensor_type_proto(TensorProto.FLOAT, [None] * 3)
        )
        graph = helper.make_graph(self.nodes, "g", inputs, [output], self.constants)
        opsets = [helper.make_opsetid("", opset)]
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), "net.onnx")


@dataclass
class Decoder:
    """One block of a Qwen3. The fields make it differ, some in ways that no layer has keys for."""

    batch: int | str = "n"
    opset: int = 18
    frequencies: tuple = tuple(FREQUENCIES)
    amplitude: float = 1.0  # of the rotation
    window: int | None = None
    hiding_score: float = -np.inf
    scale: float = HEAD_WIDTH**-0.5
    group_axis: int = 2  # 1 repeats the key heads as 0, 1, 0, 1 and not as 0, 0, 1, 1
    key_epsilon: float = 1e-3
    negates_first_half: bool = False
    pooling: str = ""

    def write(self, random):
        g = Writer(random, self.batch)
        table = g.weight(VOCABULARY, WIDTH)
        x = g.Gather(table, "input_ids")
        x = g.Add(x, self.attention(g, g.rms_norm(x, WIDTH)))
        gate, up = (g.dense(x, WIDTH, 16, has_bias=False) for _ in range(2))
        x = g.Add(x, g.dense(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), 16, WIDTH))
        logits = g.MatMul(x, table.T)
        if self.pooling:
            g.Unsqueeze(self.pooled(g, logits), [1])
        g.save("attention_mask", opset=self.opset)

    def attention(self, g, x):
        query, key, value = (
            g.split_heads(g.dense(x, WIDTH, count * HEAD_WIDTH))
            for count in (HEADS, KEY_HEADS, KEY_HEADS)
        )
        query = self.rotated(g, g.swap(g.rms_norm(query, HEAD_WIDTH)))
        key = self.rotated(g, g.swap(g.rms_norm(key, HEAD_WIDTH, self.key_epsilon)))
        value = g.Concat(g.swap(value), axis=2)  # what is left of an empty cache
        distance = g.Sub(g.Unsqueeze(g.positions(), [1]), g.positions())
        is_visible = g.GreaterOrEqual(distance, 0)
        if self.window:
            is_visible = g.And(is_visible, g.Less(distance, self.window))
        is_token = g.Cast(g.Unsqueeze("attention_mask", [1, 2]), to=TensorProto.BOOL)
        is_visible = g.And(is_visible, is_token)
        if self.opset >= 23:
            heads = g.Attention(query, key, value, is_visible, scale=self.scale)
        else:
            rows = g.reshape(self.repeated(g, key), -1, g.length, HEAD_WIDTH)
            key = g.reshape(g.Transpose(rows, perm=[0, 2, 1]), g.batch, HEADS, HEAD_WIDTH, g.length)
            scores = g.MatMul(g.Mul(query, self.scale**0.5), g.Mul(key, self.scale**0.5))
            weights = g.Softmax(g.Add(scores, g.Where(is_visible, 0.0, self.hiding_score)))
            heads = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), self.repeated(g, value))
        joined = g.reshape(g.swap(heads), g.batch, g.length, -1)
        return g.dense(joined, HEADS * HEAD_WIDTH, WIDTH, has_bias=False)

    def rotated(self, g, x):
        positions = g.Cast(g.Unsqueeze(g.positions(), [0, 2]), to=TensorProto.FLOAT)
        angles = g.Mul(g.Expand(positions, g.Concat(g.batch, [1, 1], axis=0)), self.frequencies)
        cos, sin = (g.Mul(table, self.amplitude) for table in (g.Cos(angles), g.Sin(angles)))
        if self.opset >= 23:
            return g.RotaryEmbedding(x, cos, sin)
        cos, sin = (g.Unsqueeze(g.Concat(table, table, axis=2), [1]) for table in (cos, sin))
        half = HEAD_WIDTH // 2
        first, second = g.Slice(x, [0], [half], [3]), g.Slice(x, [half], [END], [3])
        if self.negates_first_half:
            first, second = second, first
        return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(second), first, axis=-1), sin))

    def repeated(self, g, x):
        sizes = [1] * 5
        sizes[self.group_axis] = HEADS // KEY_HEADS
        groups = g.Expand(g.Unsqueeze(x, [self.group_axis]), sizes)
        return g.reshape(groups, g.batch, HEADS, g.length, HEAD_WIDTH)

    def pooled(self, g, x):
        if self.pooling == "mean":
            mask = g.Cast(g.Unsqueeze("attention_mask", [2]), to=TensorProto.FLOAT)
            return g.Div(*(g.ReduceSum(each, [1], keepdims=0) for each in (g.Mul(x, mask), mask)))
        is_token = g.Cast(g.Not(g.Equal("input_ids", PADDING_TOKEN)), to=TensorProto.INT64)
        last = g.ArgMax(g.Mul(g.positions(), is_token), axis=1)
        samples = g.Unsqueeze(g.Range(0, g.Squeeze(g.batch), 1), [1])
        return g.GatherND(x, g.Concat(samples, last, axis=1))


def write_encoder(random, batch, gelu_divisor=2**0.5):
    """RoBERTa's embeddings and pooling around a block with GPT-2's joined projections."""
    g = Writer(random, batch)

    def dense(x, inputs, outputs):
        rows = g.Gemm(g.Reshape(x, [-1, inputs]), g.weight(inputs, outputs), g.weight(outputs))
        return g.reshape(rows, g.batch, g.length, outputs)

    is_token = g.Cast(g.Not(g.Equal("input_ids", PADDING_TOKEN)), to=TensorProto.INT64)
    positions = g.Add(g.Mul(g.CumSum(is_token, 1), is_token), PADDING_TOKEN)
    x = g.Gather(g.weight(VOCABULARY, WIDTH), "input_ids")
    x = g.Add(x, g.Gather(g.weight(2, WIDTH), "token_type_ids"))
    x = g.layer_norm(g.Add(x, g.Gather(g.weight(MAX_LENGTH, WIDTH), positions)))

    width = HEADS * HEAD_WIDTH
    joined = dense(x, WIDTH, 3 * width)
    key, value, query = (
        g.swap(g.split_heads(g.Slice(joined, [n * width], [(n + 1) * width], [2])))
        for n in range(3)
    )
    scores = g.Div(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), HEAD_WIDTH**0.5)
    x = g.Add(x, dense(g.swap(g.MatMul(g.Softmax(scores), value)), width, WIDTH))

    x = dense(x, WIDTH, 16)
    x = g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, gelu_divisor)), 1.0)), 0.5)
    x = dense(x, 16, WIDTH)
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
    x = g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))
    g.Unsqueeze(g.Gather(x, 0, axis=1), [1])
    g.save("token_type_ids")
