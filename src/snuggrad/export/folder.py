"""Writes the files of an export, and links its shared library if a C compiler is at hand."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import jinja2

from snuggrad.core.errors import InputError
from snuggrad.export import manifest, processors, weights
from snuggrad.export.bundle import Bundle, Cpu
from snuggrad.export.c_function import CFunction
from snuggrad.export.c_text import identifier, literal
from snuggrad.export.layout import Layout
from snuggrad.loops.opencl import NATIVE_HALF
from snuggrad.runtime.cpu import pool
from snuggrad.runtime.cpu.compiler import Compiler, this_processor

CODE = "kernels.o"
RUNTIME = "snuggrad_runtime.h"
_C = Path(__file__).parent / "c"
_FIXED_NAMES = manifest.FILE, weights.FILE, CODE, RUNTIME, "example.c", "CMakeLists.txt"


def name_of(folder: str | os.PathLike[str]) -> str:
    name = identifier("sg", os.path.basename(os.path.abspath(folder)))
    return "sg_model" if name == "sg" else name


def _own_files(folder: Path) -> list[Path]:
    """Those that an export would write, or an earlier one has, when the folder had another name."""
    names = {name_of(folder)}
    with contextlib.suppress(InputError, OSError):
        names.add(identifier("", manifest.read_manifest(folder / manifest.FILE)[0].name)[1:])
    patterns = "{}.h", "{}.c", "lib{}.so", "lib{}.dylib"
    own = *_FIXED_NAMES, *(x.format(name) for name in names for x in patterns)
    return [folder / x for x in own if (folder / x).exists()]


@contextlib.contextmanager
def drafting(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives an empty folder. Its files replace an earlier export's once the block has ended."""
    folder = Path(folder)
    try:
        if (taken := _own_files(folder)) and not (folder / manifest.FILE).exists():
            raise InputError(f"{taken[0]} would be overwritten, and is no export's. Move it away.")
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=".", dir=folder) as draft:
                yield Path(draft)
                written = [x.replace(folder / x.name) for x in sorted(Path(draft).iterdir())]
                for stale in set(taken) - set(written):
                    stale.unlink(missing_ok=True)
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror or error}.") from None


def write_bundle(bundle: Bundle, folder: Path) -> Layout:
    """All but the weights, which are there already."""
    layout, platform, code = Layout(bundle), bundle.platform, b""
    if is_cpu := isinstance(platform, Cpu):
        (folder / CODE).write_bytes(code := _object_code(bundle, platform))
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_C),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"literal": literal, "identifier": lambda text, x: identifier(x, text)}
    values = {
        "bundle": bundle,
        "name": bundle.name,
        "NAME": bundle.name.upper(),
        "is_cpu": is_cpu,
        "layout": layout,
        "functions": [CFunction(x, layout) for x in bundle.functions],
        "generation": bundle.generation,
        "needs": processors.needs(platform.processor) if isinstance(platform, Cpu) else {},
        "format": manifest.FORMAT,
        "patience": pool.PATIENCE,
        "board_bytes": pool.board_bytes(layout.threads),
        "native_half": NATIVE_HALF,
    }
    sources = {
        f"{bundle.name}.h": "header.h",
        f"{bundle.name}.c": "source.c",
        "example.c": "example_generate.c" if bundle.generation else "example.c",
        "CMakeLists.txt": "CMakeLists.txt",
    }
    texts = {x: templates.get_template(f"{own}.jinja").render(values) for x, own in sources.items()}
    parts = "base.h", "cpu.h" if is_cpu else "opencl.h", "instance.h"
    texts[RUNTIME] = "\n".join((_C / x).read_text("utf-8") for x in parts)
    texts[manifest.FILE] = manifest.format_manifest(bundle, code)
    for file, text in texts.items():
        (folder / file).write_text(text, "ascii", newline="\n")
    _link(bundle, folder)
    return layout


def _object_code(bundle: Bundle, platform: Cpu) -> bytes:
    """The kernels and the thread pool, under names that no other export has."""
    own_pool = pool.source_for(platform.processor.triple)
    own_pool = re.sub(r"@(run|work)\(", rf"@{bundle.name}_pool_\1(", own_pool)
    kernels = (x.text.replace(f"@{x.name}(", f"@{bundle.symbol(x)}(") for x in bundle.kernels)
    return Compiler(platform.processor).compile(own_pool, *kernels)


def _c_compiler(bundle: Bundle) -> list[str] | None:
    own, names = this_processor(), ["cc", "gcc", "clang"]
    wanted = bundle.platform.processor if isinstance(bundle.platform, Cpu) else own
    if any(x(own) != x(wanted) for x in (processors.architecture, processors.system)):
        names = [f"{processors.architecture(wanted)}-linux-gnu-gcc"]
    elif processors.system(own) == "windows":
        return None
    return shlex.split(os.environ.get("CC", "")) or next(
        ([x] for x in names if shutil.which(x)), None
    )


def _link(bundle: Bundle, folder: Path) -> None:
    if not (compiler := _c_compiler(bundle)):
        return
    platform = bundle.platform
    processor = platform.processor if isinstance(platform, Cpu) else this_processor()
    is_apple = processors.system(processor) == "darwin"
    opencl = ["-framework", "OpenCL"] if is_apple else ["-lOpenCL"]
    library = f"lib{bundle.name}.{'dylib' if is_apple else 'so'}"
    command = [*compiler, "-O2", "-shared", "-fPIC", "-o", library, f"{bundle.name}.c"]
    command += [CODE, "-lm", "-pthread"] if isinstance(platform, Cpu) else opencl
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        failure = done.returncode and (done.stderr.strip() or f"status {done.returncode}")
    except OSError as error:
        failure = str(error)
    if failure:
        warnings.warn(
            f"The export is whole, but {compiler[0]} could not link {library}: {failure}",
            stacklevel=2,
        )
