"""The task packages.

Each one defines `settings.SETTINGS` (a `TaskSettings`) and `task.TASK` (a `Task`). A configuration
belongs to the first package that matches it.
"""

TASK_PACKAGES = (
    "bubblenet.tasks.feature_selection",
    "bubblenet.tasks.classification",
    "bubblenet.tasks.segmentation",
)
