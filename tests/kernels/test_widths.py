import pytest

from helpers import output_of
from scfast_kernels.cpu.strip import LANES

SCRIPT = """
import sys, pytest
from numba.core.registry import cpu_target

codegen = cpu_target.target_context.codegen()
codegen.magic_tuple = lambda: ("", "", sys.argv[1])
from scfast_kernels.cpu.strip import LANES
print(LANES, "lanes")
del codegen.magic_tuple
sys.exit(pytest.main(["-q", sys.argv[2], "-k", "fused and (first_layer or output_layer)"]))
"""


@pytest.mark.parametrize(("lanes", "features"), [(4, "+neon"), (8, "+avx"), (16, "+avx512f")])
def test_layers_are_right_at_the_simd_widths_of_other_processors(
    lanes, features, request, tmp_path
):
    """LLVM splits or joins the vectors to fit this processor."""
    if lanes == LANES:
        pytest.skip("this processor's own width")
    tests = request.path.with_name("test_layers.py")
    output = output_of("-c", SCRIPT, features, tests, SCFAST_CACHE=str(tmp_path))
    assert output.startswith(f"{lanes} lanes")
