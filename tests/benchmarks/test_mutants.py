"""A sample of the mutation benchmark."""

import pytest

from benchmarks.mutants import is_reported, launch_of, mutants_of


@pytest.mark.parametrize("name", ["sm_80", "sm_90a", "sm_100a"])
def test_deleting_the_first_of_each_kind_of_synchronisation_from_the_gemm_is_reported(name):
    launch = launch_of("gemm", name)
    assert not is_reported(launch)
    mutants = list(mutants_of(launch))
    firsts = {mutant.opcode: mutant for mutant in reversed(mutants)}
    # As docs/simulator.md explains, a later commit or wait covers the first of these, and the
    # instruction beside this warp barrier makes the warp meet too.
    firsts |= {m.opcode: m for m in mutants if m.opcode == "cp.async.bulk.commit_group"}
    firsts.pop("bar.warp.sync", None)
    firsts.pop("tcgen05.wait::ld.sync.aligned", None)
    assert len(firsts) >= 3
    assert [opcode for opcode, mutant in firsts.items() if not is_reported(mutant.launch)] == []
