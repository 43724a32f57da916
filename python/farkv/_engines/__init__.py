"""What the adapters for LLM engines share. It imports no engine."""

from farkv._engines.cache import Cache, Outcome
from farkv._engines.queue import TaskQueue
from farkv._engines.tasks import Kind, Parts, Task

__all__ = ["Cache", "Kind", "Outcome", "Parts", "Task", "TaskQueue"]
