"""opserve's ops in process: the names, arguments and errors of the client, with no limits."""

from opserve_kernels import calls as ops
from opserve_kernels.ops.convolution.layer import PreparedConv as PreparedConv
from opserve_kernels.records.tfrecord.convert import convert_tfrecord as convert_tfrecord
from opserve_kernels.records.tfrecord.inspect import inspect_tfrecord as inspect_tfrecord
from opserve_kernels.records.tfrecord.read import read_batches as read_batches
from opserve_kernels.records.tfrecord.read import read_tfrecord as read_tfrecord
from opserve_kernels.records.tfrecord.write import write_tfrecord as write_tfrecord
from opserve_schema import __version__ as __version__
from opserve_schema.ops import arrays as _arrays
from opserve_schema.ops import examples as _examples
from opserve_schema.ops.conv import Conv as _Conv
from opserve_schema.ops.conv import PrepareConv as _PrepareConv
from opserve_schema.ops.pool import Pool as _Pool
from opserve_schema.porting.explain import ExplainConv as _ExplainConv
from opserve_schema.public import *  # noqa: F403

conv = ops.function(_Conv)
prepare_conv = ops.function_of(_PrepareConv, PreparedConv)
explain_conv = ops.function(_ExplainConv)
pool = ops.function(_Pool)
concat = ops.function(_arrays.Concat)
split = ops.function(_arrays.Split)
concat_grad = ops.function(_arrays.ConcatGrad)
round = ops.function(_arrays.Round)
cast = ops.function(_arrays.Cast)
affine = ops.function(_arrays.Affine)
reshape = ops.function(_arrays.Reshape)
transpose = ops.function(_arrays.Transpose)
parse_examples = ops.function(_examples.ParseExamples)
decode_examples = ops.function(_examples.DecodeExamples)
encode_examples = ops.function(_examples.EncodeExamples)
has_feature = ops.function(_examples.HasFeature)
