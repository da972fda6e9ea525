"""`triptych export`: writes a model's networks as ONNX, with its tokenizer, config, card and licence beside them."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from triptych.catalog import folder_kind
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.files.writing import check_output, replacing_folder
from triptych.hub import checkpoints
from triptych.hub.downloads import local_folder
from triptych.hub.onnx_graphs import largest_difference, trace
from triptych.hub.repository import CARD
from triptych.options import EXPORT_PRECISIONS

COMMAND = "export"


def export(model: PathLike, out: PathLike, *, precision: str = "float32", overwrite: bool = False) -> dict[str, float]:
    """Returns each ONNX file's name, and its largest difference from the model in float32."""
    if precision not in EXPORT_PRECISIONS:
        raise UserError(f"export writes {' or '.join(EXPORT_PRECISIONS)}, not {precision}")
    check_output(out, overwrite)
    folder = local_folder(model)
    if not find_spec("onnxscript"):
        raise UserError("export needs the onnx extra: pip install onnxscript")
    if folder.resolve() == Path(out).resolve():
        raise UserError(f"{out} holds the model itself; export to another folder")
    if (kind := folder_kind(folder)).onnx_module is None:
        raise UserError(f"a {kind.name} model has no ONNX form")
    checkpoint = checkpoints.load(kind, folder)
    graphs = import_module(kind.onnx_module).graphs(checkpoint.model, checkpoint.tokenizer)
    checkpoints.require_finite(kind, checkpoint)
    differences = {}
    with replacing_folder(out, COMMAND, overwrite) as draft:
        for graph in graphs:
            path = draft / f"{graph.name}.onnx"
            if precision == "int8":
                from triptych.runtimes.int8_export import write_int8_graph

                write_int8_graph(graph, checkpoint.model, path)
            else:
                trace(graph).save(path, external_data=True)
            differences[path.name] = largest_difference(graph, path, precision == "int8")
        checkpoint.tokenizer.save_pretrained(draft)
        checkpoint.model.config.save_pretrained(draft)
        for path in filter(Path.is_file, (folder / CARD, *checkpoint.provenance.licence_files)):
            (draft / path.name).write_bytes(path.read_bytes())
    return differences
