"""With this folder on PYTHONPATH, LLVM takes the machine for the processor that X86_MODEL names.

That reaches the processes that tests and searches start, too.
"""

import os

import llvmlite.binding as llvm

FEATURES = {"nehalem": "sse sse2 sse3 ssse3 sse4.1 sse4.2 popcnt"}  # also Celerons up to 2020
FEATURES["sandybridge"] = FEATURES["nehalem"] + " avx"
FEATURES["haswell"] = FEATURES["sandybridge"] + " f16c avx2 fma bmi bmi2"

if model := os.environ.get("X86_MODEL"):
    llvm.get_host_cpu_name = lambda: model
    llvm.get_host_cpu_features = lambda: llvm.FeatureMap.fromkeys(FEATURES[model].split(), True)
