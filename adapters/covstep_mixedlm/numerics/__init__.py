"""Maximum likelihood from cross-products: products -> variance -> deviance -> newton -> batch.

Arrays hold a stack of models on their first axis, and a grouping factor's levels on their last.
No operation mixes two models, so a fit is the same to the last bit in any company.
"""
