"""Two verifiers of your own, and the test that tells which of them is exact.

A verifier gets one row's draft x[γ], p[γ + 1, vocab], q[γ + 1, vocab] and uniforms u[γ]. It returns
how many tokens stay, and the weights that the next token is drawn from.
"""

import jax
import jax.numpy as jnp

import speculative


def cautious(x: jax.Array, p: jax.Array, q: jax.Array, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Accepts half as often as Algorithm 1, and draws the next token from what remains of p."""
    taken = jnp.minimum(p, q) / 2
    places = jnp.arange(len(x))
    accepted = jnp.cumprod(u * q[places, x] < taken[places, x]).sum()
    return accepted, (p - taken)[accepted]


def careless(x: jax.Array, p: jax.Array, q: jax.Array, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Forgets that a rejection changes what should be drawn next."""
    accepted, _ = cautious(x, p, q, u)
    return accepted, p[accepted]


def main() -> None:
    for verifier in (cautious, careless):
        found = speculative.check_exactness(verifier=verifier)
        print(
            f"{verifier.__name__}: {'exact' if found.exact else 'not exact'}, off by "
            f"{found.distance:.3f} where chance gives {found.noise:.3f}"
        )


if __name__ == "__main__":
    main()
