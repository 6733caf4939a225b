"""The pytest plugin. It is loaded into every pytest run, so its modules import the library only on use."""

pytest_plugins = (
    "hil.plugin.selection",
    "hil.plugin.markers",
    "hil.plugin.fixtures",
    "hil.plugin.failures",
    "hil.plugin.distribution",
    "hil.plugin.measurements",
    "hil.plugin.coverage",
    "hil.plugin.report",
)
