"""The types of ids, so that mypy can tell one from another, and from a name or an index."""

from typing import NewType

WorkloadId = NewType("WorkloadId", str)  # The `seq` of its `workload.submitted`, in digits.
GrantId = NewType("GrantId", int)  # The `seq` of its `workload.admitted`.
TaskId = tuple[WorkloadId, int]  # A workload, and an index in it. A workload that is no array has only index 0.
