"""Measures a quantized model against its float source, and presents the result.

`bench` and `timing` measure, `results` holds the figures as data that is saved beside the weights, and `table`, `plots`
and `card` turn that data into terminal output and the model card. `card_edits` and `front_matter` keep what people add
to a card, `inspection` checks a folder against its report, and `migration` opens the reports of earlier releases.
"""
