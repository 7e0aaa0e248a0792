"""Small ONNX models from text, and comparing with the reference evaluator."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def parsed(text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def assert_matches(net, model, tolerance=1e-4, **inputs):
    wanted = ReferenceEvaluator(model).run(None, inputs)
    for got, x in zip(net(**inputs).values(), wanted, strict=True):
        np.testing.assert_allclose(got.numpy(), x, atol=tolerance, rtol=tolerance, strict=True)
