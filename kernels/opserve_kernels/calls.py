"""The table from model to kernel. A new op is a model, a kernel and a row here."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from opserve_kernels.ops import elementwise, joining
from opserve_kernels.ops.convolution.layer import conv
from opserve_kernels.ops.pooling import pool
from opserve_kernels.records.examples.decode import decode_examples
from opserve_kernels.records.examples.encode import encode_examples
from opserve_kernels.records.examples.parse import has_feature, parse_examples
from opserve_schema.ops import arrays, examples
from opserve_schema.ops.conv import Conv
from opserve_schema.ops.op import Op, documented_as
from opserve_schema.ops.pool import Pool
from opserve_schema.porting.explain import ExplainConv, explain

Arguments = ParamSpec("Arguments")
Model = TypeVar("Model")
Result = TypeVar("Result")

KERNELS: dict[type[Op[Any]], Callable[[Any], Any]] = {
    Conv: conv,
    ExplainConv: explain,
    Pool: pool,
    arrays.Concat: joining.concat,
    arrays.Split: joining.split,
    arrays.ConcatGrad: joining.concat_grad,
    arrays.Round: elementwise.round,
    arrays.Cast: elementwise.cast,
    arrays.Affine: elementwise.affine,
    arrays.Reshape: elementwise.reshape,
    arrays.Transpose: elementwise.transpose,
    examples.ParseExamples: parse_examples,
    examples.DecodeExamples: decode_examples,
    examples.EncodeExamples: encode_examples,
    examples.HasFeature: has_feature,
}


def run(op: Op[Result]) -> Result:
    result: Result = KERNELS[type(op)](op)
    return result


def function(model: Callable[Arguments, Op[Result]]) -> Callable[Arguments, Result]:
    """The in-process function of an op in the table."""
    return function_of(model, run)


def function_of(
    model: Callable[Arguments, Model], kernel: Callable[[Model], Result]
) -> Callable[Arguments, Result]:
    """`kernel`, with the signature of its model's constructor."""

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return kernel(model(*args, **kwargs))

    return documented_as(model, call)
