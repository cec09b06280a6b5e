"""Compiles a leaf to an IREE module on the driver, for this machine or for another."""

import platform
from collections.abc import Sequence

from fedra.backends.compiling import inputs_of
from fedra.backends.edge.iree import IREE
from fedra.backends.protocol import Cancellation
from fedra.compiler.export.builds import Build
from fedra.compiler.failures import ToolError
from fedra.ir.leaf import Leaf


def _linux(machine: str, cpu: str = "generic", *more: str) -> tuple[str, list[str]]:
    settings = (f"triple={machine}-unknown-linux-gnu", f"cpu={cpu}", *more)
    return "llvm-cpu", [f"--iree-llvmcpu-target-{setting}" for setting in settings]


# For each architecture, IREE's target backend and its flags.
ARCHITECTURES: dict[str, tuple[str, list[str]]] = {
    "host": ("llvm-cpu", ["--iree-llvmcpu-target-cpu=host"]),
    "x86_64": _linux("x86_64"),
    "aarch64": _linux("aarch64"),
    "riscv64": _linux("riscv64", "generic-rv64", "cpu-features=+m,+a,+f,+d,+c", "abi=lp64d"),
    "vmvx": ("vmvx", []),
    "cuda": ("cuda", []),
    "vulkan": ("vulkan-spirv", []),
}


def build(leaf: Leaf, backend: IREE, architecture: str, flags: Sequence[str]) -> Build:
    """Compiles a leaf. The user's flags replace Fedra's own flags of the same name."""
    from iree import runtime

    target, usual = ARCHITECTURES[architecture]
    given = {flag.partition("=")[0] for flag in flags}
    usual = [flag for flag in usual if flag.partition("=")[0] not in given]
    module = backend.translate_for(target, [*usual, *flags], leaf, inputs_of(leaf))
    try:
        names = runtime.VmModule.copy_buffer(runtime.VmInstance(), module).function_names
    except (RuntimeError, ValueError) as error:
        raise ToolError("What IREE wrote is not a module.", str(error)) from None
    if "main" not in names:
        raise ToolError("IREE's module has no function main.", f"It has {names}.")
    # Code for a processor with other features would crash this process.
    is_retargeted = any("target" in name for name in given)
    if is_retargeted or architecture not in ("host", "vmvx", platform.machine()):
        return Build(module, None)
    executable = backend.load(module, leaf, inputs_of(leaf))
    return Build(module, lambda arguments: executable(arguments, Cancellation()))
