"""A sample of the mutation benchmark."""

import pytest

from benchmarks.mutants import is_reported, launch_of, mutants_of


@pytest.mark.parametrize("name", ["sm_80", "sm_90a", "sm_100a"])
def test_deleting_the_first_of_each_kind_of_synchronisation_from_the_gemm_is_reported(name):
    launch = launch_of("gemm", name)
    assert not is_reported(launch)
    firsts = {mutant.opcode: mutant for mutant in reversed(list(mutants_of(launch)))}
    # A later wait covers the first strip's, as docs/simulator.md explains.
    firsts.pop("tcgen05.wait::ld.sync.aligned", None)
    assert len(firsts) >= 3
    assert [opcode for opcode, mutant in firsts.items() if not is_reported(mutant.launch)] == []
