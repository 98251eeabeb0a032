"""Build the example extension, with llamacy's driver headers on the include path."""

from Cython.Build import cythonize
from setuptools import Extension, setup

import llamacy

include = [llamacy.get_include()]
setup(
    name="llamacy-greedy",
    version="1",
    ext_modules=cythonize(
        Extension("greedy", ["greedy.pyx"], include_dirs=include),
        include_path=include,
        build_dir="build",
    ),
)
