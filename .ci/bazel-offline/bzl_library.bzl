"""Stands in for bazel_skylib."""

def bzl_library(name, **_):
    native.filegroup(name = name)
