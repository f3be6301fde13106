"""The benchmark of schedules: its loops are right, its shuffler is sound, and its verdicts bite."""

import json
import random
import re
from dataclasses import replace

import pytest

from benchmarks.schedules import signs
from benchmarks.schedules.__main__ import main
from benchmarks.schedules.cases import CASES, compile_fast
from benchmarks.schedules.shuffler import random_order, shuffled
from benchmarks.timing import harness
from tilegen.ir.nodes import Copy, For, Gemm
from tilegen.ir.walk import find


def trip(function):
    (loop,) = (each for each in find(function.kernels[0].body, For) if each.stages)
    return loop.body


def test_every_loop_can_be_traced_for_its_targets():
    for case in CASES.values():
        assert case.flops > 0 and "sm_100a" in case.tiles
        assert find(trip(case.function("sm_100a", small=True)), Gemm)


@pytest.mark.parametrize(
    "name", ["attention-documents", "backward-128-causal", "gemm-gated", "linear-gated"]
)
def test_a_shuffled_loop_is_still_right(name):
    case = CASES[name]
    function = case.function("sm_90a", small=True)
    other = shuffled(function, seed=1)
    assert trip(other) != trip(function) and set(trip(other)) == set(trip(function))
    case.verify(compile_fast(other, "sm_90a"))


def test_the_shuffler_gives_every_valid_order_and_no_other():
    body = trip(CASES["gemm-gated"].function("sm_90a"))
    a, gate, first, up, second = operations = [s for s in body if isinstance(s, Copy | Gemm)]
    rng = random.Random(0)
    orders = {tuple(s for s in random_order(body, rng) if s in operations) for _ in range(400)}
    # Six orders of the copies with two of the products, and two more for each early product.
    assert len(orders) == 6 * 2 + 2 * 2
    for place in (order.index for order in orders):
        assert max(place(a), place(gate)) < place(first)
        assert max(place(a), place(up)) < place(second)


def test_a_wrong_kernel_fails_its_check():
    with_bias = CASES["gemm-bias"]
    with pytest.raises(AssertionError, match="elements are wrong"):
        with_bias.verify(CASES["gemm"].compile("sm_90a", small=True))


def test_the_plain_gemm_shows_its_issuer_and_its_pair():
    case = CASES["gemm"]
    found = case.estimate(kernel := case.compile("sm_100a"))
    assert signs.has_issuer(found) and signs.has_block_pair(kernel)
    assert signs.is_limited_by_a_unit(found) and not signs.has_tmem_operand(kernel)
    one_role = replace(found, rows=tuple(row._replace(role="all") for row in found.rows))
    assert not signs.has_issuer(one_role)
    assert not signs.is_limited_by_a_unit(replace(found, limit="No unit is the limit, with"))


def test_the_parts_run_and_need_no_measurements(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(harness, "SHARED", tmp_path)
    parts = ["shares", "check", "shuffle"]
    assert main([*parts, "--only", "^gemm$", "--target", "sm_90a", "--orders", "1"]) == 0
    out = capsys.readouterr().out
    assert out.count("1 of 1 rows pass") == 3 and "times are skipped" in out


def test_a_slower_kernel_is_noticed(tmp_path, capsys):
    file = tmp_path / "estimates.json"
    command = ["examples", "--only", "ops: gemm, 128 rows", "--target", "sm_90a"]
    assert main([*command, "--save", str(file)]) == 0
    ((name, row),) = json.loads(file.read_text()).items()
    file.write_text(json.dumps({name: {"seconds": row["seconds"] / 1.02}}))
    assert main([*command, "--compare", str(file)]) == 1
    assert re.search(r"\+2\.0% +SLOWER", capsys.readouterr().out)


@pytest.mark.parametrize(
    "arguments",
    [["gemm"], ["--orders", "0"], ["--only", "("], ["--compare", __file__], ["--save", "no/a"]],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
