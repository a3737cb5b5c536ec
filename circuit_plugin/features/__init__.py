"""Work on features: the directions into which a basis, such as an SAE, splits a site's vector.

`bases` loads and attaches them, `circuits` ranks and evaluates them, and `debiasing` is SHIFT.
"""
