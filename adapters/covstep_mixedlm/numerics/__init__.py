"""Maximum likelihood from cross-products: products -> deviance -> newton."""
