"""A random one-op TFLite model for each op, in float32, int8 or uint8."""

import numpy as np

from tests.tflite_graphs import Operator, Tensor, constant

CASES = {}


def case(*names):
    return lambda function: CASES.update(dict.fromkeys(names, function))


class Maker:
    def __init__(self, rng, dtype, name):
        self.rng, self.dtype, self.name = rng, np.dtype(dtype), name
        self.is_float = self.dtype.kind == "f"

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def scale(self, around):
        """Powers of two make ties common, and round decimals near misses of them."""
        scale = around * 2 ** self.rng.uniform(-2, 2)
        return self.pick(
            scale, float(f"{scale:.0e}"), float(f"{scale:.0e}"), 2 ** np.round(np.log2(scale))
        )

    def tensor(self, *shape, around=0.04):
        if self.is_float:
            return Tensor(self.dtype, shape)
        zero = self.pick(0, 128, self.integer(0, 255)) + np.iinfo(self.dtype).min
        return Tensor(self.dtype, shape, self.scale(around), zero)

    def image(self):
        return self.tensor(*(self.integer(*each) for each in [(1, 2), (5, 9), (5, 9), (1, 20)]))

    def like(self, x, *shape):
        return Tensor(x.dtype, shape, x.scale, x.zero)

    def fixed(self, scale, zero):
        """`zero` is a uint8's."""
        return (
            Tensor(self.dtype)
            if self.is_float
            else Tensor(self.dtype, (), scale, zero + np.iinfo(self.dtype).min)
        )

    def weights(self, x, shape, axis):
        channels = shape[axis]
        if self.is_float:
            return [constant(self.rng.normal(0, 0.3, each), "f4") for each in (shape, channels)]
        scale = self.scale(0.01 / np.sqrt(np.prod(shape) / channels))
        if self.dtype == "u1":
            w = constant(
                self.rng.integers(0, 256, shape), "u1", scale=scale, zero=self.integer(100, 150)
            )
        else:
            scale = self.pick(scale, scale * self.rng.uniform(0.5, 2, channels))
            w = constant(self.rng.integers(-127, 128, shape), "i1", scale=scale, axis=axis)
        return [w, constant(self.rng.integers(-3000, 3000, channels), scale=x.scale * scale)]

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 1, 2, 3)}

    def window(self):
        strides = {"strideH": self.integer(1, 3), "strideW": self.integer(1, 3)}
        return strides | {"padding": self.integer(0, 1)} | self.activation()

    def op(self, inputs, outputs, options="", **values):
        outputs = outputs if isinstance(outputs, list) else [outputs]
        return Operator(self.name, inputs, outputs, options, values)


@case("CONV_2D", "DEPTHWISE_CONV_2D")
def _(m):
    x, window = m.image(), (m.integer(1, 3), m.integer(1, 3))
    options = m.window() | {"dilationHFactor": m.integer(1, 2), "dilationWFactor": m.integer(1, 2)}
    if m.name == "CONV_2D":
        weights = m.weights(x, (m.integer(1, 40), *window, x.shape[3]), 0)
        return m.op([x, *weights], m.tensor(), "Conv2D", **options)
    weights = m.weights(x, (1, *window, x.shape[3] * (times := m.pick(1, 1, 2))), 3)
    return m.op([x, *weights], m.tensor(), "DepthwiseConv2D", depthMultiplier=times, **options)


@case("TRANSPOSE_CONV")
def _(m):
    x, window, options = m.image(), (m.integer(1, 4), m.integer(1, 4)), m.window()
    w, bias = m.weights(x, (outputs := m.integer(1, 20), *window, x.shape[3]), 0)
    strides = options["strideH"], options["strideW"]
    sizes = [
        (size - 1) * stride + (taps if options["padding"] else 1) + m.integer(0, stride - 1)
        for size, stride, taps in zip(x.shape[1:3], strides, window, strict=True)
    ]
    inputs = [constant([x.shape[0], *sizes, outputs]), w, x, *m.pick([bias], [])]
    return m.op(inputs, m.tensor(), "TransposeConv", **options)


@case("FULLY_CONNECTED")
def _(m):
    x = m.tensor(3, 20, m.pick(1, 2, 7, 70))
    w, bias = m.weights(x, (m.integer(1, 80), x.shape[2]), 0)
    options = m.activation() | {"keepNumDims": m.pick(False, True)}
    return m.op([x, w, m.pick(bias, bias, None)], m.tensor(), "FullyConnected", **options)


@case("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _(m):
    window = {"filterHeight": m.integer(1, 4), "filterWidth": m.integer(1, 4)}
    return m.op([x := m.image()], m.like(x), "Pool2D", **window, **m.window())


@case("MEAN", "SUM", "REDUCE_MAX")
def _(m):
    x, axes = m.image(), m.pick([1, 2], [1, 2], [2, 1, -2], [3], [0, 2], [0, 1, 2, 3], [1])
    y = m.pick(m.like(x), m.tensor(around=0.02)) if m.name == "MEAN" else m.like(x)
    return m.op([x, constant(axes)], y, "Reducer", keepDims=m.pick(False, True))


@case("ADD", "SUB", "MUL", "DIV")
def _(m):
    x = m.image()
    other = m.tensor(*m.pick(x.shape, x.shape, x.shape[3:], (), (x.shape[0], 1, x.shape[2], 1)))
    inputs = m.pick([x, other], [other, x])
    return m.op(inputs, m.tensor(around=0.08), m.name.title(), **m.activation())


@case("PRELU", "MAXIMUM", "MINIMUM")
def _(m):
    x = m.image()
    return m.op([x, m.tensor(1, 1, x.shape[3], around=0.004)], m.tensor())


@case("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "ROUND", "FLOOR", "CEIL")
def _(m):
    return m.op(
        [m.tensor(2000, around=(around := m.pick(0.002, 0.04, 0.3)))], m.tensor(around=around)
    )


case("ABS", "NEG", "EXP")(lambda m: m.op([m.image()], m.tensor()))
case("LOGISTIC")(lambda m: m.op([m.tensor(2000)], m.fixed(1 / 256, 0)))
case("TANH")(lambda m: m.op([m.tensor(2000)], m.fixed(1 / 128, 128)))
case("LEAKY_RELU")(
    lambda m: m.op([m.tensor(2000)], m.tensor(), "LeakyRelu", alpha=m.pick(0.1, 0.25, 2))
)
case("DEQUANTIZE")(lambda m: m.op([Tensor("f2", (9,)) if m.is_float else m.image()], Tensor("f4")))
case("CAST")(lambda m: m.op([m.image()], Tensor("i4")))
case("SHAPE")(lambda m: m.op([m.image()], Tensor("i4"), "Shape", outType=2))
case("ARG_MAX")(lambda m: m.op([m.image(), constant(-1)], Tensor("i8"), "ArgMax", outputType=4))
case("EXPAND_DIMS")(lambda m: m.op([x := m.image(), constant(m.integer(-5, 4))], m.like(x)))
case("TRANSPOSE")(lambda m: m.op([x := m.image(), constant(m.rng.permutation(4))], m.like(x)))


@case("SOFTMAX")
def _(m):
    x = m.tensor(40, m.pick(1, 2, 10, 300), around=m.pick(0.01, 0.1, 1))
    return m.op([x], m.fixed(1 / 256, 0), "Softmax", beta=m.pick(1, 1, 0.3))


@case("QUANTIZE")
def _(m):
    return m.op([m.tensor(2000)], Maker(m.rng, m.pick("i1", "u1"), "").tensor())


@case("RESHAPE")
def _(m):
    x, shape = m.image(), [-1, 1]
    return m.op([x, *m.pick([constant(shape)], [])], m.like(x), "Reshape", newShape=shape)


@case("SQUEEZE")
def _(m):
    return m.op(
        [x := m.tensor(1, 3, 1, 2)], m.like(x), "Squeeze", squeezeDims=m.pick([], [0], [-2])
    )


@case("PAD", "PADV2", "MIRROR_PAD")
def _(m):
    x, pads = (
        m.image(),
        constant(m.rng.integers(0, 3, (4, 2)) * [[0], [1], [1], [m.name != "MIRROR_PAD"]]),
    )
    if m.name == "MIRROR_PAD":
        return m.op([x, pads], m.like(x), "MirrorPad", mode=m.integer(0, 1))
    value = [constant(7, x.dtype, scale=x.scale, zero=x.zero)] if m.name == "PADV2" else []
    return m.op([x, pads, *value], m.like(x))


@case("CONCATENATION")
def _(m):
    x = m.image()
    other, y = (m.tensor(*x.shape) if m.dtype == "u1" else m.like(x, *x.shape) for _ in range(2))
    return m.op([x, other], y, "Concatenation", axis=m.integer(-4, 3))


@case("REDUCE_PROD")
def _(m):
    return m.op([x := m.tensor(2, 3, 4), constant(m.pick([0], [1, 2]))], m.like(x), "Reducer")


@case("TILE")
def _(m):
    return m.op([x := m.tensor(2, 1, 3), constant(m.rng.integers(1, 4, 3))], m.like(x))


@case("GATHER")
def _(m):
    x, indices = m.tensor(4, 5, 6), constant(m.rng.integers(0, 4, m.pick((), 3, (2, 2))))
    return m.op([x, indices], m.like(x), "Gather", axis=m.integer(-1, 2))


@case("DEPTH_TO_SPACE")
def _(m):
    return m.op([x := m.tensor(2, 3, 4, 36)], m.like(x), "DepthToSpace", blockSize=m.integer(1, 3))


@case("PACK")
def _(m):
    x = m.tensor(3, 4)
    return m.op([x, m.like(x, 3, 4)], m.like(x), "Pack", axis=m.integer(-3, 2), valuesCount=2)


@case("SPLIT", "SPLIT_V", "UNPACK")
def _(m):
    x, axis = m.tensor(2, 6, 2), m.pick(0, -1)
    parts = [m.like(x), m.like(x)]
    return {
        "SPLIT": m.op([constant(m.integer(-1, 2)), x], parts, "Split", numSplits=2),
        "SPLIT_V": m.op([x, constant([-1, 2]), constant(1)], parts, "SplitV", numSplits=2),
        "UNPACK": m.op([x], parts, "Unpack", num=2, axis=axis),
    }[m.name]


@case("SLICE")
def _(m):
    return m.op([x := m.image(), constant([0, 1, 2, 0]), constant([1, -1, 2, -1])], m.like(x))


@case("STRIDED_SLICE")
def _(m):
    x, steps = m.tensor(6, 7, 8), m.rng.choice([1, 1, 2, -1, -2], 3)
    masks = {name: m.integer(0, 7) for name in ("beginMask", "endMask")}
    special, bit = m.pick("ellipsisMask", "newAxisMask", "shrinkAxisMask"), m.integer(0, 3)
    steps[bit:][:1] = 1
    ends = np.array([m.rng.choice([0, 1, -5], 3), m.rng.choice([4, -1, 5], 3)])
    bounds = map(constant, (*np.where(steps > 0, ends, ends[::-1]), steps))
    return m.op([x, *bounds], m.like(x), "StridedSlice", **masks, **{special: 1 << bit & 7})


@case("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _(m):
    x, rule = m.image(), m.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    size = constant([m.pick(1, 2 * each, m.integer(2, 30)) for each in x.shape[1:3]])
    return m.op([x, size], m.like(x), m.name.title().replace("_", ""), **rule)
