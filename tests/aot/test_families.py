"""Which of an export's builds a card takes, from Python and from C."""

import numpy as np
import pytest

import normc as nc
from normc.aot import manifest
from normc.aot.exporting import DEFAULT_TARGETS
from normc.errors import BackendError
from normc.runtime import driver
from tests.aot.c_launcher import Launcher
from tests.aot.test_export import export, no_nvrtc, rms  # noqa: F401
from tests.runtime.fake_driver import fake  # noqa: F401

# The chip, and the kilobytes of shared memory that a block may have.
T4, A100, A10, L4, H100 = (75, 64), (80, 163), (86, 99), (89, 99), (90, 227)
B300, SPARK = (103, 227), (121, 99)
CASES = [
    (DEFAULT_TARGETS, {T4: None, A100: "sm_80", A10: "sm_86", L4: "sm_86", H100: "sm_90"}),
    (["sm_89", "sm_86", "sm_75"], {T4: "sm_75", A100: None, A10: "sm_86", L4: "sm_89"}),
    (["sm_80", "sm_100", "sm_120a"], {A10: None, H100: None, B300: "sm_100", SPARK: None}),
]


@pytest.mark.usefixtures("no_nvrtc")  # each cubin is then the name of its chip
@pytest.mark.parametrize(("targets", "cards"), CASES)
def test_a_card_takes_the_nearest_build_of_its_family_that_fits(targets, cards, tmp_path, fake):  # noqa: F811
    folder = export(rms(), tmp_path / "rms", targets=targets)
    bundle = manifest.read(folder)
    c = Launcher(bundle, folder, tmp_path)
    fake.params |= {code.name: code.params for build in bundle.builds for code in build.binaries}
    x = np.ones((3, 64), np.float32)
    for (chip, kilobytes), expected in cards.items():
        driver.gpu.cache_clear()
        fake.attributes["COMPUTE_CAPABILITY_MAJOR"] = chip // 10
        fake.attributes["COMPUTE_CAPABILITY_MINOR"] = chip % 10
        fake.attributes["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"] = (kilobytes + 1) << 10
        c.mock("shared").value = kilobytes << 10
        if expected is None:
            assert c.load(chip) == c.codes["WRONG_CHIP"]
            with pytest.raises(BackendError, match=f"the GPU is sm_{chip}"):
                nc.load(folder)(x, x[0])
        else:
            assert c.load(chip) == 0
            assert c.launch(in_x=1 << 20, in_w=2 << 20, out_0=3 << 20, n_n=3) == 0
            assert expected.encode() in c.log[0]
            nc.load(folder)(x, x[0])
            assert fake.calls("cuLibraryLoadData")[-1][0] == expected.encode()
