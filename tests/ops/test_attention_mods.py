"""`score_mod` and `mask_mod` against NumPy. `benchmarks.serving.attention` has more."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import tilegen
import tilegen.language as T
from benchmarks.serving.attention.reference import Batch, NumPy
from tilegen import ops
from tilegen.ops.flash.intervals import mask_bounds
from tilegen.ops.flash.tracing import mod_of

pytestmark = pytest.mark.numeric

Q = np.ones((1, 1, 9, 16), np.float16)
DOCUMENTS = np.arange(200) // 128


@pytest.mark.parametrize("target", ["sm_80"], indirect=True)
def test_hidden_tiles_are_skipped_and_a_new_array_needs_no_compilation(target, builds):
    def same_document(batch, head, query, key, *, documents):
        return documents[query] == documents[key]

    for documents in (DOCUMENTS, np.minimum(np.arange(300) // 5, 2)):

        def mods(T, documents=documents):
            return {
                "score_mod": lambda s, b, h, q, k: 2 * T.tanh(s / 2) + b * (q - k) / 16.0,
                "mask_mod": functools.partial(same_document, documents=documents),
            }

        batch = Batch(((10, 140), (7, 9)), "packed", "packed", heads=1, dim=16, mods=mods)
        expected = batch.expected()[0]
        # A tile that was not skipped would multiply these by its weights of zero.
        batch.sequences[0]["v"][:, 128:] = np.nan
        out = ops.attention(*map(batch.given, "qkv"), **batch.keywords())
        np.testing.assert_allclose(out, expected, atol=4e-3)
    assert len(builds) == 1


def test_a_captured_number_is_never_stale():
    settings = SimpleNamespace(step=1.0)

    def stepped(score, batch, head, query, key):
        return score + settings.step

    mods = [mod_of("score_mod", stepped).formula for settings.step in (1.0, 2.0)]
    x = np.float32([[0.5]])
    found = evaluated(lambda s: [mod.value(None, s, 0, 0, 0, 0) for mod in mods], x, 2)
    assert found.tolist() == [[1.5, 2.5]]


def evaluated(function, rows, width):
    """The `width` results of `function(*row)` for each row, from a kernel."""

    @T.prim_func
    def main(X: T.Tensor(rows.shape, rows.dtype), Y: T.Tensor((len(rows), width), "float32")):
        with T.Kernel(T.ceildiv(len(rows), 128)) as x:
            for i in T.Parallel(128):
                row = [X[x * 128 + i, j] for j in [*range(rows.shape[1])]]
                for j, value in enumerate(function(*row)):
                    Y[x * 128 + i, j] = value

    return tilegen.compile(main, out_idx=-1)(rows)


def test_slopes_are_those_of_finite_differences():
    functions = [
        lambda T, s: T.exp(s) * T.log(s + 2) - T.exp2(-s) / T.sqrt(s + 3) + T.log1p(s * s),
        lambda T, s: T.sin(s) * T.cos(2 * s) + T.tan(s) + T.sinh(s) / T.cosh(s * s),
        lambda T, s: T.asin(s) * T.acos(s / 2) + T.atan(s) + T.atan2(s, 2 - s),
        lambda T, s: T.pow(s + 2, s) + T.log2(s + 2) * T.log10(s + 3) + T.fmod(9 * s, 2 + s),
        lambda T, s: T.max(s, 0) * T.min(s * 3, 1) + T.abs(s) + T.floor(s * 4) * s,
        lambda T, s: T.if_then_else(s > 0, s**3, T.copysign(s - 1, 1.0)),
    ]
    mods = [mod_of("score_mod", lambda s, *_, f=f: f(T, s)).formula for f in functions]
    x = np.linspace(-0.87, 0.83, 8, dtype=np.float32)[:, None]
    found = evaluated(lambda s: [m.value_and_slope(None, s, 0, 0, 0, 0)[1] for m in mods], x, 6)
    less, more = (
        np.hstack([f(NumPy(), x + d) for f in functions]) for d in np.double([-1e-7, 1e-7])
    )
    np.testing.assert_allclose(found, (more - less) / 2e-7, rtol=1e-4, atol=1e-5)


def test_intervals_never_rule_out_what_an_element_gives():
    masks = [
        lambda b, h, q, k: -3 < q - k <= 4 or k in (0, 17),
        lambda b, h, q, k: q // 8 == k // 8 and not (q * (5 - k) > 9),
        lambda b, h, q, k: (q - k) % 16 < 7 if q > 9 else max(q, k) >> 3 != 1,
        lambda b, h, q, k: abs(q - 2 * k) * 0.5 > 9 or (q ^ k) & 16 != 0,
    ]
    mods = [mod_of("mask_mod", mask).formula for mask in masks]

    def bounds(q, k):
        return [x for m in mods for x in mask_bounds(m, None, 0, (0, 0), (q, q + 3), (k, k + 3))]

    corners = np.int32(list(itertools.product(range(0, 32, 4), repeat=2)))
    always, ever = evaluated(bounds, corners, 8).reshape(-1, 4, 2).T.astype(bool)
    steps = list(itertools.product(range(4), repeat=2))
    seen = np.array(
        [[[m(0, 0, q + i, k + j) for i, j in steps] for q, k in corners] for m in masks]
    )
    assert (always <= seen.all(2)).all() and (ever >= seen.any(2)).all()
    assert always[:3].any() and not ever[:3].all(1).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": 3}, "score_mod has the type int"),
        ({"mask_mod": lambda s, b, h, q, k: s}, "mask_mod cannot take its arguments"),
        ({"mask_mod": lambda b, h, q, k: 0.5 * q}, "mask_mod returns a float32"),
        ({"score_mod": lambda s, b, h, q, k: None}, "score_mod returns a NoneType"),
        ({"score_mod": lambda s, b, h, q, k: s + DOCUMENTS}, "used as a whole"),
        ({"mask_mod": lambda b, h, q, k: DOCUMENTS[q, k]}, "test_attention_mods.py:.* of rank 1"),
    ],
)
def test_bad_mods(options, message):
    with pytest.raises(tilegen.Error, match=message):
        ops.attention(Q, Q, Q, **options)


def test_what_has_no_derivative_is_refused():
    def bits(score, batch, head, query, key):
        return T.reinterpret(T.reinterpret(score, "int32") & -256, "float32")

    with pytest.raises(tilegen.ArgumentError, match="no derivative"):
        ops.attention_backward(Q, Q, Q, Q, np.ones((1, 1, 9), "f"), Q, score_mod=bits)
