"""The threshold and non-maximum suppression, added to an ONNX model that returns all its candidates."""

from accel_trainer.tasks.detection.config import NmsConfig

INPUTS = ("all_boxes", "all_scores")

# Each row of `nms_kept` is an image, a class and a candidate.
_GRAPH = """
nms (float[B, N, 4] all_boxes, float[B, N, C] all_scores)
=> (float[detections, 4] boxes, float[detections] scores, int64[detections] labels, int64[detections] image_indices)
<
    int64[1] nms_most = {{{max_boxes}}}, float[1] nms_iou = {{{iou:.6f}}}, float[1] nms_score = {{{min_score:.6f}}},
    int64 nms_first = {{0}}, int64 nms_second = {{1}}, int64[2] nms_without_class = {{0, 2}}
>
{{
    nms_by_class = Transpose <perm = [0, 2, 1]> (all_scores)
    nms_kept = NonMaxSuppression (all_boxes, nms_by_class, nms_most, nms_iou, nms_score)
    nms_places = Gather <axis = 1> (nms_kept, nms_without_class)
    boxes = GatherND (all_boxes, nms_places)
    scores = GatherND (nms_by_class, nms_kept)
    labels = Gather <axis = 1> (nms_kept, nms_second)
    image_indices = Gather <axis = 1> (nms_kept, nms_first)
}}
"""


def with_nms(content: bytes, limits: NmsConfig) -> bytes:
    """The model's outputs must be named INPUTS. `limits.max_boxes` then holds for each class of an image."""
    import onnx.parser

    model = onnx.load_from_string(content)
    added = onnx.parser.parse_graph(_GRAPH.format(**vars(limits)))
    model.graph.node.extend(added.node)
    model.graph.initializer.extend(added.initializer)
    model.graph.ClearField("output")
    model.graph.output.extend(added.output)
    return model.SerializeToString()
