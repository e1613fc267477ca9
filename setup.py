"""Builds the compiled codec. Without a compiler, the installation goes on without it."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("eventproc.logs.codec.compiled", ["eventproc/logs/codec/compiled.c"], optional=True)
    ]
)
