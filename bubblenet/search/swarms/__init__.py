"""Published population-based optimizers, one per module.

A number in parentheses beside a formula is its equation number, and symbols follow the papers'
notation. The manual's page on published methods gives the source of the equations and their
numbers, and each deviation from it.
"""
