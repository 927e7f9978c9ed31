"""Loops that stop early.

An accelerator waits for its host to read each loop condition, so there the conditions are tested
rarely. `lax.while_loop` has no gradient, so loops that need one are scans that skip steps.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jetjax._kernels.blocks import reduce_any
from jetjax._kernels.cpu_fusion import is_in_single_kernel
from jetjax._kernels.dispatch import has_symbolic_shape, select_implementation

_SCAN_LENGTH = 10
MAX_STEPS = _SCAN_LENGTH**3


def repeat_until_done[State](
    is_running: Callable[[State], Array],
    step: Callable[[State], State],
    state: State,
    steps_per_test: int,
) -> State:
    """Repeat `step` while any jet `is_running`, which an accelerator tests every `steps_per_test`.

    `step` must leave a finished jet unchanged.
    """
    loop = partial(lax.while_loop, lambda state: is_running(state).any())
    if has_symbolic_shape(state):
        return loop(step, state)
    return select_implementation(
        state, reference=partial(loop, _repeat_step(step, steps_per_test)), cpu=partial(loop, step)
    )


def repeat_with_limit[State](
    max_steps: int,
    is_running: Callable[[State], Array],
    step: Callable[[State], State],
    state: State,
) -> State:
    """Like `repeat_until_done`, if `max_steps` always suffice. An accelerator runs all of them."""
    stop_early = partial(lax.while_loop, lambda state: is_running(state).any(), step)
    if has_symbolic_shape(state):
        return stop_early(state)
    return select_implementation(state, reference=_repeat_step(step, max_steps), cpu=stop_early)


def repeat_differentiably[State](
    is_running: Callable[[State], Array], step: Callable[[State], State], state: State
) -> State:
    """Repeat `step` while any jet `is_running`, at most `MAX_STEPS` times, with a gradient.

    The condition is tested every ten steps, so `step` must leave a finished jet unchanged. Scans
    are nested three deep: few branches skip the unused steps, and the gradient stores a tenth of
    the states and recomputes the others.
    """
    if is_in_single_kernel():  # which is never differentiated
        return lax.while_loop(
            lambda x: is_running(x[0]).any() & (x[1] < MAX_STEPS),
            lambda x: (step(x[0]), x[1] + 1),
            (state, jnp.int32(0)),
        )[0]

    def skip_if_done(steps: Callable[[State], State]) -> Callable[[State], State]:
        return lambda state: lax.cond(reduce_any(is_running(state)), steps, lambda x: x, state)

    ten_steps = jax.checkpoint(skip_if_done(_repeat_step(step)))
    hundred_steps = skip_if_done(_repeat_step(ten_steps))
    return _repeat_step(hundred_steps)(state)


def _repeat_step[State](
    step: Callable[[State], State], count: int = _SCAN_LENGTH
) -> Callable[[State], State]:
    return lambda state: lax.scan(lambda x, _: (step(x), None), state, length=count)[0]


def sum_terms_where(
    is_included: Callable[[Array], Array],
    compute_terms: Callable[[Array], list[Array]],
    count: int,
    zeros: list[Array],
) -> list[Array]:
    """Sum `compute_terms(i)` over the i below `count` for which `is_included(i)`."""

    @jax.checkpoint
    def step(sums: list[Array], index: Array) -> tuple[list[Array], None]:
        def add_terms(sums: list[Array]) -> list[Array]:
            return list(map(jnp.add, sums, compute_terms(index), strict=True))

        return lax.cond(is_included(index), add_terms, lambda sums: sums, sums), None

    return lax.scan(step, zeros, jnp.arange(count, dtype=jnp.int32))[0] if zeros else []
