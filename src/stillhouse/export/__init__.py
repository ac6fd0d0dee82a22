"""Write a student as deployable files, and measure them.

To add a format, implement `exporter.Exporter` in one module and add it to `registry.EXPORTERS`.
"""
