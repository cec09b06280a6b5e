"""Captures PyTorch code as a graph of ATen's ops, on the driver.

`capturing` runs the code on fake tensors, which have symbolic sizes and no contents. The `recorder`
writes each op into a `builder`, with `aliases` to make in-place ops pure, `sizes` for symbolic
sizes, `draws` for random ops, and `rewrites` for functions that must be seen whole. Then `checking`
compares the graph with the code itself, on real tensors.

PyTorch has no public interface for fake tensors or dispatch modes, so pyproject.toml bounds its
version.
"""

from fedra.imports import import_module

# Fake tensors and symbolic sizes would import PyTorch's compiler themselves, and more slowly.
import_module("torch._dynamo")
