"""Chooses each batch's draft, γ and tree, from estimated costs and then from timings."""
