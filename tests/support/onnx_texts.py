"""Small ONNX models from text, and comparing with the reference evaluator."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def integers(dtype, *shape):
    """They span the whole range."""
    limits, random = np.iinfo(dtype), np.random.default_rng(sum(shape))
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def parsed(text, opset=17, **weights):
    imports = f'"": {opset}' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def assert_matches(net, model, tolerance=1e-4, **inputs):
    wanted = ReferenceEvaluator(model).run(None, inputs)
    for got, x in zip(net(**inputs).values(), wanted, strict=True):
        np.testing.assert_allclose(got.numpy(), x, atol=tolerance, rtol=tolerance, strict=True)
