"""An export's C launcher, built with gcc against the mock driver and called through ctypes."""

import ctypes
import re
import struct
import subprocess
from pathlib import Path

from cuda.bindings import driver
from cuda.pathfinder import find_nvidia_header_directory

from normc.runtime.launch import Pointer, Scalar

FORMAT_1 = Path(__file__).with_name("fixtures") / "format_1"
MOCK = Path(__file__).with_name("mock_driver.c")
STRICT = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror")
STREAM = 0x5EA
_WORD = ctypes.c_void_p
_TYPES = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}


def gcc(*arguments):
    command = ["gcc", "-isystem", find_nvidia_header_directory("cudart"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def mock_library(folder):
    gcc("-shared", "-fPIC", MOCK, "-o", folder / "libmock.so")
    return folder / "libmock.so"


class Launcher:
    """`log` gets each launch and clear, in the form that `described` gives to Python's."""

    def __init__(self, bundle, folder, workspace):
        self._name, built = bundle.name, workspace / "launcher.so"
        source = folder / f"{bundle.name}.c"
        checks = ("-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")
        gcc(*STRICT, *checks, "-shared", "-fPIC", "-c", source, "-o", workspace / "launcher.o")
        gcc("-shared", "-fPIC", "-Wl,-Bsymbolic", workspace / "launcher.o", MOCK, "-o", built)
        self._library = ctypes.CDLL(str(built))
        header = source.with_suffix(".h").read_text()
        declared = re.findall(r"^  (\w+) (\w+);", header, re.M)
        fields = [(name, _TYPES.get(kind, ctypes.c_uint64)) for kind, name in declared]
        self.Args = type("Args", (ctypes.Structure,), {"_fields_": fields})
        self.codes = {
            k: int(v) for k, v in re.findall(rf"{bundle.name.upper()}_(\w+) = (-?\d+)", header)
        }
        self._binaries = [b for build in bundle.builds for b in build.binaries.values()]
        self.log, self.status, self.module = [], 0, _WORD()
        hook = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, _WORD)
        self._hooks = {"mock_launch": hook(self._launched), "mock_clear": hook(self._cleared)}
        for name, function in self._hooks.items():
            _WORD.in_dll(self._library, name).value = ctypes.cast(function, _WORD).value

    def mock(self, name):
        return ctypes.c_int.in_dll(self._library, f"mock_{name}")

    def function(self, name):
        return getattr(self._library, f"{self._name}_{name}")

    def load(self, chip=90):
        self.function("unload")(self.module)
        self.mock("chip").value = chip
        return self.function("load")(ctypes.byref(self.module))

    def scratch_bytes(self, **fields):
        size, args = ctypes.c_size_t(), ctypes.byref(self.Args(**fields))
        return self.function("scratch_bytes")(self.module, args, ctypes.byref(size)), size.value

    def launch(self, **fields):
        self.log.clear()
        return self.function("launch")(
            self.module, ctypes.byref(self.Args(**fields)), _WORD(STREAM)
        )

    def error_string(self, result):
        function = self.function("error_string")
        function.restype = ctypes.c_char_p
        return function(result).decode()

    def _cleared(self, start, size, stream):
        self.log.append(("clear", start, size, stream))
        return 0

    def _launched(self, address, cubin, params):
        def same(image):  # the start, which holds an ELF file's length, is compared first
            return all(ctypes.string_at(cubin, len(x)) == x for x in (image[:64], image))

        binary = next(b for b in self._binaries if same(b.image))
        config, attributes = driver.CUlaunchConfig(address), {}
        for i in range(config.numAttrs):
            attribute = driver.CUlaunchAttribute(_WORD.from_address(address + 40).value + 72 * i)
            words = attribute.value.clusterDim  # the union's first three
            attributes[driver.CUlaunchAttributeID(attribute.id).name] = (words.x, words.y, words.z)
        kinds = binary.code.params
        places = zip(kinds, (_WORD * len(kinds)).from_address(params), strict=True)
        args = [ctypes.string_at(place, struct.calcsize(kind)) for kind, place in places]
        grid = (config.gridDimX, config.gridDimY, config.gridDimZ)
        block = (config.blockDimX, config.blockDimY, config.blockDimZ)
        shape = (grid, block, config.sharedMemBytes, attributes, int(config.hStream))
        self.log.append((binary.image, args, *shape))
        return self.status


def described(launches, pointers, floats):
    def value(arg):
        if isinstance(arg, Pointer):
            return pointers[arg.slot] + arg.offset
        return floats[arg.slot] if isinstance(arg, Scalar) else arg

    log = []
    for x in launches:
        if x.clear and x.clear[1]:
            log.append(("clear", value(x.clear[0]), x.clear[1], STREAM))
        wanted = {
            "CLUSTER_DIMENSION": x.cluster > 1 and (x.cluster, 1, 1),
            "PROGRAMMATIC_STREAM_SERIALIZATION": x.dependent_launch and not x.clear and (1, 0, 0),
        }
        attributes = {f"CU_LAUNCH_ATTRIBUTE_{name}": v for name, v in wanted.items() if v}
        args = list(map(struct.pack, x.binary.code.params, map(value, x.args)))
        shape = ((x.blocks, 1, 1), (x.threads, 1, 1), x.shared, attributes, STREAM)
        log.append((x.binary.image, args, *shape))
    return log
