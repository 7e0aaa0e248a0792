"""An NVIDIA GPU, through CUDA and OpenCL, beside PyTorch: `python benchmarks/gpu.py`."""

import argparse
import tempfile

import gpu_decoding
import gpu_kernels
import gpu_resnet
import gpu_training
import torch
from harness import Report

import snuggrad as sg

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
    measures = {
        "kernels": lambda: [gpu_kernels.measure(report, device, tunes) for device in devices],
        "products": lambda: gpu_kernels.measure_products(report, tunes),
        "resnet": lambda: gpu_resnet.measure(report, tunes),
        "decoding": lambda: gpu_decoding.measure(report, devices, tunes),
        "training": lambda: gpu_training.measure(report, tunes, options.compile),
    }
    try:
        for part in parts:  # each from an empty cache, so that what is untuned finds no winners
            with tempfile.TemporaryDirectory() as folder, sg.config(cache_dir=folder):
                measures[part]()
    finally:
        report.print()


if __name__ == "__main__":
    main()
