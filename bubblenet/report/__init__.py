"""User-facing output: the terminal, TensorBoard, HTML reports, tables and figures."""
