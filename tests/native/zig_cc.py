"""Runs Zig's `cc`, which spells an Arm architecture in its own way and warns of Meson's -Wl,-O1."""

import os
import sys

import ziglang

zig = os.path.join(os.path.dirname(ziglang.__file__), "zig")
given = [each.replace("-march=armv8.2-a", "-mcpu=apple_m1") for each in sys.argv[1:]]
os.execv(zig, [zig, "cc", *(each for each in given if each != "-Wl,-O1")])
