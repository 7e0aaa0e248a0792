"""An NVIDIA GPU, through CUDA and OpenCL, beside PyTorch: `python benchmarks/gpu.py`."""

import argparse

import gpu_decoding
import gpu_kernels
import gpu_resnet
import gpu_training
import torch
from harness import Report

PARTS = ("kernels", "products", "resnet", "decoding", "training")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="cuda,opencl")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--tune", type=float, default=0, help="also measure after such a search")
    parser.add_argument("--compile", action="store_true", help="train with torch.compile too")
    options = parser.parse_args()
    devices, parts = options.devices.split(","), options.parts.split(",")
    tunes = sorted({0, options.tune})
    report = Report(torch.cuda.get_device_name())
    torch.backends.cuda.matmul.allow_tf32 = False
    try:
        for device in devices if "kernels" in parts else ():
            gpu_kernels.measure(report, device, tunes)
        if "products" in parts:
            gpu_kernels.measure_products(report, tunes)
        if "resnet" in parts:
            gpu_resnet.measure(report, tunes)
        if "decoding" in parts:
            gpu_decoding.measure(report, devices, tunes)
        if "training" in parts:
            gpu_training.measure(report, tunes, options.compile)
    finally:
        report.print()


if __name__ == "__main__":
    main()
