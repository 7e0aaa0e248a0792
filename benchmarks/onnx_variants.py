"""MiniLM as ONNX Runtime's own tools quantise and optimise it, for `onnx_models.py`."""

import functools
import logging
import tempfile
from pathlib import Path

HUB_FILES = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}


def dynamic(source, path, inputs, weights="QInt8"):
    import onnx
    from onnxruntime import quantization

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    weight_type = quantization.QuantType[weights]
    quantization.quantize_dynamic(source, path, weight_type=weight_type, extra_options=options)


def static(source, path, inputs, form):
    import onnx
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def get_next(self, left=iter(inputs)):  # noqa: B008
            return next(left, None)

    with tempfile.TemporaryDirectory() as folder:  # scales for each column need opset 13
        newer = Path(folder, "model.onnx")
        onnx.save(onnx.version_converter.convert_version(onnx.load(source), 17), newer)
        quantization.quantize_static(
            newer,
            path,
            Samples(),
            quant_format=quantization.QuantFormat[form],
            op_types_to_quantize=["MatMul", "Gather"],  # a quantised mask would ruin the model
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )


def four_bits(source, path, inputs, form):
    import onnx
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        onnx.version_converter.convert_version(onnx.load(source), 21),
        block_size=32,
        is_symmetric=form == "QOperator",
        quant_format=QuantFormat[form],
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def for_transformers(source, path, inputs):
    from onnxruntime.transformers import optimizer

    model = optimizer.optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0)
    model.save_model_to_file(str(path))


def by_session(source, path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)


# The model that each is made from, and how.
VARIANTS = {
    "minilm-dynamic": ("minilm", dynamic),
    "minilm-dynamic-uint8": ("minilm", functools.partial(dynamic, weights="QUInt8")),
    "minilm-qdq": ("minilm", functools.partial(static, form="QDQ")),
    "minilm-qoperator": ("minilm", functools.partial(static, form="QOperator")),
    "minilm-4bit": ("minilm", functools.partial(four_bits, form="QOperator")),
    "minilm-4bit-qdq": ("minilm", functools.partial(four_bits, form="QDQ")),
    "minilm-fused": ("minilm", for_transformers),
    "minilm-fused-dynamic": ("minilm-fused", dynamic),
    "minilm-session": ("minilm", by_session),
    "minilm-int8-session": ("minilm-int8", by_session),
}


def make_variant(name, source, path, inputs):
    logging.disable(logging.WARNING)  # the tools report on every tensor
    VARIANTS[name][1](source, path, inputs)


def cut_at_roundings(source, exposed, cut):
    """Save two copies that also give what each quantiser reads. In `cut`, that is an input as well.

    Returns the names of those inputs.
    """
    import onnx

    model = onnx.load(source)
    made = {name for node in model.graph.node for name in node.output}
    rounding = "QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"
    nodes = [x for x in model.graph.node if x.op_type in rounding and x.input[0] in made]
    names = list(dict.fromkeys(x.input[0] for x in nodes))
    if not names:
        return []
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names
    )
    onnx.save(model, exposed)
    for node in nodes:
        node.input[0] += " given"
    fed = [f"{name} given" for name in names]
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in fed
    )
    onnx.save(model, cut)
    return fed
