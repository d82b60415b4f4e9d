"""What more than one adapter can use. The engine never imports it."""
