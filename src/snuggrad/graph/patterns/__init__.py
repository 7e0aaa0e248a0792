"""Pattern matching: finds attention, the norms and GELU where a model spells them out.

The front end calls a matcher as it builds the last operation of a pattern. So native, ONNX and
PyTorch models are treated alike, and the replacement is on the tape before gradients are taken.
The nodes that it replaces stay as they are, for anything else that reads them.
"""
