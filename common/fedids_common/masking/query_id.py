"""The identity of a query, of which at most one sum may be unmasked."""

import hashlib

from fedids_common.model.file import Model
from fedids_proto.v1 import federation_pb2 as pb


def compute_query_id(task: pb.Task) -> bytes:
    """Hash `task`, omitting the fields that differ between sites or between retries."""
    key: object
    match task_type := task.WhichOneof("body"):
        case None:
            raise ValueError("the task has no body")
        case "train":
            key = task.train.round
        case "summarise":
            key = len(task.groups)
        case "evaluate":  # a failed round changes `after_round`, but not the weights
            key = [hashlib.sha256(t.data).digest() for g in task.groups for t in g.tensors]
        case "compare":
            header = Model.from_bytes(task.compare.model_file).header
            key = header.number, header.provenance.get("run")
        case _:
            key = getattr(task, task_type).SerializeToString(deterministic=True)
    return hashlib.sha256(repr((task.run, task_type, key)).encode()).digest()
