"""Round as an MLServer model, for benchmarks/wire.py."""

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Round(MLModel):
    async def predict(self, payload):
        output = NumpyCodec.encode_output(
            "output", np.rint(NumpyCodec.decode_input(payload.inputs[0]))
        )
        return InferenceResponse(model_name=self.name, outputs=[output])
