import tilegen.language as T
from tests.passes.harness import around, kernel
from tilegen.ir.effects import writes
from tilegen.passes.normalize.unset_tiles import clear_unset_tiles


def test_only_what_is_surely_read_unset_is_cleared():
    @kernel()
    def function(X, Y):
        total, last, fresh = (T.alloc_local((1,), "float32") for _ in range(3))
        for k in T.serial(4):
            fresh[0] = X[0, k]
            total[0] += fresh[0]
            if k > 0:
                Y[1, k] = last[0]
            last[0] = total[0]

    before, after = around(clear_unset_tiles, function)
    clearing, loop = after.body
    assert loop is before.body[0] and writes(clearing) == writes(loop.body[1])
