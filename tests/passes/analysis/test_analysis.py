import tilegen.language as T
from tests.passes.harness import input_of, kernel, outline
from tilegen.ir.effects import own_accesses
from tilegen.ir.nodes import Store
from tilegen.ir.walk import find, walk
from tilegen.passes.analysis.boxes import are_apart, box_of
from tilegen.passes.analysis.lifetimes import lifetimes
from tilegen.passes.analysis.slicing import slice_for
from tilegen.passes.analysis.taint import divergence
from tilegen.passes.check.limits import check_limits


def simplified(body):
    return input_of(check_limits, kernel(threads=32)(body))


def test_divergence_follows_a_break_out_of_a_branch():
    @simplified
    def program(X, Y):
        for k in range(8):
            Y[0, k] = 1
            if X[1, T.get_thread_binding()] > 0:
                break
        Y[1, 0] = 2

    inside, outside = find(program.body, Store)
    taint = divergence(program, program.body)
    assert taint.reaches(inside) and not taint.reaches(outside)


def test_a_slice_has_the_control_flow_and_the_values_that_it_needs():
    @simplified
    def program(X, Y):
        for k in range(8):
            needed, other = X[0, k], X[1, k]
            Y[1, k] = other
            if needed > 0:
                Y[0, k] = needed

    _, wanted = find(program.body, Store)
    part = slice_for(program.body, {wanted: (wanted,)}, private_arrays=False)
    assert outline(walk(part)) == ["For", "Let", "If", "Store"]


def test_a_tile_that_goes_round_a_loop_lives_through_all_of_it():
    @simplified
    def program(X, Y):
        carried, scratch = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
        T.copy(X, carried)
        for _ in range(8):
            T.copy(carried, Y)
            T.copy(X, scratch)
            T.copy(scratch, Y)

    carried, scratch = lifetimes(program.body).values()
    assert carried.first < scratch.first and scratch.last <= carried.last


def test_boxes_tell_the_halves_of_a_row_apart():
    @simplified
    def program(X, Y):
        tx = T.get_thread_binding()
        Y[0, tx] = 0
        Y[0, tx + 32] = 0
        Y[0, tx + 31] = 0

    boxes = [box_of(own_accesses(store)[0].region, program.facts) for store in program.body]
    assert boxes[1] == ((0, 0), (32, 63))
    assert are_apart(boxes[0], boxes[1]) and not are_apart(boxes[0], boxes[2])
