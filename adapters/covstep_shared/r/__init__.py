"""R in a subprocess, through rpy2. It is given values, and never source."""
