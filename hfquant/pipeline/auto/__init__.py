"""`--recipe auto`: a format for each weight, chosen by measured sensitivity to meet a size or a fidelity.

`allocation` predicts the size and divergence of any mix of formats, and picks one without building it. `search`
builds the picks and measures them on held-out data, and `goals` corrects the allocator's target until they are met.
"""
