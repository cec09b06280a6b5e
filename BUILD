# Python and the dependencies come from the environment: put a virtualenv's bin first on PATH.

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

py_library(
    name = "fedra",
    srcs = glob(["fedra/**/*.py"]),
    data = glob(
        ["fedra/**"],
        exclude = [
            "**/*.py",
            "**/__pycache__/**",
        ],
    ),
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_binary(
    name = "cli",
    srcs = ["fedra/__main__.py"],
    legacy_create_init = False,
    main = "fedra/__main__.py",
    deps = [":fedra"],
)

py_test(
    name = "first_run_test",
    srcs = ["tests/packaging/first_run.py"],
    args = ["$(rootpath docs/tutorial.md)"],
    data = ["docs/tutorial.md"],
    legacy_create_init = False,
    main = "tests/packaging/first_run.py",
    deps = [":fedra"],
)
