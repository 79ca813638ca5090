"""The file helpers that both packages share, raising this package's errors."""

from autoreorder.errors import as_input_error
from cost_models import _files
from cost_models._files import PathLike, display_name, text_encoding

__all__ = ["PathLike", "decode", "display_name", "read_bytes", "read_text", "text_encoding", "write_bytes"]

decode = as_input_error()(_files.decode)
read_bytes = as_input_error()(_files.read_bytes)
read_text = as_input_error()(_files.read_text)
write_bytes = as_input_error()(_files.write_bytes)
